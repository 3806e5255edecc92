"""``c10dplug new``: write a new plugin's repository."""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path
from string import Template

import torch
import torch.distributed as dist

from c10dplug.bridge import probing
from c10dplug.cli import new_library, new_wrap
from c10dplug.cli.origin import find_origin
from c10dplug.errors import PluginError
from c10dplug.loading import catalog
from c10dplug_conformance.formats.document import printable
from c10dplug_conformance.status import ExitStatus

_FILES = {
    "README.md": "README.md.in",
    "pyproject.toml": "pyproject.toml.in",
    "tox.ini": "tox.ini.in",
    ".gitignore": "gitignore.in",
    ".github/workflows/ci.yml": "ci.yml.in",
    "tests/test_plugin.py": "test_plugin.py.in",
}
_SOURCE = "src/{package}/__init__.py"
#: The oldest and the newest that c10dplug serves.
_RELEASES = tuple("{}.{}.0".format(*release) for release in (probing.OLDEST, probing.NEWEST_TESTED))
#: The oldest and the newest Python for which both of those have a wheel.
_PYTHONS = (3, 11), (3, 13)


@dataclass(frozen=True)
class _Kind:
    """What differs between a plugin over sockets, one over a C library and one round a backend."""

    sources: Mapping[str, str]
    #: For the templates. It has ``device`` and ``page``, and ``advice`` for the user.
    values: Mapping[str, str]
    #: The template of the README's last section.
    notes: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", type=_backend_name, help="the backend's name, and the folder to write")
    parser.add_argument(
        "--device",
        metavar="TYPE",
        type=_device_type,
        help="the device type it serves (default: cpu, the wrapped backend's, or with --library torch's accelerator)",
    )
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module that makes the device or the wrapped backend exist; may be repeated",
    )
    wrap = parser.add_argument_group("a plugin round a backend that is registered with torch")
    wrap.add_argument("--wrap", metavar="BACKEND", type=str.lower, help="its name")
    wrap.add_argument(
        "--from-report", metavar="FILE", type=Path, help="derive what this report on it shows to be missing or wrong"
    )
    library = parser.add_argument_group("a plugin over a C library with NCCL's API")
    library.add_argument("--library", metavar="PATH", help="the shared library, which is loaded to check it")
    library.add_argument("--prefix", type=_prefix, help="what its symbols start with, such as nccl")


def run(options: argparse.Namespace) -> int:
    name, folder = options.name, Path(options.name)
    origin = find_origin(metadata.distribution("c10dplug"))
    try:
        if refusal := _incomplete(options) or _taken(name) or _occupied(folder):
            raise PluginError(refusal)
        kind = _kind(options)
        if refusal := _taken(name):  # An import may have registered it.
            raise PluginError(refusal)
        _write(folder, _render(name, origin.requirement, kind))
    except (PluginError, OSError) as error:
        refusal = f"cannot write ./{folder}: {error.strerror}" if isinstance(error, OSError) else str(error)
        print(f"c10dplug new: error: {printable(refusal)}", file=sys.stderr)
        return ExitStatus.USAGE_ERROR
    print(f"Wrote ./{name}, for {kind.values['device']} tensors.", *filter(None, [kind.values["advice"]]), "Next:\n")
    print(f"  pip install -e ./{name}\n  c10dplug conform {name}")
    if origin.caveat:
        print(f"\nFor CI: {origin.caveat}.")
    return ExitStatus.OK


def _kind(options: argparse.Namespace) -> _Kind:
    package = _package(options.name)
    source = f"{options.name}/src/{package}"
    if options.wrap is not None:
        values = new_wrap.template_values(options.wrap, options.device, options.imports, options.from_report)
        return _Kind({_SOURCE: "wrapped.py.in"}, values | {"page": "how-to/cpp-backend.md"}, "README-wrapped.md.in")
    if options.library:
        values = new_library.template_values(options.library, options.prefix, options.device, options.imports)
        values |= {"entry": f"{package}:plugin", "page": "how-to/c-library.md"}
        values["advice"] = f"Check {source}/__init__.py against the library's header."
        return _Kind({_SOURCE: "library.py.in"}, values, "README-library.md.in")
    values = {
        "device": options.device or "cpu",
        "page": "how-to/write-hooks.md",
        "advice": f"The part to replace is {source}/transport.py.",
        "transport_row": f"| `src/{package}/transport.py` | The part to replace with your library: TCP on loopback, "
        "with no authentication |\n",
        "send": "self.transport.send(tensor, peer)",
        "recv": "self.transport.recv(tensor, peer)",
    }
    sources = {_SOURCE: "plugin.py.in", "src/{package}/transport.py": "transport.py.in"}
    if values["device"] == "cpu":
        return _Kind(sources, values, None)
    values["advice"] += f" First read what {options.name}/README.md says about the device."
    values["send"] = "self.transport.send(tensor.cpu(), peer)"
    values["recv"] = 'self.transport.recv(host := torch.empty_like(tensor, device="cpu"), peer)'
    values["recv"] += "\n        tensor.copy_(host)"
    return _Kind(sources, values, "README-device.md.in")


