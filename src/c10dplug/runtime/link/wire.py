"""The messages of derived collectives."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from c10dplug.derive.collectives import movable
from c10dplug.derive.envelopes import Envelopes
from c10dplug.derive.wire import Staged, Transfers
from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine.operation import Operation, Step
from c10dplug.runtime.link.link import Link, current
from c10dplug.signatures import signature_of

_HIGHEST_TAG = 2**31 - 1
_TAGS_OF_USERS = 2**15  # MPI promises this many, so programs count on them.


def derived_tag(info: BackendInfo) -> int | None:
    """Return the tag that derived operations have to themselves, if the library can spare one."""
    highest = min(_HIGHEST_TAG if info.max_tag is None else info.max_tag, _HIGHEST_TAG)
    return highest if info.tags and highest >= _TAGS_OF_USERS else None


class DerivedWire:
    """Carries derived operations apart from the user's messages: on a reserved tag, or on a link of their own.

    In each collective, the first message to or from a peer has the call's signature.
    """

    def __init__(self, link: Link, tag: int, dtypes: Collection[torch.dtype]) -> None:
        self.rank, self.size = link.rank, link.size
        self._link, self._tag, self._dtypes = link, tag, frozenset(dtypes)
        self._envelopes = None if link.info.streams else Envelopes(link.info.eager_bytes)

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        link, operation = self._link, current.operation
        signature, source = signature_of(operation.call, operation.sequence), operation.source
        messages = [
            Staged(outgoing, movable(tensor, self._dtypes), peer, self._tag, signature)
            for outgoing, transfers in ((False, receives), (True, sends))
            for tensor, peer in transfers
        ]
        if self._envelopes is None:
            self._exchange_on_stream(operation, [message for message in messages if message.tensor.numel()])
        elif link.needs_order:
            for message in link.in_order(messages):
                self._compare_and_exchange(operation, [message], self._envelopes)
        else:
            self._compare_and_exchange(operation, messages, self._envelopes)
        operation.source = source

    def _exchange_on_stream(self, operation: Operation, messages: Sequence[Staged]) -> None:
        """The host could not read an envelope in time, so signatures travel beside the payloads."""
        comparison, compared = self._link.comparison, operation.compared or set()
        operation.compared, signed = compared, []
        if firsts := [message for message in messages if (message.outgoing, message.peer) not in compared]:
            compared.update((message.outgoing, message.peer) for message in firsts)
            mine = comparison.own(operation, firsts[0].tensor.device)
            senders = [message.peer for message in firsts if not message.outgoing and message.peer is not None]
            rows = iter(theirs := mine.new_empty(len(senders), len(mine)))
            signed = [message._replace(tensor=mine if message.outgoing else next(rows)) for message in firsts]
        self._finish(operation, self._post(operation, [*signed, *messages]))
        if firsts and senders:
            comparison.compare(operation, theirs, senders)

    def _compare_and_exchange(self, operation: Operation, messages: Sequence[Staged], envelopes: Envelopes) -> None:
        """Only the receive of a payload waits for its envelope. No send waits for an answer."""
        link, compared = self._link, operation.compared or set()
        operation.compared = compared
        arriving, sealed = [], []
        payloads: list[Staged] = []
        unverified: list[Staged] = []
        for message in messages:
            outgoing, tensor, peer, tag, signature = message
            is_first = (outgoing, peer) not in compared
            if is_first:
                compared.add((outgoing, peer))
                if outgoing:
                    sealed.append(Staged(True, envelopes.seal(signature, tensor), peer, tag, signature))
                else:
                    arriving.append((Staged(False, envelopes.room(tensor), peer, tag, signature), tensor))
            if not envelopes.holds(tensor) if is_first else tensor.numel():
                # A batch ends only as a whole, and a send's receive may be waiting for this one's envelope.
                (unverified if is_first and (link.coalesces or not outgoing) else payloads).append(message)
        receives = [envelope for envelope, _ in arriving]
        copies_back: list[Step] = []
        if link.coalesces:
            self._finish(operation, self._post(operation, receives + sealed))
            unverified[:0] = payloads
        else:
            opening = self._post(operation, receives)
            count = len(operation.handles)
            copies_back = self._post(operation, sealed + payloads)
            self._finish(operation, opening, count)
        ranks = link.global_ranks
        for (_, envelope, peer, _, signature), tensor in arriving:
            envelopes.open(envelope, signature, tensor, ranks[peer], ranks[self.rank])  # type: ignore[index]
        self._finish(operation, copies_back + self._post(operation, unverified))

    def _post(self, operation: Operation, messages: list[Staged]) -> list[Step]:
        """Return the steps that follow the messages."""
        link = self._link
        messages, copies_back = link.fitter.messages(operation, messages)
        if link.coalesces and len(messages) > 1:
            with link.batch(operation):
                link.post(operation, messages)
        elif messages:
            link.post(operation, messages)
        return copies_back

    def _finish(self, operation: Operation, copies_back: Sequence[Step], first: int | None = None) -> None:
        self._link.complete(operation, first)
        for step in copies_back:
            step()
