"""Run the suite in this process, on ranks from a launcher that many tests share."""

from c10dplug_conformance.profile import Profile
from c10dplug_conformance.session import Session
from c10dplug_conformance.target import Request


class Silent:
    def started(self, report, selected):
        pass

    def judged(self, result):
        pass


def judge(launcher, backend, keyword=None, profile=None, **choices):
    plugins = {"describer": "c10dplug.cli.backends:describe", "preload": ("c10dplug.cli.preload",)}
    request = Request(backend, keyword=keyword, command=("c10dplug", "conform", backend), **plugins, **choices)
    return Session(request, profile or Profile(), launcher, Silent()).run()


def outcomes(report):
    """Of the cases that ran."""
    ran = (result for result in report.results if result.outcome.value not in ("not-run", "not-claimed"))
    return {result.case.id: result.outcome.value for result in ran}
