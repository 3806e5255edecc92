"""The reference of the ``c10dplug`` command, from its parsers. The layout of ``--help`` varies with Python."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Iterator

from make_hooks import row

from c10dplug import cli

_HEADER = """# The command

<!-- Generated from src/c10dplug/cli. After a change, run: python docs/make_reference.py -->

`c10dplug` and `python -m c10dplug` are the same command. `--version` prints the version.
[The suite](suite.md), [file formats](formats.md) and [benchmarks](bench.md) have the rules behind these options."""


def render() -> str:
    parts = [_HEADER]
    for name, (module, summary) in cli._COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"{cli.__name__}.{module}").add_arguments(parser)
        parts += [f"## `c10dplug {name}`", f"{_capital(summary)}.", *_tables(parser), parser.epilog or ""]
    return "\n\n".join(filter(None, parts)) + "\n"


def _tables(parser: argparse.ArgumentParser) -> Iterator[str]:
    positional, optional, *titled = parser._action_groups
    yield _table([*positional._group_actions, *optional._group_actions])
    for group in titled:
        yield from (f"For {group.title}:", _table(group._group_actions))


def _table(actions: list[argparse.Action]) -> str:
    rows = [row(_spelling(action), _meaning(action)) for action in actions if action.help != argparse.SUPPRESS]
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def _spelling(action: argparse.Action) -> str:
    value = str(action.metavar or action.dest.upper())
    if not action.option_strings:
        return f"`{value} ...`" if action.nargs in ("*", "+") else f"`{value}`"
    return ", ".join(f"`{flag}`" if action.nargs == 0 else f"`{flag} {value}`" for flag in action.option_strings)


def _meaning(action: argparse.Action) -> str:
    return _capital((action.help or "") % vars(action))


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
