"""torch's collective methods, in all their forms and spellings, as requests to a group. Both bridges share them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import version
from c10dplug.bridge.common.registry import in_flight_context
from c10dplug.bridge.dynamo import hide_methods
from c10dplug.hookspec import ReduceOp
from c10dplug.runtime.group import Group
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.plan.requests import SUM, Reduction, coalesce

Tensors = Sequence[torch.Tensor]

_REDUCTIONS = {int(getattr(dist.ReduceOp, op.name)): SUM if op is SUM.op else Reduction(op) for op in ReduceOp}
_NO_TIMEOUT = timedelta(0)

is_thread_profiled, profiler = torch._C._autograd._profiler_enabled, torch.autograd.profiler


def profiling() -> bool:
    return profiler._is_profiler_enabled or is_thread_profiled()  # The second misses a profiler of all threads.


def _reduction(opts: Any) -> Reduction:
    if opts is None:
        return SUM
    given = getattr(opts, "reduceOp", opts)  # The convenience overloads pass the op itself.
    known = _REDUCTIONS.get(hash(given))  # The op's number, at a third of the cost of asking for it.
    if known is not None:
        return known
    factor = given.__getstate__()[1] if isinstance(given, dist.ReduceOp) else None
    if factor is None:
        raise ValueError(f"the reduce op {getattr(given, 'op', given)} is unknown, or lacks its factor")
    return Reduction(ReduceOp.SUM, factor)


def _root(opts: Any) -> int:
    return 0 if opts is None else getattr(opts, "rootRank", opts)


def _duration(seconds: Any) -> timedelta:
    if isinstance(seconds, timedelta):
        return seconds
    if isinstance(seconds, float):  # As in torch's bindings, which refuse an int.
        return timedelta(seconds=seconds)
    raise TypeError(f"the timeout must be a timedelta or a float, not {seconds!r}")


@hide_methods
class Calls:
    """Where ProcessGroup's bindings also take a bare tensor, op, root or timeout, so do these, at the same position."""

    _group: Group

    def _issue(self, operation: Operation, async_op: bool) -> Any:
        raise NotImplementedError

    def _call(self, operation: Operation, opts: Any, timeout: Any = None) -> Any:
        if timeout is None:
            timeout = getattr(opts, "timeout", _NO_TIMEOUT)
        elif type(timeout) is not timedelta:
            timeout = _duration(timeout)
        if timeout > _NO_TIMEOUT:
            operation.timeout = timeout.total_seconds()
        if version.HAS_CALL_CONFIG and (config := getattr(opts, "config", None)) is not None:
            self._group.configure(operation, config)
        if getattr(opts, "asyncOp", True):
            return self._issue(operation, True)
        if in_flight_context() or profiling() or self._group.batches.open:
            return self._issue(operation, False)
        return self._group.issue(operation, False)  # No work comes of it, so the bridges have nothing to add.

    def _one(self, op: str, tensors: Any) -> Any:
        if type(tensors) is not list and isinstance(tensors, torch.Tensor):  # The second test is slow to say no.
            return tensors
        if len(tensors) != 1:
            raise self._group.requests.check.error(op, f"takes one tensor per rank, not {len(tensors)}")
        return tensors[0]

    def _per_rank(self, op: str, role: str, tensors: Any) -> Tensors:
        if tensors and not isinstance(tensors[0], torch.Tensor):
            tensors = self._one(op, tensors)
        self._group.requests.check.per_rank(op, f"list of {role}s", tensors)
        return list(tensors)

    def _on_root(self, op: str, role: str, tensors: Any, root: int) -> Tensors:
        return self._per_rank(op, role, tensors) if root == self._group.context.rank else ()

    def _check_pairs(self, op: str, outputs: Sequence[Any], inputs: Tensors) -> None:
        if len(outputs) != len(inputs):
            raise self._group.requests.check.error(op, f"got {len(inputs)} inputs and {len(outputs)} outputs")

    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, *, op: Any = None) -> Any:
        how = _reduction(opts if op is None else op)
        return self._call(self._group.requests.all_reduce(self._one("all_reduce", tensors), how), opts, timeout)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        members = self._group.fusion.all_reduce(list(tensors), _reduction(opts))
        return self._call(coalesce("all_reduce_coalesced", members), opts)

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, *, root: int | None = None) -> Any:
        root = _root(opts) if root is None else root
        return self._call(self._group.requests.broadcast(self._one("broadcast", tensors), root), opts, timeout)

    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None, *, root: int | None = None
    ) -> Any:
        how = _reduction(opts if type(opts) is c10d.ReduceOptions else op)
        root = _root(opts) if root is None else root
        return self._call(self._group.requests.reduce(self._one("reduce", tensors), how, root), opts, timeout)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        blocks = self._per_rank("all_gather", "output", outputs)
        operation = self._group.requests.all_gather(blocks, self._one("all_gather", inputs))
        return self._call(operation, opts, getattr(opts, "timeout", opts))

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        return self._call(self._group.requests.all_gather([output], input), opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        """`outputs[rank][i]` receives that rank's `inputs[i]`."""
        self._group.requests.check.per_rank("all_gather_coalesced", "list of output lists", outputs)
        for row in outputs:
            self._check_pairs("all_gather_coalesced", row, inputs)
        members = self._group.fusion.all_gather(list(zip(*outputs, strict=True)), list(inputs))
        operation = coalesce("all_gather_coalesced", members)
        operation.given = inputs, [tensor for row in outputs for tensor in row]
        return self._call(operation, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        self._check_pairs("all_gather_coalesced", outputs, inputs)
        members = self._group.fusion.all_gather([[output] for output in outputs], list(inputs))
        return self._call(coalesce("all_gather_coalesced", members), opts)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Any:
        output, blocks = self._one("reduce_scatter", outputs), self._per_rank("reduce_scatter", "input", inputs)
        how = _reduction(opts if op is None else op)
        return self._call(self._group.requests.reduce_scatter(output, blocks, how), opts, timeout)

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        return self._call(self._group.requests.reduce_scatter(output, [input], _reduction(opts)), opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        self._check_pairs("reduce_scatter_coalesced", outputs, inputs)
        members = self._group.fusion.reduce_scatter(list(outputs), list(inputs), _reduction(opts))
        return self._call(coalesce("reduce_scatter_coalesced", members), opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        outputs, inputs = self._per_rank("all_to_all", "output", outputs), self._per_rank("all_to_all", "input", inputs)
        splits = [tensor.numel() for tensor in outputs], [tensor.numel() for tensor in inputs]
        return self._call(self._group.requests.all_to_all(outputs, inputs, *splits), opts)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Any:
        requests = self._group.requests
        output_splits = requests.check.splits("output", output, output_split_sizes)
        input_splits = requests.check.splits("input", input, input_split_sizes)
        operation = requests.all_to_all([output], [input], output_splits, input_splits)
        return self._call(operation, opts, getattr(opts, "timeout", opts))

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: int | None = None
    ) -> Any:
        root = _root(opts) if root is None else root
        blocks = self._on_root("gather", "output", outputs, root)
        return self._call(self._group.requests.gather(blocks, self._one("gather", inputs), root), opts, timeout)

    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        blocks = [output] if _root(opts) == self._group.context.rank else []
        return self._call(self._group.requests.gather(blocks, input, _root(opts)), opts)

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: int | None = None
    ) -> Any:
        root = _root(opts) if root is None else root
        blocks = self._on_root("scatter", "input", inputs, root)
        return self._call(self._group.requests.scatter(self._one("scatter", outputs), blocks, root), opts, timeout)

    def barrier(self, opts: Any = None) -> Any:
        operation = self._group.requests.barrier(getattr(opts, "device_ids", ()))
        return self._call(operation, opts, getattr(opts, "timeout", opts))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Any:
        return self._issue(self._group.requests.message(True, self._one("send", tensors), dstRank, tag), True)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Any:
        return self._issue(self._group.requests.message(False, self._one("recv", tensors), srcRank, tag), True)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._issue(self._group.requests.message(False, self._one("recv", tensors), None, tag), True)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        limit = getattr(timeout, "timeout", timeout)  # C++ passes options, and Python a duration.
        seconds = -1 if limit is None else _duration(limit).total_seconds()
        self._group.monitored_barrier(seconds if seconds >= 0 else self._group.timeout, wait_all_ranks)

    allreduce_sparse = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single


@functools.cache
def collective_methods() -> tuple[str, ...]:
    """Name the methods that return a Work and that this torch's ProcessGroup has."""
    names = (name for name in vars(Calls) if not name.startswith("__") and name != "monitored_barrier")
    return tuple(name for name in names if hasattr(c10d.ProcessGroup, name))
