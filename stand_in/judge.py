"""Judge plug-nccl, and NCCL through the kit for C libraries, on the stand-in. See docs/status.md.

The suite calls such a run incomplete. This exits with 0 if nothing else keeps it from being conformant.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from build import HERE

_BACKENDS = {"plug-nccl": [], "nccl-library": ["--import", "nccl_library"]}
_MULTICAST = {"with": ["--multicast"], "without": []}
_EXPECTED_GAPS = "the device was simulated", "--quick ", "-k "


def _objection(backend: str, device: list[str], report: Path, arguments: list[str]) -> str | None:
    report.unlink(missing_ok=True)
    conform = ["-m", "c10dplug", "conform", backend, *_BACKENDS[backend], "--json", str(report), *arguments]
    path = os.pathsep.join(filter(None, [str(HERE.parent / "examples/plugins"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, str(HERE / "run.py"), *device, sys.executable, *conform]
    status = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=False).returncode
    if not report.exists():
        return f"it wrote no report, and exited with {status}"
    document = json.loads(report.read_bytes())
    if document["verdict"] != "incomplete":
        return document["verdict"]
    gaps = [gap for gap in document["incomplete_because"] if not gap.startswith(_EXPECTED_GAPS)]
    return "; ".join(gaps) or (None if document["counts"]["passed"] else "no case passed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to conform.", allow_abbrev=False)
    parser.add_argument("--backend", choices=_BACKENDS, help="only this one")
    parser.add_argument("--multicast", choices=_MULTICAST, help="only with it, or only without")
    parser.add_argument("--lazy-loading", action="store_true", help="a kernel's first launch waits for the device")
    parser.add_argument("--reports", type=Path, required=True, metavar="FOLDER", help="where the JSON reports go")
    options, arguments = parser.parse_known_args()
    options.reports.mkdir(parents=True, exist_ok=True)
    objections = {}
    for backend in [options.backend] if options.backend else _BACKENDS:
        for multicast in [options.multicast] if options.multicast else _MULTICAST:
            report = options.reports / f"{backend}-{multicast}-multicast.json"
            device = _MULTICAST[multicast] + ["--lazy-loading"] * options.lazy_loading
            objections[f"{backend}, {multicast} multicast"] = _objection(backend, device, report, arguments)
    for run, objection in objections.items():
        print(f"{run}, on a simulated device: {objection or 'no MUST case failed'}")
    return int(any(objections.values()))


if __name__ == "__main__":
    sys.exit(main())
