"""Rewrites a module so that each possible small change is in it, behind a switch."""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

SWITCH = "_is_mutated"

_COMPARISONS = [(ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn)]
_OTHER_COMPARISON: dict[type, Any] = {a: b for pair in _COMPARISONS for a, b in (pair, pair[::-1])}
_OTHER_OPERATOR: dict[type, Any] = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.FloorDiv: ast.Mult}


def _changes(node: ast.expr, is_statement: bool) -> Iterator[tuple[str, ast.expr]]:
    """Each change's kind, and what stands in the node's place."""
    match node:
        case ast.Constant(value=bool(value)):
            yield "constant", ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield from (("constant", ast.Constant(value + step)) for step in (1, -1))
        case ast.Compare(left, [operator], others):
            yield "comparison", ast.Compare(left, [_OTHER_COMPARISON[type(operator)]()], others)
        case ast.BinOp(left, operator, right) if type(operator) in _OTHER_OPERATOR:
            yield "operator", ast.BinOp(left, _OTHER_OPERATOR[type(operator)](), right)
        case ast.Call(function, arguments, keywords):
            if is_statement:
                yield "dropped wait" if "wait" in ast.unparse(function) else "dropped call", ast.Constant(None)
            for index in range(len(arguments) - 1):
                swapped = [*arguments[:index], arguments[index + 1], arguments[index], *arguments[index + 2 :]]
                yield "swapped arguments", ast.Call(function, swapped, keywords)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, module: str) -> None:
        self._path, self._statement = [module.rpartition(".")[2]], None
        self._line: str | None = None
        self._seen: Counter[str] = Counter()

    def visit_ClassDef(self, node: ast.ClassDef | ast.FunctionDef) -> ast.AST:
        self._path.append(node.name)
        in_function = isinstance(node, ast.FunctionDef)
        node.body = [
            self.visit(each) if in_function or isinstance(each, ast.FunctionDef) else each for each in node.body
        ]
        self._path.pop()
        return node

    visit_FunctionDef = visit_ClassDef

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return node  # Only the text of an error could change.

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        node.value = self._rewrite(node.value, is_statement=True)
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        return self._rewrite(node, is_statement=False) if isinstance(node, ast.expr) else super().generic_visit(node)

    def _rewrite(self, node: ast.expr, is_statement: bool) -> ast.expr:
        if len(self._path) < 2:
            return node
        changes, original = list(_changes(copy.deepcopy(node), is_statement)), ast.unparse(node)
        super().generic_visit(node)
        for kind, changed in changes:
            name = f"{kind}: {'.'.join(self._path)}: {original} -> {ast.unparse(changed)}"
            self._seen[name] += 1
            name += f" (number {self._seen[name]})" * (self._seen[name] > 1)
            node = ast.IfExp(ast.Call(ast.Name(SWITCH, ast.Load()), [ast.Constant(name)], []), changed, node)
        return node


def with_switches(source: str, module: str) -> ast.Module:
    """Each change is named by its kind, its function and its text, so a name survives edits elsewhere."""
    return ast.fix_missing_locations(_Rewriter(module).visit(ast.parse(source)))
