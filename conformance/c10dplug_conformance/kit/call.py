"""One operation with its buffers and its expected result, ready to be issued and checked."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import internals, oracle
from .buffers import Allocate
from .operands import Data, Operands, Uneven
from .operations import OPERATIONS
from .rank import Rank

#: The most elements in a rank's share of a call that ``verify`` repeats. Larger ones would cost the suite much time.
_MOST_REPEATED = 2048


class Call(Operands):
    """Every member of the group builds the same Call, apart from its layouts.

    ``shape`` is that of one rank's share. ``root`` is a group rank, by default the last. Calls of one case need
    different ``seed``s to have different data. ``data(rank, part, shape)`` replaces the oracle's inputs.
    ``uneven`` is for the splits of ``all_to_all_single``, and ``lengths`` are those of a coalesced call's members.
    ``allocate`` gives the memory of each buffer.
    """

    def __init__(
        self,
        rank: Rank,
        op: str,
        *,
        group: dist.ProcessGroup | None = None,
        dtype: str = "float32",
        shape: Sequence[int] = (3, 5),
        reduction: str = "sum",
        root: int | None = None,
        input_layout: str = "contiguous",
        output_layout: str = "contiguous",
        seed: int = 0,
        data: Data | None = None,
        uneven: Uneven = False,
        lengths: Sequence[int] = (),
        allocate: Allocate | None = None,
    ) -> None:
        layouts = input_layout, output_layout
        super().__init__(rank, group, dtype, shape, reduction, root, layouts, seed, data, uneven, lengths, allocate)
        self.name, self.operation = op, OPERATIONS[op]
        self.may_reduce = self.operation.reduces or op == "barrier"  # See ``instead``.
        self.tolerance = oracle.tolerance(self.dtype, reduction, self.size)
        #: Whether ``verify`` makes the call twice. All members have to agree on it.
        self.is_repeated = (sum(lengths) or math.prod(shape)) <= _MOST_REPEATED
        #: The tensors that a functional operation gave back.
        self.returned: list[torch.Tensor] = []
        self._build()

    def _build(self) -> None:
        self._issue = self.operation.build(self)

    def again(self) -> Call:
        """An equal call on other tensors, with new data unless that was given. Not for one made with ``instead``."""
        repeat = copy.copy(self)
        repeat.inputs, repeat.outputs, repeat.expected, repeat.returned = [], [], [], []
        repeat.repetition += 1
        repeat._build()
        return repeat

    def instead(self, name: str, action: Callable[[], object]) -> Call:
        """Make this a one-off blocking call. Start from a barrier, which has no buffers, and add your own."""
        self.name, self._issue, self.is_repeated = name, lambda _: action(), False
        return self

    @property
    def results(self) -> list[torch.Tensor]:
        return self.returned or [buffer.tensor for buffer in self.outputs]

    @property
    def awaited(self) -> int:
        """A member whose data others need, so that holding it back keeps the operation from completing."""
        return (self.root + 1) % self.size if self.operation.flow == "to_root" else self.root

    @property
    def receiver(self) -> int:
        """A member that needs the data of the awaited one."""
        return {"to_root": self.root, "pairs": self.awaited - 1}.get(
            self.operation.flow, (self.awaited + 1) % self.size
        )

    @property
    def needs_awaited(self) -> bool:
        """Whether this rank cannot finish before that member has started."""
        return self.me != self.awaited and (self.me == self.receiver or self.operation.flow in ("all", "from_root"))

    def start(self) -> list[Any]:
        """Issue it asynchronously. Returns its works, or futures; a functional operation has none."""
        self.rank.await_inputs()
        issued = self._issue(True)
        handles = issued if isinstance(issued, list) else [issued]
        if handles and isinstance(handles[0], torch.Tensor):
            self.returned = handles
            return []
        if any(handle is None for handle in handles):
            raise TypeError(f"{self.name} returned None with async_op=True")
        return handles

    def join_batch(self) -> None:
        """Issue it inside an open batch. The work is the batch's, so the call need not return one."""
        self.rank.await_inputs()
        self._issue(True)

    def wait(self, handles: list[Any]) -> None:
        for tensor in self.returned:
            internals.wait_tensor(tensor)
        for handle in handles:
            handle.wait()
        self.rank.await_results()

    def run(self) -> None:
        """Issue it in its blocking form, if it has one."""
        if self.operation.returns == "tensors":
            self.wait(self.start())
        else:
            self.rank.await_inputs()
            self._issue(False)
            self.rank.await_results()

    def drop_inputs(self) -> None:
        """Give up every reference to the inputs of a call that has been issued."""
        self.inputs.clear()
        del self._issue

    def drop_outputs(self) -> None:
        """For one whose works are dropped too. No result is left to check."""
        self.outputs.clear()
        self.expected.clear()

    def snapshot(self) -> list[torch.Tensor]:
        """The results as they are at this moment."""
        self.rank.await_results()
        return [_copy(tensor.detach()) for tensor in self.results]

    def describe(self) -> dict[str, Any]:
        """For a failure. The shape is that of one rank's share."""
        about = {"op": str(self.name), "dtype": str(self.dtype).removeprefix("torch."), "shape": list(self.shape)}
        return about | {"reduction": self.reduction} if self.operation.reduces else about

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        failures = self.rank.failures
        before = len(failures)
        yield
        failures[before:] = [dataclasses.replace(failure, call=self.describe()) for failure in failures[before:]]

    def check(self, snapshot: list[torch.Tensor] | None = None) -> None:
        with self._blamed():
            self._check(snapshot)

    def _check(self, snapshot: list[torch.Tensor] | None) -> None:
        name = f"{self.name} (repeated)" if self.repetition else self.name
        results = self.results if snapshot is None else snapshot
        self.rank.expect_equal(f"number of results of {name}", len(results), len(self.expected))
        for index, (result, expected) in enumerate(zip(results, self.expected, strict=False)):
            if expected is not None:
                self.rank.expect_tensor(f"result {index} of {name}", result, expected, self.tolerance)
        for index, buffer in enumerate(self.outputs):
            self.rank.expect_equal(f"bytes written outside output {index} of {name}", buffer.damaged_guard_bytes(), 0)
        for index, buffer in enumerate(self.inputs):
            self.rank.expect(buffer.is_untouched(), f"input {index} of {name}", "unchanged", "overwritten")

    def verify(self) -> None:
        """A backend may take another path once it has seen a call, so this makes two. Every member has to use it."""
        self.verify_once()
        self.verify_a_repeat()

    def verify_once(self) -> None:
        self.run()
        self.check()

    def verify_a_repeat(self) -> None:
        if self.is_repeated:
            self.again().verify_once()

    def attempt(self, finish: Callable[[], list[torch.Tensor]] | None = None) -> bool:
        """Verify something optional. Returns False if it was refused, which has to leave every buffer as it was.

        ``finish`` replaces the blocking form, and returns a snapshot.
        """
        try:
            snapshot = (finish or self.run)()
        except (RuntimeError, ValueError, TypeError) as error:
            message = self.rank.note_refusal(error)
            untouched = all(buffer.is_untouched() for buffer in self.inputs + self.outputs)
            with self._blamed():
                self.rank.expect(bool(message), "the refusal", "an error with a message", repr(error))
                self.rank.expect(untouched, f"the buffers after the error {message!r}", "unchanged", "written to")
            return False
        self.check(snapshot)
        return True


