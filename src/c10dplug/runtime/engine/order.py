"""Whose turn it is, on a device without streams."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence

from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine import parts
from c10dplug.runtime.engine.overlap import Overlaps, regions_of
from c10dplug.runtime.link.fitting import Fitter
from c10dplug.runtime.operation import ENDED, FINISHED, POSTED, QUEUED, Operation, State


class Lane(OrderedDict[Operation, Sequence[Hashable]]):
    """Operations that the library finishes in order, each with its routes. Only the first can be stuck."""

    key: Hashable = None
    last_needed = 0  # A ticket.


class Order:
    """The operations in flight as a graph, in which each is blocked only by earlier ones. The queue's lock guards it.

    An operation starts when
    - the library has had the last call of the collective before it, and of earlier messages with its peer and tag;
    - fewer collectives are in flight than the plugin allows; and
    - no earlier one uses memory that it writes, or writes memory that it reads.

    A receive does not wait for the last of these, or two ranks that swap a tensor would deadlock. It goes to scratch
    memory, and only its delivery waits.
    """

    def __init__(self, info: BackendInfo) -> None:
        self._concurrent, self._in_flight = info.concurrent_p2p, info.collectives_in_flight
        self._splits_batches, self._is_direct = info.blocking and info.concurrent_p2p, Fitter(info).is_direct
        # A receive from any rank can take another's message. Blocking ones cannot keep an order without waiting.
        self._receives_compete = info.any_source and not info.blocking
        self.due: deque[Operation] = deque()  # Those that can start, or that have started and are needed.
        self.clear()

    def clear(self) -> None:
        self.due.clear()
        self._size = 0
        self._main, self._lanes = Lane(), dict[Hashable, Lane]()  # That of the collectives, and those of messages.
        self._recent: deque[Operation] = deque(maxlen=self._in_flight)  # Of the main lane.
        self._last_on_route: dict[Hashable, Operation] = {}
        self._overlaps = Overlaps()
        self._unindexed: dict[Operation, None] = {}  # While all take turns anyway, nobody asks what overlaps.

    def add(self, operation: Operation) -> Sequence[Operation]:
        """Give an operation its blockers. Return the parts that it was cut into, which are `due` if they can start."""
        is_in_main = operation.is_collective or not self._concurrent
        producers, users = self._conflicts(operation, is_in_main)
        each_message = self._splits_batches and len(operation.messages) + operation.is_collective > 1
        into_scratch = bool(users) and not is_in_main
        if not each_message and not into_scratch:
            self._link(operation, producers + users)
            return ()
        pieces = parts.cut(operation, each_message=each_message, into_scratch=into_scratch)
        for part in pieces:
            self._link(part, producers + users if operation.is_collective else producers if part.inputs else [])
            if not part.blockers:
                self.due.append(part)
        self._block(operation, dict.fromkeys((*pieces, *users), ENDED))
        return pieces

    def _conflicts(self, operation: Operation, is_in_main: bool) -> tuple[list[Operation], list[Operation]]:
        takes_turns = is_in_main and self._in_flight == 1 and not (self._concurrent and operation.messages)
        if not self._size or (takes_turns and self._size == len(self._main)):
            self._unindexed[operation] = None
            return [], []
        for earlier in self._unindexed:
            self._overlaps.add(earlier)
        self._unindexed.clear()
        producers, users = self._overlaps.add(operation)
        return producers, users if is_in_main else [user for user in users if not self._repeats(operation, user)]

    def _repeats(self, operation: Operation, earlier: Operation) -> bool:
        """Say whether both receive from the same ranks straight into the same memory. The library orders those."""

        def receives(each: Operation) -> list[object]:
            return [(*message[2:], regions_of([message.tensor])) for message in each.messages if not message.outgoing]

        incoming = (message for message in (*earlier.messages, *operation.messages) if not message.outgoing)
        are_direct = not earlier.is_collective and all(map(self._is_direct, incoming))
        return are_direct and receives(operation) == receives(earlier)

    def _link(self, operation: Operation, conflicts: Sequence[Operation]) -> None:
        after: dict[Operation, State] = {}
        routes: Sequence[Hashable] = ()
        if operation.messages and self._concurrent:
            compete = self._receives_compete
            routes = [(out, None if compete and not out else peer, tag) for out, _, peer, tag in operation.messages]
            after = {self._last_on_route[route]: POSTED for route in routes if route in self._last_on_route}
            self._last_on_route.update(dict.fromkeys(routes, operation))
        if operation.is_collective or not self._concurrent:
            lane, recent = self._main, self._recent
            if recent:
                after[recent[-1]] = POSTED
                if len(recent) == self._in_flight:
                    after[recent[0]] = ENDED
                for each in () if self._concurrent else recent:
                    if operation.messages or each.messages:  # A message has the library to itself.
                        after[each] = ENDED
            recent.append(operation)
        else:
            key = tuple((outgoing, peer, tag) for outgoing, _, peer, tag in operation.messages)
            lane = self._lanes.setdefault(key, Lane())
            lane.key = key
        for each in conflicts:
            after[each] = ENDED
        operation.lane, lane[operation] = lane, routes
        if operation.needed:
            lane.last_needed = operation.ticket
        self._block(operation, after)
        if operation.blockers:  # Peers may be waiting for it, so what holds it up cannot be left to the user.
            self._need_blocker(operation)

    def _block(self, operation: Operation, after: dict[Operation, State]) -> None:
        operation.blockers, operation.followers = {}, []
        self._size += 1
        for earlier, state in after.items():
            if earlier.state < state:
                operation.blockers[earlier] = state
                earlier.followers.append(operation)

    def finish(self, operation: Operation) -> Iterator[Operation]:
        """Yield what ends now that the library has let go of `operation`, each of which the caller has to end.

        Collectives end in the order issued: a barrier vouches for those before it, and callbacks keep one order.
        """
        main = self._main
        if operation.lane is main and next(iter(main)) is not operation:
            operation.move_to(FINISHED)
            self.unblock_followers(operation)
            return
        while True:
            yield operation
            self._remove(operation)
            if not main or (operation := next(iter(main))).state is not FINISHED:
                return

    def _remove(self, operation: Operation) -> None:
        self._size -= 1
        self._unindexed.pop(operation, None)
        self._overlaps.remove(operation)
        lane, operation.lane = operation.lane, None
        if lane is not None:
            for route in lane.pop(operation):
                if self._last_on_route.get(route) is operation:
                    del self._last_on_route[route]
            if not lane:
                self._lanes.pop(lane.key, None)
        self.unblock_followers(operation)
        if lane and (first := next(iter(lane))).ticket <= lane.last_needed:
            if first.needed and first.state > QUEUED:  # It had to leave the thread to the one before it.
                self.due.append(first)
            self.need(first)

    def unblock_followers(self, operation: Operation) -> None:
        """Call it when the state of an operation has changed."""
        followers, operation.followers = operation.followers, []
        for follower in followers:
            assert follower.blockers is not None
            if operation.state < follower.blockers[operation]:
                operation.followers.append(follower)
                continue
            del follower.blockers[operation]
            if not follower.blockers:
                self.due.append(follower)
            elif follower.needed or follower.lane is not None:
                self._need_blocker(follower)

    def _need_blocker(self, operation: Operation) -> None:
        """Only the first, to spare threads. All have to move, and the next is looked at when this one has."""
        assert operation.blockers
        blocker, state = next(iter(operation.blockers.items()))
        if state is ENDED:  # It makes its calls unasked.
            self.need(blocker)

    def need(self, operation: Operation) -> None:
        """Have an operation's end seen although nobody may wait for it, and with it that of all it depends on."""
        while not operation.needed and operation.state < ENDED:
            operation.needed = True
            if (lane := operation.lane) is not None and lane.last_needed < operation.ticket:
                lane.last_needed = operation.ticket
            if (earlier := self.ahead_of(operation)) is None:
                if not operation.driver:  # A driver looks again before it parks the operation.
                    self.due.append(operation)
                return
            operation = earlier

    @staticmethod
    def ahead_of(operation: Operation) -> Operation | None:
        """Return an operation that has to move before this one can end."""
        if operation.lane is not None and (first := next(iter(operation.lane))) is not operation:
            return first
        return next(iter(operation.blockers)) if operation.blockers else None
