"""Writing reports: a reader sees the old file or the whole new one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ..errors import UsageError
from .document import Document, to_json
from .junit import to_junit
from .page import to_html

_FORMATS = {"json": to_json, "junit": to_junit, "html": to_html}


def check_destinations(outputs: Mapping[str, Path], inputs: Mapping[str, Path]) -> None:
    """Find out now, and not after the run. Both map what the user calls a file, such as ``--json``, to its path."""
    taken = {path.resolve(): name for name, path in inputs.items()}
    for name, path in outputs.items():
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a directory")
        if is_stream(path):
            continue
        if taken.setdefault(path.resolve(), name) != name:
            raise UsageError(f"{name} would overwrite {path}, which is also {taken[path.resolve()]}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}: {error.filename}") from None
        if not os.access(path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: no permission for {path.parent}")


def write_reports(report: Document, paths: Mapping[str, Path]) -> None:
    """``paths`` is by format. One file that cannot be written does not cost the others."""
    errors = []
    for name, path in paths.items():
        try:
            write_text(path, _FORMATS[name](report))
        except UsageError as error:
            errors.append(str(error))
    if errors:
        raise UsageError("; ".join(errors))


def is_stream(path: Path) -> bool:
    """A pipe or a device has to be written to, not replaced. So has /dev/stdout, even if it leads to a file."""
    return path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/")))


def write_text(path: Path, text: str) -> None:
    try:
        if is_stream(path):
            with path.open("a", encoding="utf-8") as stream:
                stream.write(text)
        else:
            _replace(path.resolve(), text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
