"""A group's communicators, created within a deadline and in sight of the peers."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from c10dplug.derive.collectives import Collectives
from c10dplug.derive.piecewise import Piecewise
from c10dplug.hookspec import BackendInfo, GroupContext
from c10dplug.loading import catalog
from c10dplug.loading.plugin import Manager, Variant
from c10dplug.operations import COLLECTIVES
from c10dplug.runtime.health import Failure, Health, Kind, summary
from c10dplug.runtime.lifecycle import leftovers
from c10dplug.runtime.lifecycle.notices import POLL_SECONDS, Notices
from c10dplug.runtime.lifecycle.rendezvous import meet
from c10dplug.runtime.lifecycle.stores import for_connecting
from c10dplug.runtime.link.link import Link, abort_all
from c10dplug.runtime.link.observers import Observed
from c10dplug.runtime.link.opening import Create, as_on_this_thread, open_link
from c10dplug.runtime.link.wire import derived_tag, wire_beside
from c10dplug.runtime.process.signals import lending_main_thread, user_insists
from c10dplug.runtime.process.threads import Late, call_bounded, run_bounded

T = TypeVar("T")

_MARGIN_SECONDS = 2.0  # A library that keeps the timeout itself has the better error, so it comes first.


@dataclasses.dataclass
class _Timeout:
    """The plugin may keep it, so it refers to nothing of the group."""

    seconds: float

    def __call__(self) -> float:
        return self.seconds


class Connection:
    """Owns what a group has outside the process: its links, its part of the store, and its failure notices."""

    def __init__(self, variant: Variant, context: GroupContext, parent: Connection | None, token: str | None) -> None:
        has_met = token is not None
        if token is None:  # torch gives no two open groups one name, except when it splits.
            token, _, hosts = meet(context.store, context.rank, context.size, context.timeout, is_exclusive=not parent)
            context = dataclasses.replace(context, hosts=hosts)
        self.variant, self.timeout = variant, _Timeout(context.timeout.total_seconds())
        self.context = dataclasses.replace(context, store=None, current_timeout=self.timeout)
        self._base = leftovers.findable(context.store, token, context.rank)
        self.store: Any = dist.PrefixStore(token, self._base)
        self.notices = Notices(context, token)
        rank = context.global_ranks[context.rank]
        self.health = Health(variant.plugin.name, context.name, rank, self.notices.publish)
        # Before the plugin connects, so that no failure of a peer is missed.
        self.notices.subscribe(context, self.health, parent.notices if parent else None)
        leftovers.sweep(context.store)
        if not has_met:
            leftovers.note_prefix(context.store, token, context.timeout)
        self.links: list[Link] = []
        self._parent_owner = parent.links[0].owner if parent else None

    @property
    def info(self) -> BackendInfo:
        return self.variant.info

    def open(self, create: Create | None, observers: Mapping[str, Manager]) -> Any:
        """Connect, and return the group's collectives. `create` replaces the plugin's way to make the communicator."""
        if create is None:
            self.variant = catalog.serving(self.variant, self.context)
        info, hooks = self.variant.info, self.variant.hooks
        link, wire = self._add_link("main", create), None
        if derived_tag(info) is not None or ("send" in hooks and not hooks.issuperset(COLLECTIVES)):
            wire = wire_beside(link, partial(self._add_link, "derived", None))
        collectives = (Piecewise if info.max_count else Collectives)(info, self.context, link, wire)
        return Observed(collectives, link, self._context_for("observers"), observers) if observers else collectives

    def _context_for(self, prefix: str) -> GroupContext:
        store, timeout = dist.PrefixStore(prefix, self.store), for_connecting(self.context.timeout)
        return dataclasses.replace(self.context, store=store, timeout=timeout)

    def _add_link(self, prefix: str, create: Create | None) -> Link:
        shared = self._parent_owner if create else None  # What a parent's hook splits off stays with its thread.
        connect = partial(open_link, self.variant, self._context_for(prefix), self.health, create, shared)
        self.links.append(self.call_in_time(connect, Link.shut_down))
        return self.links[-1]

    @lending_main_thread()
    def call_in_time(self, connect: Callable[[], T], undo: Callable[[T], object]) -> T:
        """Run `connect` on a helper. One that sticks is left behind, and calls `undo` if it ever returns."""
        health, limit = self.health, self.context.timeout.total_seconds()
        first_poll = time.monotonic() + POLL_SECONDS

        def gives_up() -> bool:
            if time.monotonic() > first_poll:
                self.notices.poll()
            if user_insists():
                health.fail(Failure(Kind.COMM_ERROR, health.rank, "the user pressed Ctrl-C again", True), None)
            return health.failure is not None and health.failure.while_connecting

        connect = as_on_this_thread(connect, self.context.device)
        with contextlib.suppress(Late):
            return call_bounded(connect, limit + _MARGIN_SECONDS, gives_up=gives_up, on_late=undo)
        health.fail(Failure(Kind.TIMEOUT, health.rank, f"connecting timed out after {limit:g} s", True), None)
        raise health.error_for("connecting")

    def give_up(self, error: BaseException) -> BaseException:
        """Tell the peers that the group could not be made here. Return `error`, or the failure that it only echoes."""
        health, is_ours = self.health, self.health.told
        own = Failure(Kind.COMM_ERROR, health.rank, f"connecting raised {summary(error)}", True)
        first = self.notices.publish(health.failure or own)
        if first.kind is not Kind.REMOTE_ERROR and self.context.size > 1 and not self.notices.store_error:
            time.sleep(3 * POLL_SECONDS)  # This rank may host the store, which the others have yet to read.
        self._leave_store()
        for link in self.links:
            run_bounded(link.shut_down, _MARGIN_SECONDS)
        self._base = None
        if is_ours or first.reason == own.reason or not isinstance(error, Exception):
            return error
        health.fail(first, error)
        return health.error_for("connecting")

    def abort(self) -> None:
        self._leave_store()
        abort_all(self.links)

    def shut_down(self) -> None:
        self._leave_store()
        for link in self.links:
            link.shut_down()
        self._base = None

    def _leave_store(self) -> None:
        if self.health.told and self.health.failure is None:  # Another group replaces this one.
            self.notices.announce_retiring(self.health.why_closed)
        self.notices.unsubscribe()
        self.store = None
