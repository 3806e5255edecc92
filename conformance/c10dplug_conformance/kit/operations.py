"""Every form in which torch hands an operation to a backend, and what each should produce.

A builder adds its buffers to the operands of a call, and returns a function that issues it, given ``async_op``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from ..model import Choice
from . import internals
from .internals import functional
from .operands import Operands

Issue = Callable[[bool], Any]
Builder = Callable[[Operands], Issue]
Flow = Literal["all", "from_root", "to_root", "pairs", "ring"]
Returns = Literal["works", "futures", "tensors"]


@dataclass(frozen=True)
class Operation:
    name: Choice
    build: Builder
    flow: Flow
    returns: Returns
    reduces: bool
    #: Which tensors the caller supplies. One that is changed in place counts as an output.
    takes: tuple[str, ...]


OPERATIONS: dict[str, Operation] = {}


def _operation(
    name: str,
    flow: Flow = "all",
    returns: Returns = "works",
    reduces: bool = False,
    takes: tuple[str, ...] = ("input", "output"),
    needs: tuple[str, ...] = (),
) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        choice = Choice(name, ["p2p"], ranks=2) if flow in ("pairs", "ring") else Choice(name, needs)
        OPERATIONS[name] = Operation(choice, build, flow, returns, reduces, takes)
        return build

    return register


def _functional(name: str, **traits: Any) -> Callable[[Builder], Builder]:
    """Registers the operator if this torch release has it."""
    if not hasattr(functional, name):
        return lambda build: build
    traits.setdefault("takes", ("input",))
    return _operation(f"functional.{name}", returns="tensors", **traits)


def _parts(call: Operands) -> list[tuple[int, tuple[int, ...]]]:
    """The number and shape of each tensor of a coalesced operation. Their sizes differ."""
    if call.lengths:
        return [(100 * index, (length,)) for index, length in enumerate(call.lengths)]
    if not call.shape:
        return [(0, ()), (100, ()), (200, ())]
    return [(100 * index, (call.shape[0] + index, *call.shape[1:])) for index in range(3)]


def _join(pieces: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(pieces) if pieces[0].dim() else torch.stack(pieces)


def _from_each(call: Operands, part: int = 0, shape: tuple[int, ...] | None = None) -> list[torch.Tensor]:
    return [call.data(member, part, shape) for member in range(call.size)]


def _for_each(call: Operands, part: int = 0, shape: tuple[int, ...] | None = None) -> list[torch.Tensor]:
    return [call.data(call.me, part + member, shape) for member in range(call.size)]


def _blocks(call: Operands) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Those that this rank receives in an all-to-all, and those that it sends."""
    everyone = range(call.size)
    return [call.block(each, call.me) for each in everyone], [call.block(call.me, each) for each in everyone]


def partner_of(call: Operands) -> int | None:
    """Ranks pair off from the last one down, and the higher of a pair sends. An odd rank out has no partner."""
    partner = call.me - 1 if (call.size - call.me) % 2 else call.me + 1
    return partner if partner >= 0 else None


# Eager collectives


@_operation("all_reduce", reduces=True, takes=("output",))
def _all_reduce(call: Operands) -> Issue:
    tensor = call.in_place(call.data(call.me), call.reduced())
    return lambda async_op: dist.all_reduce(tensor, call.reduce_op, call.group, async_op)


@_operation("broadcast", "from_root", takes=("output",))
def _broadcast(call: Operands) -> Issue:
    tensor = call.in_place(call.data(call.me), call.data(call.root))
    return lambda async_op: dist.broadcast(tensor, call.members[call.root], call.group, async_op)


@_operation("reduce", "to_root", reduces=True, takes=("output",))
def _reduce(call: Operands) -> Issue:
    tensor = call.in_place(call.data(call.me), call.reduced() if call.me == call.root else None)
    return lambda async_op: dist.reduce(tensor, call.members[call.root], call.reduce_op, call.group, async_op)


