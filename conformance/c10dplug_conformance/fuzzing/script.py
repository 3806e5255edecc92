"""Writes a program as a script that needs only torch. The suite runs this very text.

Beside each tensor ``a`` the script keeps a model ``A``, with one row for each rank, which local arithmetic updates.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..target import Target
from .steps import Step

_OPENING = '''\
"""torchrun --nproc-per-node {size} THIS_FILE"""
import importlib, os, pkgutil, time
import torch
import torch.distributed as dist

def program(rank, device):
    def new(numel, dtype):
        model = torch.zeros({size}, numel, dtype=dtype)
        return model[rank].to(device, copy=True), model

    def fill(tensor, model, seed):
        model.copy_(torch.randint(-{bound}, {bound}, model.shape, generator=torch.Generator().manual_seed(seed)))
        tensor.copy_(model[rank])

    def check(what, tensor, model):
        wrong = (tensor.cpu() != model[rank]).nonzero().flatten().tolist()
        assert not wrong, f"{{what}} is wrong on rank {{rank}}, in {{len(wrong)}} elements from {{wrong[0]}}"

'''
_CLOSING = """
if __name__ == "__main__":
{imports}    device = torch.device({device!r})
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
        torch.accelerator.set_device_index(device)
    dist.init_process_group({backend!r}{options})
    program(dist.get_rank(), device)
    dist.barrier()
    dist.destroy_process_group()
"""
_BOUND, _EXACT = 1000, 2**24
_REDUCED = {"sum": "sum(0)", "min": "amin(0)", "max": "amax(0)"}


@dataclass(frozen=True)
class _Form:
    """In the texts, ``x`` and ``y`` are the source and the target, and ``X`` and ``Y`` the members' rows of them."""

    call: str
    model: str
    #: How many shares the source and the target hold.
    shares: tuple[str, str] = ("1", "0")


_FORMS = {
    "all_reduce": _Form("dist.all_reduce({x}, {op}, {more})", "{X} = {X}.{reduced}"),
    "broadcast": _Form("dist.broadcast({x}, {root}, {more})", "{X} = {X_root}.clone()"),
    "reduce": _Form("dist.reduce({x}, {root}, {op}, {more})", "{X_root} = {X}.{reduced}"),
    "all_gather": _Form("dist.all_gather({ys}, {x}, {more})", "{Y} = {X}.flatten()", ("1", "n")),
    "all_gather_into_tensor": _Form("dist.all_gather_into_tensor({y}, {x}, {more})", "{Y} = {X}.flatten()", ("1", "n")),
    "reduce_scatter": _Form(
        "dist.reduce_scatter({y}, {xs}, {op}, {more})", "{Y} = {X}.{reduced}.view({n}, {k})", ("n", "1")
    ),
    "reduce_scatter_tensor": _Form(
        "dist.reduce_scatter_tensor({y}, {x}, {op}, {more})", "{Y} = {X}.{reduced}.view({n}, {k})", ("n", "1")
    ),
    "all_to_all": _Form(
        "dist.all_to_all({ys}, {xs}, {more})", "{Y} = {X}.view({n}, {n}, {k}).transpose(0, 1).flatten(1)", ("n", "n")
    ),
    "all_to_all_single": _Form(
        "dist.all_to_all_single({y}, {x}, {more})",
        "{Y} = {X}.view({n}, {n}, {k}).transpose(0, 1).flatten(1)",
        ("n", "n"),
    ),
    "gather": _Form(
        "dist.gather({x}, {ys} if rank == {root} else None, {root}, {more})", "{Y_root} = {X}.flatten()", ("1", "n")
    ),
    "scatter": _Form(
        "dist.scatter({y}, {xs} if rank == {root} else None, {root}, {more})",
        "{Y} = {X_root}.view({n}, {k})",
        ("n", "1"),
    ),
    "barrier": _Form("dist.barrier({more})", "", ("0", "0")),
    "all_reduce_coalesced": _Form(
        "dist.all_reduce_coalesced([{x}, {y}], {op}, {more})", "{X}, {Y} = {X}.{reduced}, {Y}.{reduced}", ("1", "n")
    ),
    "functional.all_reduce": _Form(
        "torch.ops._c10d_functional.all_reduce({x}, {reduction!r}, {group}.group_name)",
        "{Y} = {X}.{reduced}",
        ("1", "1"),
    ),
    "send_recv": _Form(
        "dist.{i}send({x}, {next}, {group}, {tag}) if rank == {root} else dist.{i}recv({y}, {root}, {group}, {tag})",
        "{Y_next} = {X_root}",
        ("1", "1"),
    ),
    "batch_isend_irecv": _Form(
        "dist.batch_isend_irecv([dist.P2POp(dist.isend, {x}, {after}[rank], {group}), "
        "dist.P2POp(dist.irecv, {y}, {before}[rank], {group})])",
        "{Y} = {X}.roll(1, 0)",
        ("1", "1"),
    ),
}


