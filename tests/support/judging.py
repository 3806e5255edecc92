"""Run the suite in this process, on ranks from a launcher that many tests share."""

from c10dplug.cli.requests import OF_PLUGINS
from c10dplug_conformance.profile import Profile
from c10dplug_conformance.session import Session
from c10dplug_conformance.target import Request


class Silent:
    def started(self, report, selected):
        pass

    def judged(self, result):
        pass

    shrunk = judged

    def heard(self, case, rank, text):
        pass


def judge(launcher, backend, keyword=None, profile=None, **choices):
    request = Request(backend, keyword=keyword, command=("c10dplug", "conform", backend), **OF_PLUGINS, **choices)
    return Session(request, profile or Profile(), launcher, Silent()).run()


def outcomes(report):
    """Of the cases that ran."""
    ran = (result for result in report.results if result.outcome.value not in ("not-run", "not-claimed"))
    return {result.case.id: result.outcome.value for result in ran}