def _backend_name(text: str) -> str:
    # Narrower than torch's rule, because the name also goes into a package's name and a distribution's.
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", text) or len(text) > 48:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no backend name: use up to 48 lower-case letters and digits, a letter first, "
            "with '-' or '_' between words"
        )
    return text


def _device_type(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z_]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no device type: use lower-case letters, as in 'cpu' or 'npu'")
    if text == "meta":
        raise argparse.ArgumentTypeError("tensors on 'meta' have no data to communicate")
    return text


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot start a C symbol: for ncclAllReduce the prefix is nccl")
    return text


def _incomplete(options: argparse.Namespace) -> str | None:
    has_library, wraps = options.library is not None, options.wrap is not None
    if has_library and wraps:
        return "--wrap and --library write different plugins; give one"
    if options.library and not options.prefix:
        return "--library needs --prefix, such as nccl for ncclAllReduce"
    if (options.prefix or has_library) and not options.library:
        return "--prefix needs --library PATH"
    if options.from_report and not wraps:
        return "--from-report needs --wrap BACKEND"
    return "--import needs --wrap or --library" if options.imports and not (has_library or wraps) else None


def _package(name: str) -> str:
    return "c10dplug_" + name.replace("-", "_")


def _taken(name: str) -> str | None:
    if name in catalog.names():
        return f"the backend name {name!r} is taken ({catalog.distribution_of(name)})"
    if name in dist.Backend.backend_list or name in metadata.entry_points(group="torch.distributed.backends").names:
        return f"the backend name {name!r} is taken by torch or by a backend registered with it"
    if importlib.util.find_spec(_package(name)) is not None:
        return f"the name {name!r} is taken: its package would be {_package(name)}, which is installed already"
    return None


def _occupied(folder: Path) -> str | None:
    if folder.is_dir():
        return f"the folder ./{folder} is not empty" if any(folder.iterdir()) else None
    return f"./{folder} exists and is not a folder" if folder.exists() or folder.is_symlink() else None


def _render(name: str, requirement: str, kind: _Kind) -> dict[str, str]:
    package, device = _package(name), kind.values["device"]
    found = re.fullmatch(r"(\d+\.\d+\.\d+)(\+.*)?", torch.__version__)
    release = found[1] if found else _RELEASES[-1]  # No index has a development build.
    values = {
        "name": name,
        "package": package,
        "entry": package,
        "size": "3",
        "totals": "[6.0, 6.0, 6.0]",
        "distribution": package.replace("_", "-"),
        "version": metadata.version("c10dplug").partition("+")[0],
        "python": "{}.{}".format(*min(max(sys.version_info[:2], _PYTHONS[0]), _PYTHONS[1])),
        "release": release,
        "releases": json.dumps(list(dict.fromkeys([release, *_RELEASES]))),
        "requirement": requirement.replace("#", r"\#"),  # tox would see a comment.
        "quoted_requirement": shlex.quote(requirement),
        **dict.fromkeys(("default", "runner", "transport_row"), ""),
        **kind.values,
    }
    if device != "cpu":
        values |= {
            "default": "\n# init_process_group() with no backend picks this one, unless torch has one for the device.\n"
            f'[project.entry-points."{catalog.DEFAULTS}"]\n{device} = "{values["entry"]}"\n',
            "size": "2",  # Each rank may need a device.
            "totals": "[3.0, 3.0]",
            "runner": f" # Use a runner that has {device} devices.",
        }
    values["device_notes"] = _fill(kind.notes, values) if kind.notes else ""
    return {path.format(package=package): _fill(text, values) for path, text in {**_FILES, **kind.sources}.items()}


def _fill(template: str, values: Mapping[str, str]) -> str:
    text = (resources.files("c10dplug.cli") / "templates" / template).read_text(encoding="utf-8")
    return Template(text).substitute(values).rstrip() + "\n"


def _write(folder: Path, files: Mapping[str, str]) -> None:
    """Write everything or nothing. A folder that exists is kept, since it may be a mount point or a link."""
    existed = folder.is_dir()
    folder.mkdir(exist_ok=existed)
    try:
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            for name, text in files.items():
                path = Path(draft, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            for entry in list(Path(draft).iterdir()):
                entry.rename(folder / entry.name)
    except BaseException:
        if not existed and not any(folder.iterdir()):
            folder.rmdir()
        raise