@_operation("all_gather")
def _all_gather(call: Operands) -> Issue:
    source, outputs = call.input(call.data(call.me)), [call.output(piece) for piece in _from_each(call)]
    return lambda async_op: dist.all_gather(outputs, source, call.group, async_op)


@_operation("all_gather_into_tensor")
def _all_gather_into_tensor(call: Operands) -> Issue:
    source, output = call.input(call.data(call.me)), call.output(_join(_from_each(call)))
    return lambda async_op: dist.all_gather_into_tensor(output, source, call.group, async_op)


@_operation("reduce_scatter", reduces=True)
def _reduce_scatter(call: Operands) -> Issue:
    sources, output = [call.input(piece) for piece in _for_each(call)], call.output(call.reduced(call.me))
    return lambda async_op: dist.reduce_scatter(output, sources, call.reduce_op, call.group, async_op)


@_operation("reduce_scatter_tensor", reduces=True)
def _reduce_scatter_tensor(call: Operands) -> Issue:
    source, output = call.input(_join(_for_each(call))), call.output(call.reduced(call.me))
    return lambda async_op: dist.reduce_scatter_tensor(output, source, call.reduce_op, call.group, async_op)


@_operation("all_to_all")
def _all_to_all(call: Operands) -> Issue:
    sources = [call.input(piece) for piece in _for_each(call)]
    outputs = [call.output(piece) for piece in _from_each(call, call.me)]
    return lambda async_op: dist.all_to_all(outputs, sources, call.group, async_op)


@_operation("all_to_all_single")
def _all_to_all_single(call: Operands) -> Issue:
    received, sent = _blocks(call)
    source, output = call.input(_join(sent)), call.output(_join(received))
    splits = [[len(block) for block in side] if call.uneven else None for side in (received, sent)]
    return lambda async_op: dist.all_to_all_single(output, source, splits[0], splits[1], call.group, async_op)


@_operation("gather", "to_root")
def _gather(call: Operands) -> Issue:
    source = call.input(call.data(call.me))
    outputs = [call.output(piece) for piece in _from_each(call)] if call.me == call.root else None
    return lambda async_op: dist.gather(source, outputs, call.members[call.root], call.group, async_op)


if hasattr(dist, "gather_single"):

    @_operation("gather_single", "to_root", needs=("gather-single",))
    def _gather_single(call: Operands) -> Issue:
        source, root = call.input(call.data(call.me)), call.members[call.root]
        output = call.output(_join(_from_each(call))) if call.me == call.root else None
        return lambda async_op: vars(dist)["gather_single"](source, output, root, call.group, async_op)


@_operation("scatter", "from_root")
def _scatter(call: Operands) -> Issue:
    sources = [call.input(piece) for piece in _for_each(call)] if call.me == call.root else None
    output = call.output(call.data(call.root, call.me))
    return lambda async_op: dist.scatter(output, sources, call.members[call.root], call.group, async_op)


@_operation("barrier", takes=())
def _barrier(call: Operands) -> Issue:
    return lambda async_op: dist.barrier(call.group, async_op)


# Coalesced collectives


@_operation("all_reduce_coalesced", returns="futures", reduces=True, takes=("output",))
def _all_reduce_coalesced(call: Operands) -> Issue:
    tensors = [call.in_place(call.data(call.me, *part), call.reduced(*part)) for part in _parts(call)]
    return lambda async_op: dist.all_reduce_coalesced(tensors, call.reduce_op, call.group, async_op)


@_operation("all_gather_coalesced", returns="futures", needs=("allgather-coalesced",))
def _all_gather_coalesced(call: Operands) -> Issue:
    sources = [call.input(call.data(call.me, *part)) for part in _parts(call)]
    outputs = [[call.output(call.data(member, *part)) for part in _parts(call)] for member in range(call.size)]
    return lambda async_op: dist.all_gather_coalesced(outputs, sources, call.group, async_op)


