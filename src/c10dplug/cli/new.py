"""``c10dplug new``: write a new plugin's repository."""

from __future__ import annotations

import argparse
import importlib.util
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata, resources
from pathlib import Path
from string import Template

import torch
import torch.distributed as dist

from c10dplug.cli.new_library import template_values
from c10dplug.cli.origin import find_origin
from c10dplug.errors import PluginError
from c10dplug.loading import catalog
from c10dplug_conformance.status import ExitStatus

_FILES = {
    "README.md": "README.md.in",
    "pyproject.toml": "pyproject.toml.in",
    "tox.ini": "tox.ini.in",
    ".gitignore": "gitignore.in",
    ".github/workflows/ci.yml": "ci.yml.in",
    "tests/test_plugin.py": "test_plugin.py.in",
}
_OVER_SOCKETS = {"src/{package}/__init__.py": "plugin.py.in", "src/{package}/transport.py": "transport.py.in"}
_OVER_A_LIBRARY = {"src/{package}/__init__.py": "library.py.in"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", type=_backend_name, help="the backend's name, and the folder to write")
    parser.add_argument(
        "--device",
        metavar="TYPE",
        type=_device_type,
        help="the device type it serves (default: cpu, and with --library torch's accelerator)",
    )
    library = parser.add_argument_group("a plugin over a C library with NCCL's API")
    library.add_argument("--library", metavar="PATH", help="the shared library, which is loaded to check it")
    library.add_argument("--prefix", type=_prefix, help="what its symbols start with, such as nccl")
    library.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module that makes the device exist; may be repeated",
    )


def run(options: argparse.Namespace) -> int:
    name, folder, library = options.name, Path(options.name), None
    origin = find_origin(metadata.distribution("c10dplug"))
    try:
        refusal = _incomplete(options) or _taken(name) or _occupied(folder)
        if refusal is None:
            if options.library:
                library = template_values(options.library, options.prefix, options.device, options.imports)
            device = library["device"] if library else options.device or "cpu"
            _write(folder, _render(name, device, origin.requirement, library))
    except PluginError as error:
        refusal = str(error)
    except OSError as error:
        refusal = f"cannot write ./{folder}: {error.strerror}"
    if refusal is not None:
        print(f"c10dplug new: error: {refusal}", file=sys.stderr)
        return ExitStatus.USAGE_ERROR
    source = f"{name}/src/{_package(name)}"
    if library:
        print(f"Wrote ./{name}, for {device} tensors. Check {source}/__init__.py against the library's header. Next:\n")
    else:
        print(f"Wrote ./{name}. The part to replace is {source}/transport.py. Next:\n")
    print(f"  pip install -e ./{name}\n  c10dplug conform {name}")
    if device != "cpu" and not library:
        print(f"\nFirst read what {name}/README.md says about the device {device}.")
    if origin.caveat:
        print(f"\nFor CI: {origin.caveat}.")
    return ExitStatus.OK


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
    if options.library:
        return None if options.prefix else "--library needs --prefix, such as nccl for ncclAllReduce"
    if options.library is not None or options.prefix or options.imports:
        return "--prefix and --import need --library PATH"
    return None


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


def _render(name: str, device: str, requirement: str, library: Mapping[str, str] | None) -> dict[str, str]:
    package = _package(name)
    entry = f"{package}:plugin" if library else package
    release = re.fullmatch(r"(\d+\.\d+\.\d+)(\+.*)?", torch.__version__)  # No index has a development build.
    values = {
        "name": name,
        "device": device,
        "package": package,
        "entry": entry,
        "size": "3",
        "totals": "[6.0, 6.0, 6.0]",
        "page": "guide.md",
        "transport_row": f"| `src/{package}/transport.py` | The part to replace with your library: TCP on loopback, "
        "with no authentication |\n",
        "distribution": package.replace("_", "-"),
        "version": metadata.version("c10dplug").partition("+")[0],
        "python": "{}.{}".format(*sys.version_info),
        "torch": f"torch=={release[1]}" if release else "torch",
        "requirement": requirement.replace("#", r"\#"),  # tox would see a comment.
        "quoted_requirement": shlex.quote(requirement),
        "send": "self.transport.send(tensor, peer)",
        "recv": "self.transport.recv(tensor, peer)",
        **dict.fromkeys(("default", "runner", "device_notes"), ""),
    }
    if device != "cpu":
        values |= {
            "send": "self.transport.send(tensor.cpu(), peer)",
            "recv": 'self.transport.recv(host := torch.empty_like(tensor, device="cpu"), peer)\n'
            "        tensor.copy_(host)",
            "default": "\n# init_process_group() with no backend picks this one, unless torch has one for the device.\n"
            f'[project.entry-points."{catalog.DEFAULTS}"]\n{device} = "{entry}"\n',
            "size": "2",  # Each rank may need a device.
            "totals": "[3.0, 3.0]",
            "runner": f" # Use a runner that has {device} devices.",
            "device_notes": _fill("README-device.md.in", values),
        }
    if library:
        notes = _fill("README-library.md.in", values)
        values |= {**library, "page": "library-kit.md", "transport_row": "", "device_notes": notes}
    files = _FILES | (_OVER_A_LIBRARY if library else _OVER_SOCKETS)
    return {path.format(package=package): _fill(template, values) for path, template in files.items()}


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
