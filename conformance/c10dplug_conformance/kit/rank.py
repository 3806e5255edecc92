"""What a check is handed: its place in the world, a way to record failures, and a side channel to its peers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import datetime
import os
import pkgutil
import signal
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from ..model import Choice
from ..pool.channel import Channel
from ..pool.processes import die_with
from ..report import SYNCHRONISED, Failure
from ..target import Target
from . import internals
from .comparison import difference

T = TypeVar("T")

#: Seconds allowed for what should be immediate. The margin is for machines whose CPUs are heavily oversubscribed.
PATIENCE = 5.0
#: Longer than any deadline, so that a backend's own timeout cannot be mistaken for an answer.
_GROUP_TIMEOUT = 600.0
_MOST_FAILURES = 4
#: For a library's own streams, which torch may know nothing of.
_SETTLING_SECONDS = 0.3


class AbandonedError(BaseException):
    """Another rank has failed, so what this one waits for will not come."""


@dataclass
class Seat:
    """What a process keeps from one case to the next."""

    target: Target
    index: int
    local_index: int
    address: str
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    groups: dict[tuple[int, ...], dist.ProcessGroup | None] = field(default_factory=dict)
    #: Stores and groups that have to outlive the case that made them.
    kept: list[object] = field(default_factory=list)

    def select_device(self) -> None:
        """The current device is per thread."""
        if self.target.device != "cpu":
            self.device = torch.device(self.target.device, self.local_index % torch.accelerator.device_count())
            torch.accelerator.set_device_index(self.device)


class Rank:
    def __init__(self, seat: Seat, channel: Channel, case_id: str) -> None:
        self.index, self.size, self.device = seat.index, seat.target.world_size, seat.device
        self.target, self.local_index = seat.target, seat.local_index
        self.backend, self.capabilities = seat.target.backend, seat.target.capabilities
        self.shares_device, self.has_streams = seat.target.shares_device, seat.target.has_streams
        #: The same on every rank and in every run, and different for every case.
        self.seed = zlib.crc32(case_id.encode())
        self.failures: list[Failure] = []
        #: Goes into the report. Values have to be JSON.
        self.notes: dict[str, Any] = {}
        #: Threads that have to end before the case does, so that what they post cannot reach the next case.
        self.helpers: list[concurrent.futures.Future[Any]] = []
        #: In a destructive clause, exit as soon as the check returns, unless this rank holds the store.
        self.leaves = False
        #: The case is being repeated, to see whether it fails only for a missing dependency between streams.
        self.synchronises = False
        self._seat, self._channel = seat, channel
        self._mail: dict[tuple[int, str], Any] = {}
        self._exchanges = 0
        self._has_issued = False
        self._new_groups: list[dist.ProcessGroup | None] = []

    @property
    def is_last(self) -> bool:
        return self.index == self.size - 1

    @property
    def world(self) -> dist.ProcessGroup:
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def claimed(self, choices: Iterable[Choice]) -> list[Choice]:
        """The forms that the backend has, and whose capabilities it claims."""
        return [form for form in choices if form.needs <= self.capabilities and form not in self.target.missing]

    # Expectations. A failed one is recorded and the check goes on, so that its peers are not left waiting.

    def expect(self, holds: bool, what: str, expected: object, observed: object) -> bool:
        if not holds and len(self.failures) < _MOST_FAILURES:
            self.failures.append(Failure(self.index, "mismatch", what, str(expected), str(observed)))
        return holds

    def expect_equal(self, what: str, observed: object, expected: object) -> bool:
        return self.expect(observed == expected, what, repr(expected), repr(observed))

    def expect_tensor(self, what: str, observed: torch.Tensor, expected: torch.Tensor, tolerance: float = 0) -> bool:
        found = difference(observed.detach().cpu(), expected.detach().cpu(), tolerance)
        return found is None or self.expect(False, f"{what}{found.where}", found.expected, found.observed)

    def expect_error(self, what: str, action: Callable[[], object]) -> Exception | None:
        """The action has to raise an error that a caller can catch and read."""
        try:
            action()
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            self.expect(bool(str(error).strip()), what, "an error with a message", repr(error))
            return error
        self.expect(False, what, "an error", "none")
        return None

    # Time. Every bound is multiplied by --time-scale.

    def scaled(self, seconds: float) -> float:
        return seconds * self._seat.target.time_scale

    @contextlib.contextmanager
    def promptly(self, what: str, seconds: float = 0) -> Iterator[None]:
        """The driver fails the case if the block takes longer than ``seconds`` plus PATIENCE. Does not nest."""
        self._channel.send("bound", what=what, seconds=seconds + self.scaled(PATIENCE))
        try:
            yield
        finally:
            self._channel.send("unbound")

    def eventually(self, condition: Callable[[], bool], seconds: float = 0) -> bool:
        """Whether the condition comes true within ``seconds`` plus PATIENCE."""
        deadline, pause = time.monotonic() + seconds + self.scaled(PATIENCE), 0.0005
        while time.monotonic() < deadline:
            if condition():
                return True
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return condition()

    def in_thread(self, action: Callable[[], T], select_device: bool = True) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            try:
                if select_device:
                    self._seat.select_device()
                future.set_result(action())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future

    def await_inputs(self) -> None:
        """Before a call, in a synchronised repeat."""
        if self.synchronises:
            self.notes[SYNCHRONISED] = self._has_issued = True
            torch.accelerator.current_stream(self.device).synchronize()

    def await_results(self) -> None:
        """After a wait, in a synchronised repeat."""
        if self.synchronises:
            torch.accelerator.synchronize(self.device)
            time.sleep(self.scaled(_SETTLING_SECONDS) if self._has_issued else 0)
            self._has_issued = False

    # The side channel goes through the driver, never through the backend. Any thread may post; only one may fetch.

    def post(self, key: str, value: Any = None) -> None:
        self._channel.send("post", key=key, value=value)

    def has_posted(self, senders: Iterable[int], key: str, timeout: float | None = 0) -> bool:
        """Whether all the senders post the key before the timeout."""
        wanted = {(sender, key) for sender in senders}
        deadline = None if timeout is None else time.monotonic() + timeout
        while not wanted <= self._mail.keys():
            message = self._channel.receive(None if deadline is None else deadline - time.monotonic())
            if message is None:
                return False
            if message["type"] == "abandon":
                raise AbandonedError
            self._mail[message["sender"], message["key"]] = message["value"]
        return True

    def fetch(self, sender: int, key: str) -> Any:
        self.has_posted([sender], key, timeout=None)
        return self._mail[sender, key]

    def exchange(self, value: Any = None, among: Iterable[int] | None = None) -> list[Any]:
        """Every rank's value. It is also a barrier."""
        self._exchanges += 1
        key = f"exchange {self._exchanges}"
        self.post(key, value)
        return [self.fetch(sender, key) for sender in (range(self.size) if among is None else among)]

    def meet(self, among: Iterable[int] | None = None) -> None:
        self.exchange(None, among)

    def become_victim(self, number: signal.Signals) -> NoReturn:
        """Kill or stop this process. The driver expects nothing more from it."""
        self._channel.send("victim", dies=number != signal.SIGSTOP)
        os.kill(os.getpid(), number)
        os._exit(1)

    def may_end(self, key: str) -> None:
        """From now on the backend may end this process. The driver then posts the key in its place."""
        self._channel.send("may_end", key=key)

    # Groups. Every rank has to make these calls, member or not.

    def init_process_group(self, store: dist.Store | None = None, timeout: float = _GROUP_TIMEOUT, **more: Any) -> None:
        if store is None:
            store = self.new_store()
            self.keep(store)
            os.environ |= {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}
        arguments = {"backend": self.backend, "rank": self.index, "world_size": self.size} | self.group_options() | more
        os.environ |= {"RANK": str(arguments["rank"]), "WORLD_SIZE": str(arguments["world_size"])}
        dist.init_process_group(store=store, timeout=datetime.timedelta(seconds=timeout), **arguments)

    def group_options(self) -> dict[str, Any]:
        """New ones for each group, since torch writes the group's name and ranks into them."""
        return {"pg_options": pkgutil.resolve_name(self.target.options)(self.backend)} if self.target.options else {}

    def new_store(self, host: int = 0, timeout: float = _GROUP_TIMEOUT) -> dist.TCPStore:
        """A TCP store. It takes over a socket that listens on the host rank's address alone."""
        options: dict[str, Any] = {"timeout": datetime.timedelta(seconds=timeout), "wait_for_workers": False}
        if self.index != host:
            address, port = self.exchange()[host]
            return dist.TCPStore(address, port, **options)
        listener = socket.create_server((self._seat.address, 0))
        address, port = listener.getsockname()
        store = _serve_store(listener, **options)
        self.exchange([address, port])
        return store

    def new_store_apart(self) -> tuple[dist.TCPStore, int]:
        """A TCP store in a child of rank 0, and that child's id. For ranks that have no threads yet."""
        place = None
        if self.index == 0:
            with socket.create_server((self._seat.address, 0)) as listener:
                (address, port), parent = listener.getsockname(), os.getpid()
                if (child := os.fork()) == 0:
                    try:
                        die_with(parent)
                        self.keep(_serve_store(listener, wait_for_workers=False))
                        threading.Event().wait()
                    finally:
                        os._exit(1)
            place = [address, port, child]
        address, port, child = self.exchange(place)[0]
        return dist.TCPStore(address, port, timeout=datetime.timedelta(seconds=_GROUP_TIMEOUT)), child

    def keep(self, value: object) -> None:
        """Hold a reference for as long as the process lives."""
        self._seat.kept.append(value)

    def subgroup(self, size: int) -> dist.ProcessGroup | None:
        """A long-lived group of the last ranks, so that group ranks differ from global ones. None for the others."""
        return self.lasting_group(range(self.size - size, self.size))

    def renumbered(self) -> dist.ProcessGroup | None:
        """A long-lived group of two or more whose ranks are not the global ones. None for the others."""
        return self.subgroup(self.size - 1) if self.size > 2 else self.rotated()

    def rotated(self) -> dist.ProcessGroup | None:
        """A long-lived group of all ranks, in which rank 0 comes last. None where torch cannot make one."""
        if internals.CAN_REORDER_RANKS:
            return self.lasting_group([*range(1, self.size), 0])
        self.notes["not_run"] = "this torch sorts a group's ranks, so only three ranks can tell them from global ones"
        return None

    def lasting_group(self, members: Sequence[int]) -> dist.ProcessGroup | None:
        """A group that later cases use too. None for the ranks outside it."""
        if (key := tuple(members)) == tuple(range(self.size)):
            return self.world
        if key not in self._seat.groups:
            self._seat.groups[key] = self.make_group(key)
        return self._seat.groups[key]

    def new_group(self, members: Sequence[int], timeout: float = _GROUP_TIMEOUT) -> dist.ProcessGroup | None:
        """A group that is destroyed after the case. None for the ranks outside it."""
        self._new_groups.append(self.make_group(members, timeout))
        return self._new_groups[-1]

    def new_world(self, timeout: float = _GROUP_TIMEOUT) -> dist.ProcessGroup:
        """A group of all ranks that the case may break."""
        group = self.new_group(range(self.size), timeout)
        assert group is not None
        return group

    def note_refusal(self, error: Exception) -> str:
        """Record that something optional was turned down, and return the first line of the error."""
        self.notes["refused"] = message = str(error).strip().partition("\n")[0]
        return message

    def made_progress(self) -> None:
        """Start the case's deadline anew, so that a long run of calls on a slow machine is not taken for a hang."""
        self._channel.send("progress")

    def will_break(self, group: dist.ProcessGroup) -> None:
        """Say that the group has worked so far. Unless it is the world, the clause's next case may get these ranks."""
        self._channel.send("will_break", group="world" if group is self.world else "own")

    def tidy_up(self) -> None:
        """Leave the process ready for another case."""
        for helper in self.helpers:
            helper.result()
        if self._new_groups:
            self.meet()  # A peer may still be using them.
        while self._new_groups:
            if (group := self._new_groups.pop()) is not None:
                dist.destroy_process_group(group)

    def make_group(self, members: Sequence[int], timeout: float = _GROUP_TIMEOUT) -> dist.ProcessGroup | None:
        """A group that the caller has to destroy. Its ranks are in the order given."""
        order = {} if list(members) == sorted(members) else {"sort_ranks": False}
        group = dist.new_group(
            list(members), timeout=datetime.timedelta(seconds=timeout), **order, **self.group_options()
        )
        return group if self.index in members else None


def _serve_store(listener: socket.socket, **options: Any) -> dist.TCPStore:
    address, port = listener.getsockname()
    return dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach(), **options)
