"""A plugin inside another one: its communicator as plain calls, with no queue, clock or recorder of its own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Hashable, Sequence, Set
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from c10dplug.derive.collectives import Collectives, movable
from c10dplug.derive.piecewise import Piecewise
from c10dplug.derive.wire import Message, Staged, Transfers
from c10dplug.hookspec import GroupContext, ReduceOp
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.health import Health, Stopped, summary
from c10dplug.runtime.levels.polling import Poller
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.link.opening import open_link
from c10dplug.runtime.link.wire import wire_beside
from c10dplug.runtime.operation import Operation, Step, current
from c10dplug.runtime.process.threads import wait_until
from c10dplug.signatures import Disagreement, call_of


class Transfer(NamedTuple):
    """A handle."""

    wait: Callable[[], object]


class Level:
    """Its collectives and `exchange` have finished when they return, and carry the signature of the user's call.

    A call that raises may leave transfers with the library. They keep their memory until `finish_aborted` has seen them
    end.
    """

    def __init__(self, variant: Variant, context: GroupContext) -> None:
        self.rank, self.size, self._global_ranks = context.rank, context.size, context.global_ranks
        self._variant, name = variant, variant.library.name
        self._health = Health(name, context.name, context.global_ranks[context.rank], lambda own: own)
        self._health.is_handled = True  # The host waits for every call, so no result is used before it is checked.
        self.links: list[Link] = []
        self._unfinished: deque[Operation] = deque()
        try:
            self._link = link = self._add_link(context, "main")
            has_messages = "send" in variant.hooks
            self._wire = wire_beside(link, partial(self._add_link, context, "derived")) if has_messages else None
        except BaseException:
            self.shut_down()
            raise
        self._poller = Poller(link) if link.only_tests else None
        self._collectives = (Piecewise if variant.info.max_count else Collectives)(link.info, context, link, self._wire)

    def _add_link(self, context: GroupContext, prefix: str) -> Link:
        context = dataclasses.replace(context, store=dist.PrefixStore(prefix, context.store))
        self.links.append(open_link(self._variant, context, self._health))
        return self.links[-1]

    def begin(self, signature: bytes) -> None:
        """Take up the user's next collective."""
        self._call, self._sequence = call_of(signature)
        self.compare_again()

    def compare_again(self) -> None:
        """Have the next message to or from each peer carry the signature and its length."""
        self._compared: set[tuple[bool, int | None]] = set()

    # Collectives

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self._collective("broadcast", [tensor], int(root != self.rank), root)

    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        self._collective("reduce", [tensor], int(root == self.rank), op, root)

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._collective("all_gather", [output, input], 1)

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        self._collective("reduce_scatter", [output, input], 1, op)

    def _collective(self, name: str, tensors: Sequence[torch.Tensor], outputs: int, *rest: object) -> None:
        method = getattr(self._collectives, name)
        self._run(self._operation(), lambda *given: method(*given, *rest), tensors, outputs, {(name, *rest)})

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        wire, operation, peers = self._wire, self._operation(), [peer for _, peer in (*receives, *sends)]
        assert wire is not None
        operation.compared = self._compared

        def exchange(*given: torch.Tensor) -> None:
            transfers = list(zip(given, peers, strict=True))
            wire.exchange(transfers[len(receives) :], transfers[: len(receives)])

        tensors = [tensor for tensor, _ in (*receives, *sends)]
        routes = {(index < len(receives), peer) for index, peer in enumerate(peers) if tensors[index].numel()}
        self._run(operation, exchange, tensors, len(receives), routes)

    def _operation(self) -> Operation:
        operation = Operation(self._call[0], (), (), call=self._call)
        operation.sequence = self._sequence
        return operation

    # The user's messages

    def post(self, message: Staged) -> Transfer:
        """Only for a plugin whose hooks return handles, on a device without streams."""
        operation = Operation("message", (), ())
        self._attempt(operation, partial(self._post, operation, message))
        await_polling = self._poller.add(operation) if self._poller else bool

        def wait() -> int | None:
            self._attempt(operation, await_polling)
            self._attempt(operation, partial(self._complete, operation))
            return operation.source

        return Transfer(wait)

    def transfer(self, message: Staged) -> None:
        operation = Operation("message", (), ())

        def transfer(tensor: torch.Tensor) -> None:
            self._post(operation, message._replace(tensor=tensor))
            self._complete(operation)

        route = "message", message.outgoing, message.peer
        self._run(operation, transfer, [message.tensor], int(not message.outgoing), {route})

    def compare(self, message: Staged) -> None:
        """Send or receive a message's signature, ahead of the message."""
        assert message.peer is not None
        sent = bytearray(message.signature)
        self.transfer(message._replace(tensor=torch.frombuffer(sent, dtype=torch.uint8)))
        if sent != message.signature:
            ranks = self._global_ranks
            raise Disagreement({ranks[message.peer]: bytes(sent), ranks[self.rank]: message.signature})

    def _post(self, operation: Operation, message: Staged) -> None:
        link, operation.messages = self._link, [Message(*message[:4])]
        message = message._replace(tensor=movable(message.tensor, link.info.dtypes))
        messages, operation.steps = link.fitter.messages(operation, [message])
        link.post(operation, messages)

    def _complete(self, operation: Operation) -> None:
        self._link.complete(operation)
        for step in operation.steps:
            step()

    # Calling, and failing

    def _run(
        self,
        operation: Operation,
        call: Callable[..., object],
        tensors: Sequence[torch.Tensor],
        outputs: int,
        kinds: Set[Hashable],
    ) -> None:
        """`call` takes the tensors, and writes to the first `outputs`. A library may connect for each of `kinds`."""
        self._attempt(operation, partial(call, *tensors))

    def _attempt(self, operation: Operation, step: Step) -> None:
        outer, current.operation = current.operation, operation
        try:
            step()
        except BaseException as error:
            self._unfinished.append(operation)
            if self._health.failure is not None:
                self.finish_aborted()
            if operation.peer is None or not isinstance(error, Exception) or isinstance(error, Disagreement | Stopped):
                raise
            peer = self._global_ranks[operation.peer]
            raise dist.DistBackendError(f"{self._health.backend}, with rank {peer}: {summary(error)}") from error
        finally:
            current.operation = outer

    def stop(self) -> None:
        """Make no further call. The abort of `links` comes next."""
        self._health.give_up("the group was aborted")

    def finish_aborted(self) -> None:
        if self._link.only_tests and self._variant.info.interruptible:  # Its handles may last until its shutdown.
            return
        with contextlib.suppress(IndexError):
            while operation := self._unfinished.popleft():
                link = self._wire.link if self._wire and operation.compared else self._link
                for handle, *_ in operation.handles:
                    with contextlib.suppress(BaseException):
                        wait_until(partial(link.is_ready, handle, 0.0))
                        handle.wait()
                operation.handles.clear()

    def error(self) -> str | None:
        return next(filter(None, (link.call("get_error") for link in self.links)), None)

    def shut_down(self) -> None:
        for link in self.links:
            link.shut_down()
        self._unfinished.clear()
