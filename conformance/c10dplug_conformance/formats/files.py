"""Writing the files of every command: a reader sees the old file or the whole new one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ..errors import UsageError
from .badge import to_svg
from .document import Document, to_json
from .junit import to_junit
from .page import to_html

_FORMATS = {"json": to_json, "junit": to_junit, "html": to_html, "badge": to_svg}


def check_destinations(outputs: Mapping[str, Path], inputs: Mapping[str, Path]) -> None:
    """Find out now, and not after the run, and make the folders that are missing.

    Both map what the user calls a file, such as ``--json``, to its path.
    """
    taken = {path.resolve(): name for name, path in inputs.items()}
    for name, path in outputs.items():
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a directory")
        if _is_stream(path):
            continue
        if taken.setdefault(path.resolve(), name) != name:
            raise UsageError(f"{name} would overwrite {path}, which is also {taken[path.resolve()]}")
        folder = path.resolve().parent  # A link is written through.
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}: {error.filename}") from None
        if not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write {path}: no permission for {folder}")


def write_reports(report: Document, paths: Mapping[str, Path]) -> None:
    """``paths`` is by format. One file that cannot be written does not cost the others."""
    errors = []
    for name, path in paths.items():
        try:
            write(path, _FORMATS[name](report).encode())
        except UsageError as error:
            errors.append(str(error))
    if errors:
        raise UsageError("; ".join(errors))


def _is_stream(path: Path) -> bool:
    """A pipe or a device has to be written to, not replaced."""
    return path.exists() and not path.is_file()


def write(path: Path, content: bytes) -> None:
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
        else:
            _replace(path.resolve(), content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