def _managed(call: Operands, steps: list[Callable[[], Any]]) -> Issue:
    """Without ``device=``, torch's coalescing manager turns the steps into one coalesced call on any backend."""

    def issue(async_op: bool) -> Any:
        with internals.coalescing_manager(call.group, None, async_op) as manager:
            for step in steps:
                step()
        return list(manager.works)

    return issue


@_operation("managed.all_reduce", reduces=True, takes=("output",))
def _managed_all_reduce(call: Operands) -> Issue:
    tensors = [call.in_place(call.data(call.me, *part), call.reduced(*part)) for part in _parts(call)]
    return _managed(call, [functools.partial(dist.all_reduce, each, call.reduce_op, call.group) for each in tensors])


@_operation("managed.all_gather")
def _managed_all_gather(call: Operands) -> Issue:
    pairs = [(call.output(_join(_from_each(call, *p))), call.input(call.data(call.me, *p))) for p in _parts(call)]
    return _managed(call, [functools.partial(dist.all_gather_into_tensor, *pair, call.group) for pair in pairs])


@_operation("managed.reduce_scatter", reduces=True)
def _managed_reduce_scatter(call: Operands) -> Issue:
    pairs = [
        (call.output(call.reduced(part + call.me, shape)), call.input(_join(_for_each(call, part, shape))))
        for part, shape in _parts(call)
    ]
    step = functools.partial(dist.reduce_scatter_tensor, op=call.reduce_op, group=call.group)
    return _managed(call, [functools.partial(step, *pair) for pair in pairs])


# Point to point


@_operation("send_recv", "pairs")
def _send_recv(call: Operands) -> Issue:
    partner = partner_of(call)
    if partner is None:
        return lambda async_op: []
    peer = call.members[partner]
    if partner < call.me:
        source = call.input(call.data(call.me))
        return lambda async_op: (dist.isend if async_op else dist.send)(source, peer, call.group)
    output = call.output(call.data(partner))
    return lambda async_op: (dist.irecv if async_op else dist.recv)(output, peer, call.group)


@_operation("batch_isend_irecv", "ring")
def _batch_isend_irecv(call: Operands) -> Issue:
    before, after = (call.me - 1) % call.size, (call.me + 1) % call.size
    source, output = call.input(call.data(call.me)), call.output(call.data(before))

    def issue(async_op: bool) -> Any:
        send = dist.P2POp(dist.isend, source, call.members[after], call.group)
        works = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, output, call.members[before], call.group)])
        return works if async_op else [work.wait() for work in works]

    return issue


# Functional collectives


@_functional("all_reduce", reduces=True)
def _functional_all_reduce(call: Operands) -> Issue:
    source = call.input(call.data(call.me))
    call.expected.append(call.reduced())
    return lambda _: functional.all_reduce(source, call.reduction, call.group.group_name)


@_functional("all_reduce_", reduces=True, takes=("output",))
def _functional_all_reduce_in_place(call: Operands) -> Issue:
    tensor = call.in_place(call.data(call.me), call.reduced())
    return lambda _: functional.all_reduce_(tensor, call.reduction, call.group.group_name)


@_functional("all_reduce_coalesced", reduces=True)
def _functional_all_reduce_coalesced(call: Operands) -> Issue:
    sources = [call.input(call.data(call.me, *part)) for part in _parts(call)]
    call.expected += [call.reduced(*part) for part in _parts(call)]
    return lambda _: functional.all_reduce_coalesced(sources, call.reduction, call.group.group_name)


@_functional("all_reduce_coalesced_", reduces=True, takes=("output",))
def _functional_all_reduce_coalesced_in_place(call: Operands) -> Issue:
    tensors = [call.in_place(call.data(call.me, *part), call.reduced(*part)) for part in _parts(call)]
    return lambda _: functional.all_reduce_coalesced_(tensors, call.reduction, call.group.group_name)


@_functional("broadcast", flow="from_root")
def _functional_broadcast(call: Operands) -> Issue:
    source = call.input(call.data(call.me))
    call.expected.append(call.data(call.root))
    return lambda _: functional.broadcast(source, call.root, call.group.group_name)


