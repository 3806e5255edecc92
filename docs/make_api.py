"""The reference of the public names, from their source. Nothing is imported, so torchft need not be installed."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from make_hooks import doc, markdown, table_of_fields

_SOURCE = Path(__file__).parents[1] / "src"
_MODULES = "c10dplug", "c10dplug.kits", "c10dplug.testing", "c10dplug.torchft"
_HEADER = """# API and kits

<!-- Generated from the docstrings in src/c10dplug. After a change, run: python docs/make_reference.py -->

These names are public. Every other module may change. [The hook reference](hooks.md) has the types that hooks use.
The kits have further rules on their own pages: [C libraries](library-kit.md), [C++ backends](native-kit.md) and
[clusters](../clusters.md)."""


def render() -> str:
    parts = [_HEADER]
    for module in _MODULES:
        tree = _parse(module)
        parts += [f"## `{module}`", doc(tree)]
        (names,) = (node.value for node in tree.body if isinstance(node, ast.Assign) and _name(node) == "__all__")
        for name in ast.literal_eval(names):
            parts += [f"### `{name}`", *_entry(module, name)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _parse(module: str) -> ast.Module:
    path = _SOURCE / module.replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8"))


def _name(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return getattr(node, "name", "")


def _entry(module: str, name: str) -> list[str]:
    """Follow imports to the definition."""
    tree = _parse(module)
    for index, node in enumerate(tree.body):
        if _name(node) != name:
            continue
        if isinstance(node, ast.ClassDef):
            in_hooks = module == "c10dplug.hookspec"
            return [f"{doc(node)} See [the hook reference](hooks.md#{name.lower()})."] if in_hooks else [*_class(node)]
        return [*_function(node, name)] if isinstance(node, ast.FunctionDef) else [_remark(tree.body, index)]
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    (home,) = {node.module for node in imports if node.module and name in (alias.name for alias in node.names)}
    return _entry(home, name)


def _remark(body: list[ast.stmt], index: int) -> str:
    """The docstring that follows an assignment."""
    following = body[index + 1] if index + 1 < len(body) else None
    return markdown(ast.literal_eval(following.value)) if isinstance(following, ast.Expr) else ""


def _class(node: ast.ClassDef) -> Iterator[str]:
    if bases := [f"`{name}`" for name in map(ast.unparse, node.bases) if name != "Protocol"]:
        yield f"A subclass of {', '.join(bases)}."
    yield from (doc(node), table_of_fields(node))
    hooks = []
    for index, item in enumerate(node.body):
        name = _name(item)
        if isinstance(item, ast.Assign) and (remark := _remark(node.body, index)):
            yield from (f"```python\n{ast.unparse(item)}\n```", remark)
        elif not isinstance(item, ast.FunctionDef):
            continue
        elif "hookimpl" in map(ast.unparse, item.decorator_list):
            hooks.append(f"[`{name}`](hooks.md#{name})")
        elif name == "__init__":
            yield from _function(item, node.name)
        elif not name.startswith("_") and (doc(item) or "Protocol" in map(ast.unparse, node.bases)):
            yield from _function(item, name)
    if hooks:
        yield f"It implements the hooks {', '.join(hooks)}."


def _function(node: ast.FunctionDef, name: str) -> Iterator[str]:
    parameters = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if "property" in map(ast.unparse, node.decorator_list):
        signature = name + returns.replace(" ->", ":")
    elif len(signature := f"{name}({parameters}){returns}") > 88:
        signature = "\n".join([f"{name}(", *(f"    {each}," for each in _split(parameters)), f"){returns}"])
    yield f"```python\n{signature}\n```"
    yield re.sub(r"^:param (\w+):", r"- `\1`:", doc(node), flags=re.MULTILINE)


def _split(parameters: str) -> Iterator[str]:
    """Cut at the commas that are outside brackets."""
    depth = start = 0
    for index, character in enumerate(parameters + ","):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            yield parameters[start:index].strip()
            start = index + 1