class BatchedCall(Call):
    """The operation twice, on tensors of its own each time, in one ``_coalescing_manager(device=...)``."""

    def _build(self) -> None:
        members = [self.operation.build(self) for _ in range(2)]

        def issue(async_op: bool) -> list[Any]:
            with internals.coalescing_manager(self.group, self.rank.device, async_op) as manager:
                for member in members:
                    member(True)
            return list(manager.works)

        self._issue = issue


def call_behind(error: BaseException) -> dict[str, Any]:
    """The description of the call that raised the error as it was issued or waited for. Empty if none did."""
    ours = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is globals())
    calls = [names["self"] for names in ours if isinstance(names.get("self"), Call)]
    return calls[-1].describe() if calls and hasattr(calls[-1], "operation") else {}


def expect_usable(rank: Rank, group: dist.ProcessGroup | None = None) -> None:
    """An ordinary collective on the group still gives the right result."""
    Call(rank, "all_reduce", group=group, seed=-2).verify_once()


def verify_or_refuse(call: Call, once: bool = False) -> bool:
    """The call is right, or all ranks that take part refuse it and the group stays usable. Returns False for that."""
    accepted = call.attempt()
    takes_part = bool(call.inputs or call.outputs)
    answers = call.rank.exchange(accepted if takes_part else None, among=call.members)
    if False in answers:
        call.rank.expect(True not in answers, "which ranks accepted the call", "all or none", answers)
        expect_usable(call.rank, call.group)
    elif not once:
        call.verify_a_repeat()
    return False not in answers


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8).clone().view(torch.bool) if tensor.dtype is torch.bool else tensor.clone()
