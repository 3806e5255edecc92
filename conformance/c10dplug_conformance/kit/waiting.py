"""The ways in which a program waits for an operation, and holding a peer back so that a wait has to wait."""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from . import internals
from .call import Call
from .operations import OPERATIONS
from .rank import Rank

WAYS = ("blocking", "wait", "wait_timeout", "thread", "poll", "future", "callback", "wait_tensor", "wait_tensor_thread")

#: How long a late rank stays away after its peers began to wait. It sets how surely a wait that returns early is
#: caught; a correct backend passes with any value.
_DWELL_SECONDS = 0.01
#: A backend may block while it issues, so a late rank does not wait for ever to hear that its peers have issued.
_ISSUE_SECONDS = 1.0


def can_wait(op: str, way: str) -> bool:
    operation = OPERATIONS[op]
    if way.startswith("wait_tensor"):
        # A barrier has no tensor, and inside a coalesced batch torch has no work to register.
        return op not in ("barrier", "batch_isend_irecv")
    if operation.returns == "futures":
        return way in ("blocking", "poll", "future", "callback")
    return operation.returns == "works"


def future_of(handle: Any) -> Any:
    return handle if isinstance(handle, torch.Future) else handle.get_future()


def is_complete(handle: Any) -> bool:
    """A future of a device with streams is done once its operation is queued."""
    return handle.done() if isinstance(handle, torch.Future) else handle.is_completed()


def shows_completion(rank: Rank, handle: Any) -> bool:
    """Whether ``is_complete`` means that the outputs are filled."""
    return not (rank.has_streams and isinstance(handle, torch.Future))


def complete(call: Call, way: str, issued: Callable[[], object] = lambda: None) -> list[torch.Tensor]:
    """Issue the call and wait in the given way alone. Returns the results as they were when the wait ended.

    ``issued`` runs just before the rank starts to wait.
    """
    if way == "blocking":
        issued()
        call.run()
        return call.snapshot()
    registers = way.startswith("wait_tensor") and call.operation.returns != "tensors"
    with internals.in_flight_context() if registers else contextlib.nullcontext():
        handles = call.start()
        issued()
        if way in ("future", "callback") and not has_futures(call, handles):
            way = "wait"
        return _WAITS[way](call, handles)


def has_futures(call: Call, handles: list[Any]) -> bool:
    """torch's documentation lets a send or a receive refuse to give one."""
    try:
        for work in handles if call.operation.flow in ("pairs", "ring") else ():
            work.get_future()
    except RuntimeError as error:
        call.rank.note_refusal(error)
        return False
    return True


def complete_with_late_peer(call: Call, way: str) -> list[torch.Tensor]:
    """As ``complete``, but the member whose data the others need starts only when they are waiting."""
    key = f"waiting in repetition {call.repetition}"
    if call.me != call.awaited:
        return complete(call, way, lambda: call.rank.post(key))
    stay_away(call, key)
    return complete(call, way)


def verify_with_late_peer(rank: Rank, op: str, way: str) -> Call:
    """Judge a way of waiting for a call that is new to the group, and then for its repeat."""
    first = Call(rank, op, shape=new_shape(rank))
    for call in first, first.again():
        call.check(complete_with_late_peer(call, way))
    return first


def new_shape(rank: Rank) -> tuple[int, int]:
    """A small one that earlier cases are unlikely to have used for the operation."""
    return 3, 6 + rank.seed % 90


def stay_away(call: Call, key: str) -> bool:
    """Return a little after all other members have posted the key, or False if they block instead."""
    have_posted = call.rank.has_posted(others(call), key, _ISSUE_SECONDS)
    time.sleep(_DWELL_SECONDS)
    return have_posted


def post_from_thread(rank: Rank, key: str) -> None:
    """Post the key a little later, from another thread: by then this one has blocked, and has to have let it run."""

    def tick() -> None:
        time.sleep(3 * _DWELL_SECONDS)
        rank.post(key)

    rank.helpers.append(rank.in_thread(tick))


def others(call: Call) -> list[int]:
    return [member for member in call.members if member != call.rank.index]


def warm_up(call: Call) -> None:
    """Run an equal call, which makes this one a repeat. A backend may block while it connects on first use."""
    call.again().run()
    call.rank.meet(call.members)


def _wait(call: Call, handles: list[Any]) -> list[torch.Tensor]:
    call.wait(handles)
    return call.snapshot()


def _wait_timeout(call: Call, handles: list[Any]) -> list[torch.Tensor]:
    for work in handles:
        call.rank.expect_equal("wait(timeout)", work.wait(datetime.timedelta(minutes=5)), True)
    return call.snapshot()


def _poll(call: Call, handles: list[Any]) -> list[torch.Tensor]:
    completed = call.rank.eventually(lambda: all(map(is_complete, handles)))
    call.rank.expect(completed, "is_completed() with no wait()", "turns True", "stays False")
    for handle in handles:
        if completed and not shows_completion(call.rank, handle):
            handle.wait()  # It only orders the stream.
    snapshot = call.snapshot()
    call.wait(handles)  # Raises if it completed with an error.
    return snapshot if completed else call.snapshot()


def _future(call: Call, handles: list[Any]) -> list[torch.Tensor]:
    for handle in handles:
        future_of(handle).wait()
    return call.snapshot()


def _callback(call: Call, handles: list[Any]) -> list[torch.Tensor]:
    snapshots = [] if handles else [call.snapshot()]
    futures = [future_of(handle) for handle in handles]
    left, lock = len(futures), threading.Lock()

    def read(future: Any) -> list[torch.Tensor]:
        nonlocal left
        future.value()
        with lock:
            left -= 1
            if left:
                return []
        for each in futures if len(futures) > 1 else ():
            each.wait()  # All are done, but this callback's stream follows only one of them.
        snapshots.append(call.snapshot())
        # A callback runs on a stream of its own. Waiting for it covers the devices of the tensors that it returns.
        return [*snapshots[0], torch.zeros(1, device=call.rank.device)]

    for chained in [future.then(read) for future in futures]:
        chained.wait()
    return snapshots[0]


def _wait_tensor(call: Call, handles: list[Any]) -> list[torch.Tensor]:
    if not call.results:  # This rank only sends.
        return _wait(call, handles)
    # Each result is read straight after its own wait, last one first: any of them has to be enough.
    snapshot = []
    for tensor in reversed(call.results):
        waited = internals.wait_tensor(tensor)
        call.rank.await_results()
        snapshot.append(waited.detach().clone())
    return snapshot[::-1]


_WAITS: dict[str, Callable[[Call, list[Any]], list[torch.Tensor]]] = {
    "wait": _wait,
    "wait_timeout": _wait_timeout,
    "thread": lambda call, handles: call.rank.in_thread(lambda: _wait(call, handles)).result(),
    "poll": _poll,
    "future": _future,
    "callback": _callback,
    "wait_tensor": _wait_tensor,
    "wait_tensor_thread": lambda call, handles: call.rank.in_thread(lambda: _wait_tensor(call, handles)).result(),
}
