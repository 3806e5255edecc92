"""Meetings of a group's ranks in the store."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def agree_on_token(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """Return a name for this life of the group, which no earlier group in the same store has had.

    torch reuses group names, and so store keys, when a job restarts or initialises again. Each rank therefore asks
    under a fresh nonce, and rank 0 keeps answering until all have taken its token.
    """
    nonce = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", nonce)
        for _ in _polls(timeout.total_seconds()):
            if store.check([f"welcome/{nonce}"]):
                token = store.get(f"welcome/{nonce}").decode()
                store.add(f"{token}/joined", 1)
                return token
        raise dist.DistStoreError(f"timed out after {timeout} while waiting for the other ranks to join the group")
    hellos = [f"hello/{peer}" for peer in range(1, size)]
    answered: set[bytes] = set()
    for _ in _polls(timeout.total_seconds()):
        if (answered and store.add(f"{nonce}/joined", 0) == size - 1) or size == 1:
            return nonce
        if store.check(hellos) and (fresh := set(store.multi_get(hellos)) - answered):
            store.multi_set([f"welcome/{theirs.decode()}" for theirs in fresh], [nonce] * len(fresh))
            answered |= fresh
    absent = [peer for peer, key in enumerate(hellos, 1) if not store.check([key])]
    raise dist.DistStoreError(f"timed out after {timeout} while waiting for ranks {absent or ''} to join the group")


def roll_call(store: Any, rank: int, ranks: Sequence[int], seconds: float, check: Callable[[], None]) -> list[int]:
    """Wait for every rank to call this with the same empty store. Return the global ranks that did not in time."""
    store.set(str(rank), "")
    store.add("present", 1)
    for _ in _polls(seconds):
        check()
        if store.add("present", 0) == len(ranks):
            return []
    return [member for peer, member in enumerate(ranks) if not store.check([str(peer)])]


def _polls(seconds: float) -> Iterator[None]:
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        yield
        time.sleep(min(0.1, 0.0005 + elapsed / 8))
    yield