@_functional("broadcast_", flow="from_root", takes=("output",))
def _functional_broadcast_in_place(call: Operands) -> Issue:
    tensor = call.in_place(call.data(call.me), call.data(call.root))
    return lambda _: functional.broadcast_(tensor, call.root, call.group.group_name)


@_functional("all_gather_into_tensor")
def _functional_all_gather(call: Operands) -> Issue:
    source = call.input(call.data(call.me))
    call.expected.append(_join(_from_each(call)))
    return lambda _: functional.all_gather_into_tensor(source, call.size, call.group.group_name)


@_functional("all_gather_into_tensor_out", takes=("input", "output"))
def _functional_all_gather_out(call: Operands) -> Issue:
    source, output = call.input(call.data(call.me)), call.output(_join(_from_each(call)))
    return lambda _: functional.all_gather_into_tensor_out(source, call.size, call.group.group_name, out=output)


@_functional("all_gather_into_tensor_coalesced")
def _functional_all_gather_coalesced(call: Operands) -> Issue:
    sources = [call.input(call.data(call.me, *part)) for part in _parts(call)]
    call.expected += [_join(_from_each(call, *part)) for part in _parts(call)]
    return lambda _: functional.all_gather_into_tensor_coalesced(sources, call.size, call.group.group_name)


@_functional("reduce_scatter_tensor", reduces=True)
def _functional_reduce_scatter(call: Operands) -> Issue:
    source = call.input(_join(_for_each(call)))
    call.expected.append(call.reduced(call.me))
    return lambda _: functional.reduce_scatter_tensor(source, call.reduction, call.size, call.group.group_name)


@_functional("reduce_scatter_tensor_out", reduces=True, takes=("input", "output"))
def _functional_reduce_scatter_out(call: Operands) -> Issue:
    source, output = call.input(_join(_for_each(call))), call.output(call.reduced(call.me))
    name = call.group.group_name
    return lambda _: functional.reduce_scatter_tensor_out(source, call.reduction, call.size, name, out=output)


@_functional("reduce_scatter_tensor_coalesced", reduces=True)
def _functional_reduce_scatter_coalesced(call: Operands) -> Issue:
    sources = [call.input(_join(_for_each(call, *part))) for part in _parts(call)]
    call.expected += [call.reduced(part + call.me, shape) for part, shape in _parts(call)]
    name = call.group.group_name
    return lambda _: functional.reduce_scatter_tensor_coalesced(sources, call.reduction, call.size, name)


@_functional("all_to_all_single")
def _functional_all_to_all_single(call: Operands) -> Issue:
    received, sent = _blocks(call)
    source, splits = call.input(_join(sent)), [[len(block) for block in side] for side in (received, sent)]
    call.expected.append(_join(received))
    return lambda _: functional.all_to_all_single(source, *splits, call.group.group_name)


def _names(accept: Callable[[Operation], bool]) -> tuple[Choice, ...]:
    return tuple(operation.name for operation in OPERATIONS.values() if accept(operation))


ALL_OPS = _names(lambda operation: True)
EAGER_OPS = _names(lambda operation: operation.returns != "tensors")
FUNCTIONAL_OPS = _names(lambda operation: operation.returns == "tensors")
#: Those that hand the caller a Work.
WORK_OPS = _names(lambda operation: operation.returns == "works")
DATA_OPS = _names(lambda operation: bool(operation.takes))
REDUCING_OPS = _names(lambda operation: operation.reduces)
ROOTED_OPS = _names(lambda operation: operation.flow in ("from_root", "to_root"))
#: One form for each method that a native backend implements.
BASIC_OPS = _names(lambda operation: "." not in operation.name and bool(operation.takes))
COLLECTIVES = _names(lambda operation: operation.flow not in ("pairs", "ring"))
BASIC_COLLECTIVES = tuple(op for op in BASIC_OPS if op in COLLECTIVES)
COALESCED_OPS = tuple(op for op in ALL_OPS if "coalesced" in op or op.startswith("managed."))