@dataclass
class _Pending:
    due: int
    #: The names of its group and its tensors.
    uses: set[str]
    lines: list[str]


@dataclass
class _Writer:
    size: int
    #: The argument that gives a group its options, if there is one.
    options: str
    lines: list[str] = field(default_factory=list)
    groups: set[str] = field(default_factory=set)
    pending: list[_Pending] = field(default_factory=list)
    #: The dtype and the length of each tensor, and the largest magnitude that it may hold.
    tensors: dict[str, tuple[str, int]] = field(default_factory=dict)
    magnitudes: dict[str, int] = field(default_factory=dict)

    def add(self, number: int, step: Step) -> None:
        form, count = _FORMS[step.op], len(step.members)
        names = [f"{'abcde'[slot]}_{step.dtype}" for slot in (step.source, step.target)]
        lengths = [step.numel * (count if shares == "n" else int(shares)) for shares in form.shares]
        used = {name: length for name, length, shares in zip(names, lengths, form.shares, strict=True) if shares != "0"}
        self.finish(lambda each: bool(each.uses & used.keys()))
        group = self._group(step)
        self._prepare(number, step, used)
        fields = _fields(step, group, names, lengths)
        ranks = [fields["root"], fields["next"]] if step.op == "send_recv" else list(step.members)
        if step.late >= 0:
            self.lines.append(f"time.sleep(0.005 if rank == {step.late} else 0)")
        self.lines += self._on(ranks, f"work{number} = {form.call.format(**fields)}")
        self.lines += [form.model.format(**fields)] if form.model else []
        ending = [line for text in _ending(number, step, fields) for line in self._on(ranks, text)]
        ending += [f'check("{name} after {step.op}", {name}, {name.upper()})' for name in used]
        self.pending.append(_Pending(number + (0 if step.way == "blocking" else step.lag), {group, *used}, ending))
        self.finish(lambda each: each.due <= number)
        if step.destroys:
            self.destroy(group, step.members)

    def finish(self, is_due: Callable[[_Pending], bool]) -> None:
        for each in [each for each in self.pending if is_due(each)]:
            self.pending.remove(each)
            self.lines += each.lines

    def destroy(self, group: str, members: Sequence[int]) -> None:
        if group in self.groups:
            self.groups.remove(group)
            self.finish(lambda each: group in each.uses)
            self.lines += self._on(members, f"dist.barrier({group}); dist.destroy_process_group({group})")

    def _on(self, ranks: Sequence[object], line: str) -> list[str]:
        return [line] if len(ranks) == self.size else [f"if rank in {list(ranks)}:", f"    {line}"]

    def _group(self, step: Step) -> str:
        if not step.group and step.members == tuple(range(self.size)):
            return "dist.group.WORLD"
        if (name := _group_name(step)) not in self.groups:
            self.groups.add(name)
            order = "" if list(step.members) == sorted(step.members) else ", sort_ranks=False"
            self.lines.append(f"{name} = dist.new_group({list(step.members)}{order}{self.options})")
        return name

    def _prepare(self, number: int, step: Step, used: dict[str, int]) -> None:
        """Every sum stays exact, and every tensor has cells beyond the operand."""
        for index, (name, length) in enumerate(used.items()):
            self.tensors[name] = step.dtype, max(self.tensors.get(name, ("", 0))[1], step.offset + length + 2)
            if not step.chained or self.magnitudes.get(name, _EXACT) * len(step.members) >= _EXACT:
                self.lines.append(f"fill({name}, {name.upper()}, {2 * number + index})")
                self.magnitudes[name] = _BOUND
        grown = max((self.magnitudes[name] for name in used), default=0) * len(step.members)
        self.magnitudes |= dict.fromkeys(used, grown)


