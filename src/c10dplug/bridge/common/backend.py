"""The rest of a backend's surface that both bridges share: issuing, lifecycle, memory and completion hooks."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any, NoReturn

import torch
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import version
from c10dplug.bridge.common.calls import Calls, profiling
from c10dplug.bridge.common.frames import inside_functional_op, inside_send_or_recv
from c10dplug.bridge.common.leases import Lease
from c10dplug.bridge.common.profiler import issue_profiled
from c10dplug.bridge.common.work import Work
from c10dplug.bridge.dynamo import hide_methods
from c10dplug.errors import UnsupportedError
from c10dplug.hookspec import Allocator
from c10dplug.runtime.group import Group
from c10dplug.runtime.operation import FAILED, SUCCEEDED, Operation
from c10dplug.runtime.process.signals import held

_OP_TYPES = {
    "all_reduce": "ALLREDUCE",
    "all_reduce_coalesced": "ALLREDUCE_COALESCED",
    "all_gather": "ALLGATHER",
    "all_gather_coalesced": "ALLGATHER_COALESCED",
    "reduce_scatter_coalesced": "COALESCED",
    "all_to_all": "ALLTOALL",
    "batch": "COALESCED",
}


@dataclasses.dataclass(frozen=True)
class WorkInfo:
    """Has the fields of torch's WorkInfo, which Python cannot construct."""

    op_type: Any
    seq: int
    time_started: datetime
    time_finished: datetime
    active_duration: timedelta


class _Destroying(threading.local):
    errors: list[BaseException] | None = None  # Inside destroy_process_group, which raises them when it has finished.
    since: float | None = None  # When that began. All its groups share one grace.


class _Creating(threading.local):
    ours = False  # Whether torch is making a group of a plugin's.
    recorder = False  # Whether it is attaching its own flight recorder to a group.


creating, destroying = _Creating(), _Destroying()


