"""Two levels as one communicator: connecting them, running calls on them, and ending them."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.derive.layout import Layout
from c10dplug.derive.over_hosts import derived_for
from c10dplug.derive.over_p2p import OverP2P
from c10dplug.derive.two_level import TwoLevel, at_once
from c10dplug.derive.wire import Staged
from c10dplug.hookspec import BackendInfo, GroupContext, Handle
from c10dplug.loading import catalog
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.health import Stopped
from c10dplug.runtime.levels.level import Level, Transfer
from c10dplug.runtime.levels.routing import Router, ThroughHost
from c10dplug.runtime.levels.streams import StreamLevel
from c10dplug.runtime.link.link import abort_all
from c10dplug.runtime.process.threads import Job, pool, wait_until

_DIRECT = "gather", "scatter", "all_to_all"  # They repeat no data, so each block goes straight to its rank.


class Composite:
    """The engine above it sees one plugin, so a call has one place in the order, one clock and one recorder entry."""

    def __init__(self, info: BackendInfo, within: Variant, between: Variant, context: GroupContext) -> None:
        self._blocking, layout = info.blocking, Layout(context.hosts, context.rank)
        self._is_aborted = False
        self._jobs: set[threading.Lock] = set()
        outer, inner = self._connect(within, between, context, layout)
        staging = None if info.device == "cpu" else ThroughHost()
        carrier = inner if "send" in within.hooks else None
        # One receive cannot wait for two libraries.
        self._messages = Router(layout, None if info.any_source else carrier, outer, staging)
        self._direct = OverP2P(Router(layout, carrier, outer, staging), crosses_hosts=True)
        self._barrier = derived_for(outer, context.hosts).barrier
        overlaps = between.info.concurrent_p2p or not isinstance(inner, StreamLevel)  # That uses both levels.
        overlaps &= not (within.plugin is between.plugin and within.info.single_thread == "process")
        self._in_levels = TwoLevel(layout, inner or outer, outer, staging, self._start if overlaps else at_once)

    def _connect(
        self, within: Variant, between: Variant, context: GroupContext, layout: Layout
    ) -> tuple[Level, Level | None]:
        on_cpu, members = within.info.device == "cpu", layout.neighbours
        everyone = _part_of(context, "between", range(context.size), context.options if on_cpu else None)
        everyone = dataclasses.replace(everyone, device=torch.device("cpu"))
        self._levels = [outer := Level(catalog.serving(between, everyone), everyone)]
        if len(members) == 1:
            return outer, None
        here = _part_of(context, f"within/{layout.host}", members, None if on_cpu else context.options)
        try:
            within = catalog.serving(within, here)
            inner = StreamLevel(within, here, outer, members) if within.info.streams else Level(within, here)
        except BaseException:
            self.shut_down()
            raise
        self._levels.append(inner)
        return outer, inner

    def collective(self, name: str, signature: bytes, async_op: bool, *arguments: Any) -> Handle | None:
        inference = torch.is_inference_mode_enabled()

        def run() -> None:
            if self._is_aborted:
                raise Stopped
            for level in self._levels:
                level.begin(signature)
            with torch.inference_mode(inference):
                if name == "barrier":
                    self._barrier(torch.zeros(1, dtype=torch.uint8, device="cpu"))
                else:
                    getattr(self._direct if name in _DIRECT else self._in_levels, name)(*arguments)

        if self._blocking:
            run()
            return None
        return Transfer(self._start(run) if async_op else run)  # A caller that waits at once runs it itself.

    def message(self, message: Staged) -> Handle | None:
        if not self._blocking:
            return self._messages.post(message)
        self._messages.transfer(message)
        return None

    def _start(self, job: Job) -> Callable[[], None]:
        """Run a job on a helper, and return what waits for it."""
        ended, errors, inference = threading.Lock(), list[BaseException](), torch.is_inference_mode_enabled()

        def run() -> None:
            try:
                if self._is_aborted:  # `abort` may have stopped looking for jobs.
                    raise Stopped
                with torch.inference_mode(inference):
                    job()
            except BaseException as error:
                errors.append(error)
            self._jobs.discard(ended)
            ended.release()

        def wait() -> None:
            ended.acquire()
            if errors:
                raise errors.pop()

        ended.acquire()
        self._jobs.add(ended)
        try:
            pool.run(run)
        except BaseException:
            self._jobs.discard(ended)
            raise
        return wait

    def error(self) -> str | None:
        return next(filter(None, (level.error() for level in self._levels)), None)

    def abort(self) -> None:
        """Return when neither level has the program's memory any more."""
        self._is_aborted = True
        for level in self._levels:
            level.stop()
        abort_all([link for level in self._levels for link in level.links])
        for level in self._levels:
            level.finish_aborted()
        wait_until(lambda: not self._jobs)

    def shut_down(self) -> None:
        for level in reversed(self._levels):
            level.shut_down()
        vars(self).pop("_in_levels", None)  # It refers back to this object.


def _part_of(context: GroupContext, prefix: str, members: Sequence[int], options: object) -> GroupContext:
    """Its global ranks are the user's, so the errors of an inner plugin name the right ones."""
    return dataclasses.replace(
        context,
        store=dist.PrefixStore(prefix, context.store),
        name=f"{context.name}/{prefix}",
        rank=members.index(context.rank),
        size=len(members),
        options=options,
        global_ranks=tuple(context.global_ranks[rank] for rank in members),
        hosts=tuple(context.hosts[rank] for rank in members),
    )
