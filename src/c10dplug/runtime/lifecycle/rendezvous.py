"""The meeting of a new group's ranks in the store. A rank that waits for a late one blocks in a single request."""

from __future__ import annotations

import contextlib
import json
import time
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from c10dplug.runtime.lifecycle import hosts, leftovers
from c10dplug.runtime.lifecycle.stores import for_connecting, in_time, root_of

_VOID = b"void"
_MARGIN_SECONDS = 1.0  # In which a store that works tells who is missing.
_MARGIN_SECONDS_PER_RANK = 0.001


class Agreement(NamedTuple):
    #: A name for this life of the group, which no earlier group in the same store has had.
    token: str
    #: The highest number that a rank has offered.
    highest: int
    hosts: tuple[str, ...]


def meet(store: Any, rank: int, size: int, timeout: timedelta, offer: int = 0, is_exclusive: bool = False) -> Agreement:
    """With `is_exclusive`, no earlier group of this store's prefix is still in use.

    torch reuses group names, and so store keys, when a job restarts or initialises again. So rank 0 opens the meeting
    under a new token, waits until all are there, and gives the verdict. Any other rank joins the meeting that is open,
    and moves on if that is declared void. One that succeeds leaves no key under the prefix.
    """
    meeting = _Meeting(dist.PrefixStore(f"c10dplug/{size}", store), size, for_connecting(timeout))
    take_part = partial(meeting.lead, offer, is_exclusive) if rank == 0 else partial(meeting.attend, rank, offer)
    return in_time(store, timeout.total_seconds(), take_part, _MARGIN_SECONDS + size * _MARGIN_SECONDS_PER_RANK)


class _Meeting:
    def __init__(self, store: Any, size: int, timeout: timedelta) -> None:
        self._store, self._size, self._timeout = store, size, timeout
        self._deadline = time.monotonic() + timeout.total_seconds()

    def lead(self, offer: int, is_exclusive: bool) -> Agreement:
        store, token = self._store, leftovers.new_token()
        root_of(store).set(leftovers.key_of(token), leftovers.HEALTHY)
        try:
            verdict = self._gather(token, offer) if self._size > 1 else _verdict([_card(0, offer)])
        except RuntimeError:
            leftovers.note_abandoned(store, token, self._size)
            raise
        if is_exclusive:
            leftovers.succeed(store, token, self._size)
        return _agreement(token, verdict)

    def _gather(self, token: str, offer: int) -> str:
        store, verdict = leftovers.findable(self._store, token, 0), f"{token}/verdict"
        self._open(token)
        present: dict[int | None, str] = {peer: f"{token}/here/{peer}" for peer in range(1, self._size)}
        try:
            self._await(store, present)
            while not store.check(list(present.values())):  # One has given up meanwhile.
                self._await(store, present)
        except dist.DistStoreError:
            _delete(self._store, "open")
            store.set(verdict, _VOID)
            raise
        _delete(self._store, "open")
        store.set(verdict, outcome := _verdict([_card(0, offer), *store.get(f"{token}/cards").decode().splitlines()]))
        self._await(store, {None: f"{token}/all-informed"})  # This rank may host the store, so it leaves last.
        _delete(store, verdict, f"{token}/cards", f"{token}/informed", f"{token}/all-informed")
        return outcome

    def _open(self, token: str) -> None:
        """Replace the meeting of a rank 0 that has died in it, or one that the store could not delete."""
        earlier = self._store.get("open").decode() if self._store.check(["open"]) else None
        self._store.set("open", token)
        if earlier is not None:
            store = leftovers.findable(self._store, earlier, 0)
            if store.compare_set(f"{earlier}/verdict", "", _VOID) == _VOID:
                leftovers.note_abandoned(self._store, earlier, self._size)
            store.set(f"{earlier}/replaced", "")

    def attend(self, rank: int, offer: int) -> Agreement:
        past = None
        while True:
            self._await(self._store, {None if past else 0: "open"})
            store = leftovers.findable(self._store, token := self._store.get("open").decode(), rank)
            if token == past:
                self._await(store, {0: f"{token}/replaced"})
            elif not store.check([f"{token}/verdict"]) and (verdict := self._join(store, token, rank, offer)) != _VOID:
                break
            past = token
        if store.add(f"{token}/informed", 1) == self._size - 1:
            store.set(f"{token}/all-informed", "")
        return _agreement(token, verdict)

    def _join(self, store: Any, token: str, rank: int, offer: int) -> bytes:
        here = f"{token}/here/{rank}"
        store.append(f"{token}/cards", _card(rank, offer) + "\n")
        store.set(here, "")
        try:
            self._await(store, {None: f"{token}/verdict"})
        finally:
            _delete(store, here)
        return store.get(f"{token}/verdict")

    def _await(self, store: Any, keys: dict[int | None, str]) -> None:
        """Wait for keys, given by the rank that sets each."""
        try:
            store.wait(list(keys.values()), timedelta(seconds=max(0.001, self._deadline - time.monotonic())))
        except RuntimeError as error:
            if time.monotonic() < self._deadline - 0.01:
                raise
            absent = [rank for rank, key in keys.items() if rank is not None and not store.check([key])]
            who = f"ranks {absent}" if absent else "the other ranks"
            raise dist.DistStoreError(f"timed out after {self._timeout} while waiting for {who} to join") from error


def _card(rank: int, offer: int) -> str:
    return json.dumps([rank, offer, *hosts.own_identity()])


def _verdict(cards: list[str]) -> str:
    """A rank that has given up and come again has two cards."""
    latest = {rank: (offer, (name, place)) for rank, offer, name, place in map(json.loads, cards)}
    offers, identities = zip(*(latest[rank] for rank in sorted(latest)), strict=True)
    return json.dumps([max(offers), hosts.runs_of(identities)], separators=(",", ":"))


def _agreement(token: str, verdict: str | bytes) -> Agreement:
    highest, runs = json.loads(verdict)
    return Agreement(token, highest, hosts.names_in(runs))


def _delete(store: Any, *keys: str) -> None:
    with contextlib.suppress(RuntimeError):  # Not every store can.
        for key in keys:
            store.delete_key(key)