def _unclaimed(feature: str) -> Callable[..., NoReturn]:
    def refuse(self: Common, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(f"{self._group.name} does not support {feature}")

    return refuse


@hide_methods
class Common(Calls):
    supports_coalescing = True  # The framework completes a batch whether or not the plugin can.
    supports_splitting = version.SPLITS_PYTHON_GROUPS
    # Left to torch's Backend, each of these would look itself up for ever.
    supports_time_estimate = _supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False
    shrink: Callable[..., Any] = _unclaimed("shrinking before torch 2.14")
    reconfigure: Callable[..., Any] = _unclaimed("reconfiguring before torch 2.14")
    get_reconfigure_handle: Callable[..., Any] = _unclaimed("reconfiguring before torch 2.14")
    merge = merge_remote_group = _unclaimed("merging")
    suspend, resume, memory_stats = _unclaimed("suspend"), _unclaimed("resume"), _unclaimed("memory_stats")

    def __init__(self, group: Group, stands_in_for: str | None) -> None:
        """`stands_in_for` is the backend of torch's in whose place C10DPLUG_REPLACE has put the plugin."""
        self._group, self._stands_in_for = group, stands_in_for
        self._lease = Lease().at_most_as_long_as(self)

    def rank(self) -> int:
        return self._group.context.rank

    def size(self) -> int:
        return self._group.context.size

    def _run(self, operation: Operation, async_op: bool) -> Work | None:
        group = self._group
        if group.batches.open and (batch := group.batches.current()) is not None:
            batch.members.append(operation)
            return batch.work if async_op else None
        work = Work(group, operation) if async_op else None
        if operation.messages:
            operation.waited_at_once = inside_send_or_recv()
        if profiling():
            issue_profiled(group, operation, async_op)
        else:
            group.issue(operation, async_op)
        if operation.messages:  # It has none once it has ended.
            group.watch_owner(operation, work)
        return work

    def send(self, tensors: Sequence[torch.Tensor], dstRank: int, tag: int) -> Any:
        work = super().send(tensors, dstRank, tag)
        if inside_functional_op():  # It registers the work under its input too, on which nobody waits.
            work.registered = [*work.registered, *tensors]
        return work

    @held
    def _begin_batch(self) -> None:
        batch = self._group.batches.begin()
        batch.work = Work(self._group, batch.operation)
        batch.work.refusal = "is sent when its coalescing block ends, so wait after the block"

    @held
    def _end_batch(self) -> Work:
        if (batch := self._group.batches.take()) is None:
            raise RuntimeError(f"{self._group.name}: no coalescing block is open")
        operation, work = batch.operation, batch.work
        operation.absorb(batch.members)
        work.results, work.refusal = operation.results, None
        if batch.members:
            self._group.watch_owner(operation, work)
            issue_profiled(self._group, operation, True) if profiling() else self._group.issue(operation, True)
        else:
            operation.move_to(SUCCEEDED)
        return work

    @held
    def _discard_batch(self) -> None:
        """Forget a batch that an exception cut short."""
        if (batch := self._group.batches.take()) is not None:
            batch.work.refusal = "was not sent, because its block raised"
            batch.operation.move_to(FAILED)

    @held
    def _as_one_batch(self, issue_members: Callable[[], object]) -> Work:
        self._begin_batch()
        try:
            issue_members()
        except BaseException:
            self._discard_batch()
            raise
        return self._end_batch()

    def getBackendName(self) -> str:
        """C++ asks this. Were the answer "gloo", DDP's logger would cast the backend to Gloo's class."""
        return self._group.name

    def name(self) -> str:
        return self._stands_in_for or self._group.name

    _get_backend_name = name

    def abort(self) -> None:
        self._group.abort()

    @property
    def supports_abort_hooks(self) -> bool:
        return not creating.recorder

    def register_abort_hook(self, hook_id: int, hook: Callable[[], object]) -> None:
        self._group.abort_hooks[hook_id] = hook

    def unregister_abort_hook(self, hook_id: int) -> None:
        self._group.abort_hooks.pop(hook_id, None)

    registerAbortHook, unregisterAbortHook = register_abort_hook, unregister_abort_hook  # What C++ calls on 2.14.

    def shutdown(self) -> None:
        self._discard_batch()
        with self._lease:
            error = self._group.shutdown(destroying.since)
        if error is None:
            return
        if destroying.errors is None:
            raise error
        destroying.errors.append(error)

    def get_error(self) -> Any:
        failure = self._group.failure()
        return getattr(c10d.ErrorType, failure.kind.name if failure else "SUCCESS")

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= timedelta(0):
            raise ValueError(f"{self._group.name}: the timeout must be positive, not {timeout}")
        self._group.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self._group.extend_timeout(max(0.0, timeout.total_seconds()))

    def _get_sequence_number_for_group(self) -> int:
        return self._group.last_sequence

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    def _enable_collectives_timing(self) -> None:
        """Operations are always timed."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The plugin was given the bound device when it was created."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """new_group makes a fresh communicator, so ranks outside it have nothing to do."""

    def _wait_for_pending_works(self) -> None:
        self._group.wait_for_all(messages=True)

    def _has_hooks(self) -> bool:
        return self._group.completions is not None

    def _register_on_completion_hook(self, hook: Callable[[WorkInfo], None]) -> None:
        if self._has_hooks():
            raise RuntimeError(f"{self._group.name}: this group has a completion hook already")

        def report(name: str, sequence: int, start: float, end: float) -> None:
            op_type = getattr(c10d.OpType, _OP_TYPES.get(name, name.upper()), c10d.OpType.UNKNOWN)
            times = datetime.fromtimestamp(start), datetime.fromtimestamp(end), timedelta(seconds=end - start)
            hook(WorkInfo(op_type, sequence, *times))

        self._group.set_completion_hook(report)

    @property
    def mem_allocator(self) -> Any:
        if "mem_allocator" not in self._group.variant.hooks:
            raise UnsupportedError(f"{self._group.name} does not support mem_allocator")
        return self._group.ask("mem_allocator")

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        group = self._group
        if isinstance(device, int):  # The caller is C++.
            if not version.ALLOCATES_FROM_CPP:
                return False
            device = torch.device(group.info.device, device) if device >= 0 else group.context.device
        elif torch.device(device).type != group.info.device:
            return False
        hooks = group.variant.hooks
        if "supports_tensor_alloc" in hooks and not group.ask("supports_tensor_alloc", device=torch.device(device)):
            return False
        return "allocate_tensor" in hooks or ("mem_allocator" in hooks and isinstance(self.mem_allocator, Allocator))

    def allocate_tensor(
        self, size: int, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> torch.Tensor:
        group = self._group
        device, dtype = torch.device(device or group.context.device), dtype or torch.get_default_dtype()
        if not self.supports_tensor_alloc(device):
            raise UnsupportedError(f"{group.name} does not support allocate_tensor on {device}")
        if size < 0:
            raise ValueError(f"{group.name}: allocate_tensor: the size {size} is negative")
        if "allocate_tensor" in group.variant.hooks:
            return group.ask("allocate_tensor", numel=size, dtype=dtype, device=device)
        return self.mem_allocator.allocate(size, dtype)

    def _split(self, store: Any, ranks: Sequence[int], name: str, timeout: timedelta, options: Any) -> Group | None:
        parent = self._group.context
        if parent.rank not in ranks:
            return self._group.split(ranks, None)
        context = dataclasses.replace(
            parent,
            store=store,
            rank=ranks.index(parent.rank),
            size=len(ranks),
            global_ranks=tuple(parent.global_ranks[rank] for rank in ranks),
            name=name,
            timeout=timeout,
            options=parent.options if options is None else options,
        )
        return self._group.split(ranks, context)


def registry_tensors(operation: Operation) -> list[torch.Tensor]:
    """Return the tensors under which torch registers an operation's work."""
    tensors = operation.results
    return [tensor for tensor in tensors if not tensor.is_sparse]
