"""The messages of derived collectives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from c10dplug.derive.collectives import movable
from c10dplug.derive.envelopes import Envelope
from c10dplug.derive.wire import Staged, Transfers
from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.operation import Operation, Step, current
from c10dplug.signatures import signature_of

_HIGHEST_TAG = 2**31 - 1
_TAGS_OF_USERS = 2**15  # MPI promises this many, so programs count on them.
_KEPT_ENVELOPES = 16

_Routes = set[tuple[bool, int | None]]  # Directions and peers.


def derived_tag(info: BackendInfo) -> int | None:
    """Return the tag that derived operations have to themselves, if the library can spare one."""
    highest = min(_HIGHEST_TAG if info.max_tag is None else info.max_tag, _HIGHEST_TAG)
    return highest if info.tags and highest >= _TAGS_OF_USERS else None


def wire_beside(link: Link, another_link: Callable[[], Link]) -> DerivedWire:
    """Keep derived operations apart from the user's messages: on a reserved tag, or on a link of their own."""
    tag = derived_tag(link.info)
    return DerivedWire(another_link() if tag is None else link, tag or 0)


class DerivedWire:
    """In each collective, the first message to or from a peer has the call's signature."""

    def __init__(self, link: Link, tag: int) -> None:
        self.rank, self.size = link.rank, link.size
        self.link, self._tag, self._dtypes = link, tag, frozenset(link.info.dtypes)
        eager_bytes = link.info.eager_bytes
        # Derived collectives take turns, and each uses one envelope at most for a direction and a peer.
        self._envelope = functools.lru_cache(_KEPT_ENVELOPES)(lambda outgoing, peer: Envelope(eager_bytes))

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        link, operation = self.link, current.operation
        signature, source = signature_of(operation.call, operation.sequence), operation.source
        if operation.compared is None:
            operation.compared = set()
        messages = [
            Staged(outgoing, movable(tensor, self._dtypes), peer, self._tag, signature)
            for outgoing, transfers in ((False, receives), (True, sends))
            for tensor, peer in transfers
        ]
        if link.info.streams:
            self._exchange_on_stream(operation, operation.compared, [each for each in messages if each.tensor.numel()])
        elif link.needs_order:
            for message in link.in_order(messages):
                self._exchange_on_host(operation, operation.compared, [message])
        else:
            self._exchange_on_host(operation, operation.compared, messages)
        operation.source = source

    def _exchange_on_stream(self, operation: Operation, compared: _Routes, messages: Sequence[Staged]) -> None:
        """The host could not read an envelope in time, so signatures travel beside the payloads."""
        comparison, signed = self.link.comparison, []
        if firsts := [message for message in messages if (message.outgoing, message.peer) not in compared]:
            compared.update((message.outgoing, message.peer) for message in firsts)
            mine = comparison.own(operation, firsts[0].tensor.device)
            senders = [message.peer for message in firsts if not message.outgoing and message.peer is not None]
            rows = iter(theirs := mine.new_empty(len(senders), len(mine)))
            signed = [message._replace(tensor=mine if message.outgoing else next(rows)) for message in firsts]
        self._finish(operation, self._post(operation, [*signed, *messages]))
        if firsts and senders:
            comparison.compare(operation, theirs, senders)

    def _exchange_on_host(self, operation: Operation, compared: _Routes, messages: Sequence[Staged]) -> None:
        """Only the receive of a payload waits for its envelope. No send waits for an answer."""
        link, arriving = self.link, []
        rooms: list[Staged] = []
        now: list[Staged] = []
        later: list[Staged] = []
        for message in messages:
            outgoing, tensor, peer, tag, signature = message
            if (outgoing, peer) not in compared:
                compared.add((outgoing, peer))
                envelope = self._envelope(outgoing, peer)
                if outgoing:
                    now.append(Staged(True, envelope.seal(signature, tensor), peer, tag, signature))
                else:
                    rooms.append(Staged(False, envelope.room(tensor), peer, tag, signature))
                    arriving.append((envelope, message))
                if not envelope.holds(tensor):
                    # A batch ends only as a whole, and a send's receive may be waiting for this one's envelope.
                    (now if outgoing and not link.coalesces else later).append(message)
            elif tensor.numel():
                (later if link.coalesces else now).append(message)
        if link.coalesces:
            self._finish(operation, self._post(operation, rooms + now))
            copies_back = []
        else:
            opening, count = self._post(operation, rooms), len(operation.handles)
            copies_back = self._post(operation, now)
            if rooms:
                self._finish(operation, opening, count)
        ranks = link.global_ranks
        for envelope, (_, tensor, peer, _, signature) in arriving:
            envelope.open(signature, tensor, ranks[peer], ranks[self.rank])  # type: ignore[index]
        self._finish(operation, copies_back + self._post(operation, later))

    def _post(self, operation: Operation, messages: list[Staged]) -> list[Step]:
        """Return the steps that follow the messages."""
        if not messages:
            return []
        link = self.link
        messages, copies_back = link.fitter.messages(operation, messages)
        if link.coalesces and len(messages) > 1:
            with link.batch(operation):
                link.post(operation, messages)
        else:
            link.post(operation, messages)
        return copies_back

    def _finish(self, operation: Operation, copies_back: Sequence[Step], first: int | None = None) -> None:
        self.link.complete(operation, first)
        for step in copies_back:
            step()
