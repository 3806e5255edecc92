"""Groups whose members change. Each new set of members gets a new `Group`, so a plugin needs no hook for it."""

from __future__ import annotations

import dataclasses
import hashlib
import secrets
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from c10dplug.hookspec import GroupContext
from c10dplug.loading.plugin import Manager, Variant
from c10dplug.runtime.group import Group
from c10dplug.runtime.lifecycle.rendezvous import meet
from c10dplug.runtime.lifecycle.stores import in_time, own_client, set_default
from c10dplug.runtime.process.signals import held

_UUIDS_REMEMBERED = 256


class Member(NamedTuple):
    """What a reconfigure handle says of its process. A set of handles gets its ranks in the order of these."""

    rank: int
    identity: str


class Life(NamedTuple):
    group: Group
    store: Any
    #: The most groups that torch has named in any member. A late joiner has named fewer than the others.
    groups_named: int


class Membership:
    """One process's part in a group that can be reconfigured. It outlives each of the group's lives."""

    def __init__(self, variant: Variant, context: GroupContext, observers: Mapping[str, Manager]) -> None:
        self._variant, self._context, self._observers = variant, context, observers
        self._name, self._identity = variant.plugin.name, secrets.token_hex(8)
        self._used = deque[int](maxlen=_UUIDS_REMEMBERED)

    def unconnected(self) -> Group:
        """Return a group that has met nobody and is closed already, so every operation raises."""
        info = dataclasses.replace(self._variant.info, communicator=object, tags=True, streams=False)
        context = dataclasses.replace(self._context, store=dist.HashStore())
        group = Group(dataclasses.replace(self._variant, info=info), context, {}, None, lambda _: object(), "none")
        group.closing.retire("with enable_reconfigure=True, a group connects only in dist._reconfigure")
        group.variant = self._variant  # Symmetric memory that is allocated now has to serve the later lives.
        return group

    def handle(self, rank: int) -> str:
        return f"{self._name}:{rank}:{self._identity}"

    def read(self, handles: Collection[str]) -> list[Member]:
        """Return the members in the order of their new ranks."""
        members = [self._read_one(handle) for handle in handles]
        identities = {member.identity for member in members}
        if len(identities) < len(members):
            raise RuntimeError(f"{self._name}: reconfigure got two handles of one process; handles must be unique")
        if self._identity not in identities:
            raise RuntimeError(f"{self._name}: this process's handle is not among the {len(members)} to reconfigure to")
        return members if isinstance(handles, Sequence) else sorted(members)

    def _read_one(self, handle: str) -> Member:
        match handle.split(":"):
            case [self._name, rank, identity] if rank.isdecimal():
                return Member(int(rank), identity)
        raise RuntimeError(f"{self._name}: {handle[:100]!r} is no reconfigure handle of this backend")

    @held
    def reconfigure(self, old: Group, uuid: int, members: Sequence[Member], timeout: timedelta, named: int) -> Life:
        """Once the uuid is accepted, `old` is closed in any case."""
        identities = [member.identity for member in members]
        rank, size, prefix = identities.index(self._identity), len(members), f"reconfigure/{uuid}"
        store = dist.PrefixStore(prefix, self._claim(uuid, _digest(identities), timeout))
        old.closing.retire(f"it was closed for reconfigure {uuid}")
        token, most_named, hosts = meet(store, rank, size, timeout, named)
        context = dataclasses.replace(self._context, store=store, rank=rank, size=size, timeout=timeout)
        context = dataclasses.replace(context, global_ranks=tuple(range(size)), hosts=hosts)
        group = _connect(self._variant, context, self._observers, token)
        group.inherit_settings(old)
        return Life(group, dist.PrefixStore(prefix, self._context.store), most_named)

    def _claim(self, uuid: int, members: str, timeout: timedelta) -> Any:
        """Return the client that has asked. Every rank asks, so that none waits for peers that have refused."""
        advice = "Give all members the same handles, and a uuid that no group of this store has had"
        if uuid in self._used:
            raise RuntimeError(f"{self._name}: the reconfigure uuid {uuid} was already used by this process. {advice}")
        client = own_client(self._context.store, timeout)
        claim = partial(set_default, client, "reconfigure/claims", str(uuid), members, _UUIDS_REMEMBERED)
        first = in_time(client, timeout.total_seconds(), claim)
        if first != members:
            raise RuntimeError(f"{self._name}: the reconfigure uuid {uuid} was already used for other ranks. {advice}")
        self._used.append(uuid)
        return client


@held
def shrink(parent: Group, store: Any, excluded: Collection[int], is_default: bool, options: Any) -> tuple[Group, Any]:
    """Return a group of the parent's other ranks, and its store. It asks nothing of the parent, which may have failed.

    The ranks of a default group are numbered anew.
    """
    old = parent.context
    if old.rank in excluded or not all(0 <= rank < old.size for rank in excluded):
        raise RuntimeError(f"{parent.name}: rank {old.rank} of {old.size} cannot shrink its group by {[*excluded]}")
    kept = [rank for rank in range(old.size) if rank not in excluded]
    timeout = timedelta(seconds=parent.queue.timeout)
    store = dist.PrefixStore(f"shrink/{_digest(kept)}", store)
    context = dataclasses.replace(
        old,
        store=store,
        rank=kept.index(old.rank),
        size=len(kept),
        global_ranks=tuple(range(len(kept)) if is_default else (old.global_ranks[rank] for rank in kept)),
        timeout=timeout,
        options=old.options if options is None else options,
    )
    return found(parent.variant, context, parent.observers), store


@held
def found(variant: Variant, context: GroupContext, observers: Mapping[str, Manager]) -> Group:
    """Make a group that torch has not named. Its members give it a name that no other group has."""
    client = own_client(context.store, context.timeout)
    token, _, hosts = meet(client, context.rank, context.size, context.timeout)
    name = f"{variant.plugin.name}-{token[:12]}"
    return _connect(variant, dataclasses.replace(context, store=client, name=name, hosts=hosts), observers, token)


def _connect(variant: Variant, context: GroupContext, observers: Mapping[str, Manager], token: str) -> Group:
    group = Group(variant, context, observers, None, None, token)
    group.health.is_handled = True
    return group


def _digest(values: Sequence[object]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