def _fields(step: Step, group: str, names: list[str], lengths: list[int]) -> dict[str, object]:
    members, count = list(step.members), len(step.members)
    root, following = members[step.root % count], members[(step.root + 1) % count]
    fields: dict[str, object] = {
        "n": count,
        "k": step.numel,
        "root": root,
        "next": following,
        "after": dict(zip(members, [*members[1:], members[0]], strict=True)),
        "before": dict(zip([*members[1:], members[0]], members, strict=True)),
        "tag": step.tag,
        "group": group,
        "reduction": step.reduction,
        "reduced": _REDUCED[step.reduction],
        "op": f"dist.ReduceOp.{step.reduction.upper()}",
        "more": f"group={group}" + ("" if step.way == "blocking" else ", async_op=True"),
        "i": "" if step.way == "blocking" else "i",
    }
    for letter, name, length in zip("xy", names, lengths, strict=True):
        cells, model = f"{step.offset}:{step.offset + length}", name.upper()
        fields |= {letter: f"{name}[{cells}]", f"{letter}s": f"list({name}[{cells}].view({count}, {step.numel}))"}
        for suffix, rows in ("", members), ("_root", root), ("_next", following), ("_own", "rank"):
            fields[letter.upper() + suffix] = f"{model}[{rows}, {cells}]"
    return fields


def _ending(number: int, step: Step, fields: dict[str, object]) -> list[str]:
    work = f"work{number}"
    if step.op == "functional.all_reduce":
        return [f"{fields['y']} = torch.ops._c10d_functional.wait_tensor({work})"]
    if step.op == "batch_isend_irecv":
        return [f"[each.wait() for each in {work}]"]
    lines = {"blocking": [], "wait": [f"{work}.wait()"], "future": [f"{work}.get_future().wait()"]}[step.way]
    if step.op == "reduce":  # torch does not say what it leaves on the other ranks.
        lines.append("rank == {root} or {x}.copy_({X_own})".format(**fields))
    return lines


def write_script(steps: Sequence[Step], target: Target) -> str:
    options = f", pg_options=pkgutil.resolve_name({target.options!r})({target.backend!r})" if target.options else ""
    writer = _Writer(target.world_size, options)
    for number, step in enumerate(steps):
        writer.add(number, step)
    writer.finish(lambda _: True)
    for step in steps:
        writer.destroy(_group_name(step), step.members)
    made = [f"{name}, {name.upper()} = new({n}, torch.{dtype})" for name, (dtype, n) in writer.tensors.items()]
    imports = "".join(f"    importlib.import_module({module!r})\n" for module in target.imports)
    return (
        _OPENING.format(size=target.world_size, bound=_BOUND)
        + textwrap.indent("\n".join([*made, *writer.lines, ""]), "    ")
        + _CLOSING.format(imports=imports, device=target.device, backend=target.backend, options=options)
    )


def _group_name(step: Step) -> str:
    return f"group{step.group}_of_{'_'.join(map(str, step.members))}"
