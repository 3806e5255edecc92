"""Run the tests' core and the suite on torch releases, each in a new environment, and write the status page's table.

uv has to find each release's Python, or be able to download it.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from . import results
from .plan import CORE, PYTHONS, RANKS, STEPS
from .results import Result

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/status.md"

_VERSIONS = """
import json, platform, torch
print(json.dumps([torch.__version__, platform.python_version(), f"{platform.system()} {platform.machine()}"]))
"""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m releases", description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="RELEASE", help=f"of {', '.join(PYTHONS)} (default: all)")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/releases", help="where output and reports go")
    parser.add_argument("--only", choices=STEPS, action="append", help="run this step, and keep the others' results")
    parser.add_argument("--table", action="store_true", help="run nothing, and only write the table")
    arguments = parser.parse_args()
    if unknown := [release for release in arguments.releases if release not in PYTHONS]:
        parser.error(f"releases/plan.py has no {', '.join(unknown)}")

    good = True
    for release in [] if arguments.table else arguments.releases or PYTHONS:
        try:
            result = run(release, arguments.only or STEPS, arguments.logs.resolve() / release)
        except subprocess.CalledProcessError as error:
            # Nothing has run, so the row stays as it was.
            print(f"torch {release} was not installed: {error}", file=sys.stderr)
            good = False
        else:
            good &= all(step.good for step in result.steps.values())
    print(results.table())
    PAGE.write_text(results.with_table(PAGE.read_text()))
    return 0 if good else 1


def run(release: str, steps: Collection[str], logs: Path) -> Result:
    """Save the result after each step, so that an interrupt loses only one."""
    earlier = results.load(release)
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="c10dplug-") as scratch:
        commit = _commit()
        python = _install(release, Path(scratch, "env"))
        variables = os.environ | {
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            # What one release compiled must not serve the next.
            "XDG_CACHE_HOME": f"{scratch}/cache",
            "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
        }
        torch, version, platform = json.loads(subprocess.check_output([python, "-c", _VERSIONS], env=variables))
        result = Result(torch, version, platform, commit, datetime.date.today().isoformat())

        def step(name: str, report: Path, *command: str | Path) -> int:
            print(f"torch {torch}, Python {version}: {name}, with its output in {logs / name}.log", flush=True)
            report.unlink(missing_ok=True)
            with (logs / f"{name}.log").open("w") as log:
                return subprocess.call([*command, report], cwd=ROOT, env=variables, stdout=log, stderr=log)

        for name in filter(steps.__contains__, STEPS):
            if name == "tests":
                tests = python, "-m", "pytest", *CORE, "--basetemp", f"{scratch}/tests"
                status = step(name, junit := logs / "tests.xml", *tests, "--junit-xml")
                result.steps[name] = results.of_tests(junit, status)
            else:
                suite = "c10dplug", "conform", name, "--strict", "--world-size", str(RANKS)
                step(name, report := logs / f"{name}.json", *suite, "--json")
                result.steps[name] = results.of_suite(report)
            results.save(release, result.after(earlier))
    return result


def _install(release: str, folder: Path) -> Path:
    """Install the package as a user gets it, with the latest patch release of that torch. Return the Python."""
    python = folder / "bin/python"
    uv = ["uv", "--quiet", "--no-cache"]  # A cache would keep gigabytes of each release.
    subprocess.check_call([*uv, "venv", "--no-project", "--python", PYTHONS[release], folder])
    wanted = [f"torch=={release}.*", f"{ROOT}[test]", f"{ROOT}/plugins/privateuse1"]
    subprocess.check_call([*uv, "pip", "install", "--python", python, *wanted])
    return python


def _commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    # git would not leave out an untracked folder by its absolute path.
    written = (f":!{path.relative_to(ROOT)}" for path in (results.FOLDER, PAGE))
    changes = git("status", "--porcelain", "--", ".", *written)
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if changes else "")


if __name__ == "__main__":
    sys.exit(main())
