"""Freeing a communicator. MPI gives its context to a later one, which would inherit whatever is unmatched in it.

So the members tell each other when they have stopped. After a failure they then match everything: each makes the
collectives that it has missed, on scratch memory, and discards the messages that it has not received. Nobody waits
for that. It goes a step further whenever the process makes a group.
"""

import json
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from c10dplug_mpi import world

_REMEMBERED = 64
_ONE_BLOCK = "Iallreduce", "Ireduce", "Ibcast"
Steps = Iterator[Any]  # Each is a request that has to complete before the next, or None for a pause.


class Ledger:
    """What a rank has started on a communicator, which it owns."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        try:
            self.mpi, self.comm, self._control = mpi, comm, comm.Dup()
        except BaseException:
            comm.Free()
            raise
        #: The number, MPI's function, the count or counts, the type, the op and the root.
        self.collectives: deque[tuple[Any, ...]] = deque([(0,)], maxlen=_REMEMBERED)
        self.sent, self.received = [0] * comm.size, 0
        self.has_ended = self.is_idle = self.is_spoilt = self._is_announced = False
        world.ledgers.add(self)

    def note(self, *collective: Any) -> None:
        if self.has_ended:
            raise RuntimeError("the communicator was aborted")
        self.collectives.append((self.collectives[-1][0] + 1, *collective))

    def note_send(self, peer: int) -> None:
        if self.has_ended:
            raise RuntimeError("the communicator was aborted")
        self.sent[peer] += 1

    def has_received(self, receive: Any) -> bool:
        if not receive.request:
            return True
        if self.has_ended and not receive.is_cancelled:
            receive.is_cancelled = True
            receive.request.Cancel()
        if (is_over := receive.request.Test(status := self.mpi.Status())) and not status.Is_cancelled():
            receive.source = status.source
            self.received += 1
        return is_over

    def end(self, has_failed: bool) -> None:
        self.has_ended = True
        self.announce_end(has_failed)

    def announce_end(self, has_failed: bool) -> None:
        with world.lock:
            if not self._is_announced:
                self._is_announced = True
                world.begin(self._steps(has_failed))

    def _steps(self, has_failed: bool) -> Steps:
        yield self._control.Iallreduce(self.mpi.IN_PLACE, any_failed := array("i", [has_failed]), self.mpi.MAX)
        if any_failed[0]:
            ledgers = yield from self._exchange([list(self.collectives), self.sent, self.is_spoilt])
            if (missed := self._missed(ledgers)) is None:
                return
            yield from self._match(missed, sum(sent[self.comm.rank] for _, sent, _ in ledgers))
        while not self.is_idle:
            yield None
        self.comm.Free()
        self._control.Free()

    def _exchange(self, own: object) -> Any:
        text, lengths = json.dumps(own).encode(), array("i", [0] * self.comm.size)
        lengths[self.comm.rank] = len(text)
        yield self._control.Iallgather(self.mpi.IN_PLACE, lengths)
        yield self._control.Iallgatherv(text, [texts := bytearray(sum(lengths)), list(lengths)])
        return [json.loads(texts[sum(lengths[:rank]) :][:size]) for rank, size in enumerate(lengths)]

    def _missed(self, ledgers: list[Any]) -> list[Any] | None:
        """Return None if the ranks disagree, or are too far apart to tell. All come to the same answer."""
        known: dict[int, Any] = {}
        for collectives, _, is_spoilt in ledgers:
            if is_spoilt or any(known.setdefault(number, call) != call for number, *call in collectives):
                return None
        last = max(known)
        if any(last - collectives[-1][0] >= _REMEMBERED for collectives, _, _ in ledgers):
            return None
        return [known[number] for number in range(self.collectives[-1][0] + 1, last + 1)]

    def _match(self, missed: list[Any], messages: int) -> Steps:
        kept: list[torch.Tensor] = []

        def scratch(elements: int, code: str) -> Any:
            kept.append(torch.empty(elements * array(code).itemsize, dtype=torch.uint8))
            return self.mpi.buffer.fromaddress(kept[-1].data_ptr(), kept[-1].nbytes)

        requests = []
        for name, count, code, op, root in missed:
            if name == "Ibarrier":
                arguments = []
            elif name == "Iallgatherv":
                arguments = [self.mpi.IN_PLACE, [scratch(sum(count), code), count, code]]
            elif name == "Ireduce_scatter":
                arguments = [[scratch(sum(count), code), code], [scratch(count[self.comm.rank], code), code], count]
            else:
                whole = count if name in _ONE_BLOCK else count * self.comm.size
                arguments = [[scratch(whole, code), count, code] for _ in range(1 if name == "Ibcast" else 2)]
            arguments += [getattr(self.mpi, op)] if op else []
            requests.append(getattr(self.comm, name)(*arguments, *([] if root is None else [root])))
        discarded, status = 0, self.mpi.Status()
        while self.received + discarded < messages:
            if message := self.comm.Improbe(status=status):
                requests.append(message.Irecv([scratch(status.Get_count(), "B"), self.mpi.BYTE]))
                discarded += 1
            else:
                yield None
        yield from requests
