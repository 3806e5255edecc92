"""Signatures as tensors, for derivations that cannot put them in an envelope."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from c10dplug.devices import accelerator_of, can_assert
from c10dplug.hookspec import BackendInfo, GroupContext
from c10dplug.runtime.health import Health
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.variables import HANDLE_FAILURES, variables_spare_the_process
from c10dplug.signatures import Disagreement, made_on_stream, signature_of

_STOPPED = "c10dplug: the ranks are in different collectives"
_NO_GRAPHS = (
    "this call is derived from others, and the device has no kernel for aten::_assert_async.msg, so in a graph nothing "
    f"would stop ranks that disagree. Add that kernel, or set {HANDLE_FAILURES}=1 to do without the check"
)


class Comparison:
    """With streams the host must not wait, so it reads what arrives only when the operation has run.

    By then later kernels could have used the result. So the device compares too, and stops if they differ, unless the
    program handles failures and so needs it.
    """

    def __init__(self, info: BackendInfo, context: GroupContext, health: Health) -> None:
        self._streams, self._rank, self._global_ranks = info.streams, context.rank, context.global_ranks
        self._health, self._is_spared = health, info.streams and variables_spare_the_process(info.device)
        self._is_off: torch.Tensor | None = None  # In pinned memory, which the device reads when it has compared.

    def spare_the_device(self) -> None:
        """Call it before an abort, which leaves garbage in place of the signatures of the calls that are enqueued."""
        self._is_spared = True
        if self._is_off is not None:
            self._is_off.fill_(True)

    def _signature(self, operation: Operation) -> bytes:
        return signature_of(operation.call, 0 if self._streams else operation.sequence)  # A graph repeats its call.

    def own(self, operation: Operation, device: torch.device) -> torch.Tensor:
        signature = self._signature(operation)
        return made_on_stream(signature, device) if self._streams else _as_tensor(signature).to(device)

    def compare(self, operation: Operation, rows: torch.Tensor, peers: Sequence[int]) -> None:
        """`rows` has the signature of each of `peers`."""
        mine = self._signature(operation)
        if not self._streams:
            self._check(rows, peers, mine)
            return
        accelerator = accelerator_of(rows.device)
        is_captured = accelerator.is_capturing(accelerator.current_stream())
        has_to_stop = not (self._is_spared or self._health.is_handled)
        if not can_assert(rows.device.type):  # It may lack pinned memory too, without which a copy waits.
            if is_captured and has_to_stop:
                raise RuntimeError(_NO_GRAPHS)
            kept = rows.new_empty(rows.shape).copy_(rows)
            operation.checks += (functools.partial(self._fetch_and_check, kept, peers, mine),)
        else:
            if not is_captured:
                if self._is_off is None:
                    with torch.inference_mode(False):
                        self._is_off = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
                pinned = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)
                pinned.copy_(_as_tensor(mine))  # It is read also if the device stops before the copy.
                pinned.copy_(rows, non_blocking=True)
                operation.checks += (lambda has_run: self._check(pinned, peers, mine),)
            if has_to_stop:
                may_go_on = (rows == self.own(operation, rows.device)).all()
                if self._is_off is not None:
                    may_go_on |= self._is_off.to(rows.device, non_blocking=True)
                torch._assert_async(may_go_on, _STOPPED)

    def _fetch_and_check(self, rows: torch.Tensor, peers: Sequence[int], mine: bytes, has_run: bool) -> None:
        if has_run:  # Until then `rows` holds garbage.
            with accelerator_of(rows.device).on_stream(_idle_stream(rows.device)):
                self._check(rows, peers, mine)

    def _check(self, rows: torch.Tensor, peers: Sequence[int], mine: bytes) -> None:
        theirs = [bytes(row) for row in rows.cpu().tolist()]
        if set(theirs) != {mine}:
            ranks = [self._global_ranks[rank] for rank in (*peers, self._rank)]
            raise Disagreement(dict(zip(ranks, (*theirs, mine), strict=True)))


def _as_tensor(signature: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(signature), dtype=torch.uint8)


@functools.cache
def _idle_stream(device: torch.device) -> torch.Stream:
    """The current one may be waiting for a later collective."""
    return torch.Stream(device)
