"""Whose turn it is, on a device without streams."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from c10dplug.derive.wire import Message
from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine import parts
from c10dplug.runtime.engine.operation import ENDED, Operation
from c10dplug.runtime.engine.overlap import Overlaps, regions_of
from c10dplug.runtime.link.fitting import Fitter

IN_ORDER = "in order"


class _Lane:
    """Operations that the library finishes in the order issued, so only the first can be stuck or need a thread."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.operations: OrderedDict[Operation, None] = OrderedDict()
        self.needed = 0  # How many of them are.


class _Place:
    """What waits for an operation."""

    def __init__(self) -> None:
        self.lane: _Lane | None = None
        self.routes: Sequence[Hashable] = ()
        self.after_posting: list[Operation] = []
        self.after_end: list[Operation] = []


class Order:
    """The operations in flight as a graph, in which each is blocked only by earlier ones. The ledger's lock guards it.

    An operation starts when
    - the library has had the last call of the collective before it, and of earlier messages with its peer and tag;
    - fewer collectives are in flight than the plugin allows; and
    - no earlier one uses memory that it writes, or writes memory that it reads.

    A receive does not wait for the last of these, or two ranks that swap a tensor would deadlock. It goes to scratch
    memory, and only its delivery waits.
    """

    def __init__(self, info: BackendInfo) -> None:
        self._concurrent, self._blocking = info.concurrent_p2p, info.blocking
        self._in_flight, self._is_direct = info.collectives_in_flight, Fitter(info).is_direct
        # A receive from any rank can take another's message. Blocking ones cannot keep an order without waiting.
        self._receives_compete = info.any_source and not info.blocking
        self.due: deque[Operation] = deque()  # Those that can start, or that have started and are needed.
        self.clear()

    def clear(self) -> None:
        self.due.clear()
        self._alone: Operation | None = None  # Most operations never meet another, and never enter the graph.
        self._places: dict[Operation, _Place] = {}
        self._lanes: dict[Hashable, _Lane] = {}
        self._recent: deque[Operation] = deque(maxlen=self._in_flight)  # Of the lane that keeps its order.
        self._last_on_route: dict[Hashable, Operation] = {}
        self._overlaps = Overlaps()
        self._unindexed: dict[Operation, None] = {}  # While all take turns anyway, nobody asks what overlaps.

    def add(self, operation: Operation) -> Sequence[Operation]:
        """Give an operation its blockers. Return the parts that it was cut into, which are `due` if they can start."""
        each_message = (
            operation.coalesced
            and self._blocking
            and self._concurrent
            and len(operation.messages) + operation.is_collective > 1
        )
        if self._alone is None and not self._places and not each_message:
            self._alone = operation
            return ()
        if (alone := self._alone) is not None:
            self._alone, self._unindexed[alone] = None, None
            self._link(alone, ())
        producers, users = self._conflicts(operation)
        into_scratch = bool(users) and not self._keeps_order(operation)
        if not each_message and not into_scratch:
            self._link(operation, [*producers, *users])
            return ()
        pieces = parts.cut(operation, each_message=each_message, into_scratch=into_scratch)
        for part in pieces:
            self._link(part, [*producers, *users] if operation.is_collective else producers if part.inputs else ())
            if not part.blockers:
                self.due.append(part)
        self._places[operation] = _Place()
        self._block(operation, (*pieces, *users), ())
        return pieces

    def _keeps_order(self, operation: Operation) -> bool:
        return operation.is_collective or not self._concurrent

    def _conflicts(self, operation: Operation) -> tuple[list[Operation], list[Operation]]:
        in_order = self._lanes.get(IN_ORDER)
        all_take_turns = len(self._places) == (len(in_order.operations) if in_order else 0) and self._in_flight == 1
        if all_take_turns and self._keeps_order(operation) and not (self._concurrent and operation.messages):
            self._unindexed[operation] = None
            return [], []
        for earlier in self._unindexed:
            self._overlaps.add(earlier)
        self._unindexed.clear()
        producers, users = self._overlaps.add(operation)
        return producers, [user for user in users if not _repeats(operation, user, self._is_direct)]

    def _link(self, operation: Operation, conflicts: Iterable[Operation]) -> None:
        place = self._places[operation] = _Place()
        ended_first, posted_first = list(conflicts), []
        routes = tuple((message.outgoing, message.peer, message.tag) for message in operation.messages)
        key: Hashable = routes
        if self._keeps_order(operation):
            key, recent = IN_ORDER, self._recent
            posted_first += [recent[-1]] if recent else []
            ended_first += [recent[0]] if len(recent) == self._in_flight else []
            if not self._concurrent:  # Then a message has the library to itself.
                ended_first += [each for each in recent if routes or each.messages]
            recent.append(operation)
        if self._concurrent:
            if self._receives_compete:
                routes = tuple((outgoing, peer if outgoing else None, tag) for outgoing, peer, tag in routes)
            place.routes = routes
            posted_first += [self._last_on_route[route] for route in routes if route in self._last_on_route]
            self._last_on_route.update(dict.fromkeys(routes, operation))
        lane = place.lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(key))
        lane.operations[operation] = None
        lane.needed += operation.needed
        self._block(operation, ended_first, posted_first)
        if operation.blockers:  # Peers may be waiting for it, so what holds it up cannot be left to the user.
            self._need_blocker(operation)

    def _block(self, operation: Operation, ended_first: Iterable[Operation], posted_first: Iterable[Operation]) -> None:
        blockers: dict[Operation, bool] = {}
        for earlier in ended_first:
            if earlier.state is not ENDED and earlier not in blockers:
                blockers[earlier] = True
                self._places[earlier].after_end.append(operation)
        for earlier in posted_first:
            if earlier.state is not ENDED and not earlier.posted and earlier not in blockers:
                blockers[earlier] = False
                self._places[earlier].after_posting.append(operation)
        operation.blockers = blockers

    def posted(self, operation: Operation) -> None:
        operation.posted = True
        if (place := self._places.get(operation)) is not None and place.after_posting:
            followers, place.after_posting = place.after_posting, []
            self._unblock(operation, followers)

    def remove_if_alone(self, operation: Operation) -> bool:
        if is_alone := operation is self._alone:
            self._alone = None
        return is_alone

    def remove(self, operation: Operation) -> None:
        place = self._places.pop(operation)
        self._unindexed.pop(operation, None)
        self._overlaps.remove(operation)
        for route in place.routes:
            if self._last_on_route.get(route) is operation:
                del self._last_on_route[route]
        if (lane := place.lane) is not None:
            del lane.operations[operation]
            lane.needed -= operation.needed
            if not lane.operations:
                del self._lanes[lane.key]
        self._unblock(operation, (*place.after_posting, *place.after_end))
        if lane is not None and lane.needed:
            first = next(iter(lane.operations))
            if first.needed and not first.blockers:  # It had to leave the thread to the one before it.
                self.due.append(first)
            self.need(first)

    def _unblock(self, operation: Operation, followers: Iterable[Operation]) -> None:
        for follower in followers:
            assert follower.blockers is not None
            del follower.blockers[operation]
            if not follower.blockers:
                self.due.append(follower)
            elif follower.needed or self._places[follower].lane is not None:
                self._need_blocker(follower)

    def _need_blocker(self, operation: Operation) -> None:
        """Only the first, to spare threads. All have to end, and the next is looked at when this one has."""
        assert operation.blockers
        blocker, waits_for_end = next(iter(operation.blockers.items()))
        if waits_for_end:  # A blocker makes its calls unasked.
            self.need(blocker)

    def need(self, operation: Operation) -> None:
        """Have an operation's end seen although nobody may wait for it, and with it that of all it depends on."""
        while not operation.needed and operation.state is not ENDED:
            operation.needed = True
            place = self._places.get(operation)
            if place is not None and place.lane is not None:
                place.lane.needed += 1
            if (earlier := self._ahead_of(operation)) is None:
                if not operation.driver:  # A driver looks again before it parks the operation.
                    self.due.append(operation)
                return
            operation = earlier

    def would_overtake(self, operation: Operation) -> bool:
        """Collectives end in the order issued: a barrier vouches for those before it, and callbacks keep one order."""
        if self._in_flight == 1 or (lane := self._lanes.get(IN_ORDER)) is None:
            return False
        return operation in lane.operations and next(iter(lane.operations)) is not operation

    def next_to_end(self) -> Operation | None:
        """Return the collective that has only been waiting for those before it to end."""
        lane = self._lanes.get(IN_ORDER)
        return first if lane is not None and (first := next(iter(lane.operations))).is_early else None

    def is_first(self, operation: Operation) -> bool:
        return self._ahead_of(operation) is None

    def holding_up(self, operation: Operation) -> Operation:
        """Return the operation that has to move for this one to end."""
        while (earlier := self._ahead_of(operation)) is not None:
            operation = earlier
        return operation

    def _ahead_of(self, operation: Operation) -> Operation | None:
        if (place := self._places.get(operation)) is None:
            return None
        if place.lane is not None and (first := next(iter(place.lane.operations))) is not operation:
            return first
        return next(iter(operation.blockers)) if operation.blockers else None


def _repeats(operation: Operation, earlier: Operation, is_direct: Callable[[Message], bool]) -> bool:
    """Say whether both receive from the same ranks straight into the same memory, which the library keeps in order."""

    def receives(each: Operation) -> list[object]:
        return [(*message[2:], regions_of([message.tensor])) for message in each.messages if not message.outgoing]

    if operation.is_collective or earlier.is_collective:
        return False
    incoming = (message for message in (*earlier.messages, *operation.messages) if not message.outgoing)
    return all(map(is_direct, incoming)) and receives(operation) == receives(earlier)
