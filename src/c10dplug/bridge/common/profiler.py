"""Operations as events of torch's profiler, with their sizes."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import _autograd

from c10dplug.bridge.common.leases import Lease
from c10dplug.runtime.group import Group
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import call_bounded, pool

# Completing one ends its event. Until then `stop` has to stay in place, although the group may have gone.
_open: dict[torch.futures.Future[None], Lease] = {}
_ending = threading.RLock()


def issue_profiled(group: Group, operation: Operation, async_op: bool) -> None:
    """With streams the event covers the launch, as NCCL's does. Without, it lasts until the operation has ended."""
    tensors = operation.inputs or operation.outputs
    event = _autograd._record_function_with_args_enter(f"{group.name}:{operation.name}", *tensors)
    try:
        group.issue(operation, async_op)
    except BaseException:
        _autograd._record_function_with_args_exit(event)
        raise
    if async_op and not group.info.streams:
        _end_with(operation, event)
        if operation.is_collective:  # Or its end would be seen only when something waits for it.
            group.follow(operation)
    else:
        _autograd._record_function_with_args_exit(event)


@held
def _end_with(operation: Operation, event: Any) -> None:
    trigger: torch.futures.Future[None] = torch.futures.Future()
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, trigger)
    _open[trigger] = Lease()
    issuer, end = threading.get_ident(), partial(_end, trigger)
    # An event that ends on the thread where it began would count as the parent of all that ran there meanwhile.
    operation.on_end(lambda: pool.run_surely(end) if threading.get_ident() == issuer else end())


def _end(*triggers: torch.futures.Future[None]) -> None:
    with _ending:
        for trigger in filter(_open.__contains__, triggers):
            with _open.pop(trigger):
                trigger.set_result(None)


def stop(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An event that ended after its profiler had stopped would write to freed memory."""
    if _open:
        call_bounded(partial(_end, *_open.copy()), math.inf, surely=True)
    with _ending:
        return stock(*args, **kwargs)
