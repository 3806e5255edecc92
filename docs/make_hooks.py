"""The hook reference, from src/c10dplug/hookspec.py."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src/c10dplug/hookspec.py"

_HOOK_TITLES = {
    "ProcessHooks": "Plugin hooks",
    "GroupHooks": "Communicator hooks",
    "SymmetricMemoryHooks": "Symmetric memory hooks",
    "ObserverHooks": "Observer hook",
}
_HEADER = """# Hook reference

<!-- Generated from src/c10dplug/hookspec.py. Edit that file, then run: python docs/make_reference.py -->

[The tutorial](../tutorial.md) and [Write hooks for your library](../how-to/write-hooks.md) show these hooks in use.
The types at the end are imported from `c10dplug`."""


def render() -> str:
    source = SOURCE.read_text(encoding="utf-8")
    module, lines = ast.parse(source), source.splitlines()
    classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"}
    parts = [_HEADER, doc(module)]
    for name, title in _HOOK_TITLES.items():
        parts += _hooks(title, classes.pop(name), lines)
    parts.append("## Types")
    for node in classes.values():
        parts += _type(node)
    return "\n\n".join(filter(None, parts)) + "\n"


def _hooks(title: str, node: ast.ClassDef, lines: list[str]) -> Iterator[str]:
    yield from (f"## {title}", doc(node))
    level, previous = "###", node.body[0]
    for hook in _methods(node):
        # A comment between two hooks opens a phase: its first sentence is the title.
        between = [line.strip() for line in lines[previous.end_lineno : hook.lineno - 1]]
        if comment := " ".join(line[2:] for line in between if line.startswith("# ")):
            phase, _, remark = comment.partition(". ")
            yield from (f"### {phase}", markdown(remark))
            level = "####"
        yield from (f"{level} `{hook.name}`", _signature(hook), doc(hook))
        previous = hook


def _type(node: ast.ClassDef) -> Iterator[str]:
    yield from (f"### `{node.name}`", doc(node))
    members = [ast.unparse(item.targets[0]) for item in node.body if isinstance(item, ast.Assign)]
    if members := [f"`{member}`" for member in members if member.isupper()]:
        yield f"Members: {', '.join(members)}."
    yield table_of_fields(node)
    for method in _methods(node):
        yield from (_signature(method), doc(method))


def table_of_fields(node: ast.ClassDef) -> str:
    rows = list(_fields(node))
    return "\n".join(["| Field | Meaning, type and default |", "|---|---|", *rows]) if rows else ""


def _fields(node: ast.ClassDef) -> Iterator[str]:
    for field, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(field, ast.AnnAssign) and not ast.unparse(field.target).startswith("_"):
            meaning = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            default = ast.unparse(field.value) if field.value else ""
            default = {"field()": "", "field(default_factory=dict)": "{}"}.get(default, default)
            declared = f"Type `{ast.unparse(field.annotation)}`" + (f", default `{default}`." if default else ".")
            yield row(f"`{ast.unparse(field.target)}`", " ".join([*markdown(meaning).split(), declared]))


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _methods(node: ast.ClassDef) -> list[ast.FunctionDef]:
    return [item for item in node.body if isinstance(item, ast.FunctionDef)]


def _signature(method: ast.FunctionDef) -> str:
    parameters = ", ".join(map(ast.unparse, method.args.args[1:]))
    returns = f" -> {ast.unparse(method.returns)}" if method.returns else ""
    return f"```python\n{method.name}({parameters}){returns}\n```"


def doc(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> str:
    return markdown(ast.get_docstring(node) or "")


def markdown(text: str) -> str:
    return re.sub(r"``(.+?)``", r"`\1`", inspect.cleandoc(text), flags=re.DOTALL)
