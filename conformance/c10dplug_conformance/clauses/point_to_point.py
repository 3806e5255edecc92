"""Send and receive. The clauses on values, works and layouts cover them too, as ``send_recv``."""

from __future__ import annotations

import torch
import torch.distributed as dist

from ..kit import internals, oracle
from ..kit.call import Call, expect_usable
from ..kit.rank import Rank
from ..model import MUST, Choice, clause, grid

#: Elements: below any eager limit, just above 1,024, and beyond a socket's buffers.
MESSAGE_SIZES = (3, 1025, 600_000)


def message(rank: Rank, sender: int, receiver: int, size: int = 5, number: int = 0) -> torch.Tensor:
    seed = hash((rank.seed, sender, receiver, number)) % 2**32
    return oracle.values((size,), torch.float32, seed, "max", 1).to(rank.device)


def blank(rank: Rank, size: int = 5) -> torch.Tensor:
    return torch.full((size,), torch.nan, device=rank.device)


@clause(
    "P2P-1",
    MUST,
    rule="Every rank can send to every other, and recv returns the sender.",
    why="Pipelines and rings use other pairs than rank 0 and rank 1.",
    fix="Connect pairs on demand, or all at the start. Only the two ranks take part.",
    needs=["p2p"],
    ranks=2,
    cases=grid(group=("world", "subgroup")),
)
def all_pairs(rank: Rank, group: str) -> None:
    chosen = rank.world if group == "world" else rank.renumbered()
    if chosen is None:
        return
    members = dist.get_process_group_ranks(chosen)
    for sender, receiver in ((a, b) for a in members for b in members if a != b):
        if rank.index == sender:
            dist.send(message(rank, sender, receiver), receiver, chosen)
        elif rank.index == receiver:
            rank.expect_equal("what recv returns", dist.recv(tensor := blank(rank), sender, chosen), sender)
            rank.expect_tensor(f"the message from rank {sender}", tensor, message(rank, sender, receiver))
            rank.made_progress()


@clause(
    "P2P-2",
    MUST,
    rule="Messages from one rank to another arrive in the order sent, whatever their sizes.",
    why="Without tags, order is all that matches a message to its receive. A small one must not overtake a large one.",
    fix="Keep one queue for each pair and direction.",
    needs=["p2p"],
    ranks=2,
)
def in_order(rank: Rank) -> None:
    sizes = [3, 3, 200_000, 3, 1025, 1025, 3, 0, 3]
    sent = [message(rank, 0, 1, size, number) for number, size in enumerate(sizes)]
    received = [blank(rank, size) for size in sizes]
    if rank.index == 0:
        for work in [dist.isend(tensor, 1) for tensor in sent]:
            work.wait()
    elif rank.index == 1:
        for work in reversed([dist.irecv(tensor, 0) for tensor in received]):
            work.wait()
        for number, (observed, expected) in enumerate(zip(received, sent, strict=True)):
            rank.expect_tensor(f"message {number}", observed, expected)


@clause(
    "P2P-3",
    MUST,
    rule="A message meets the receive that has its tag, also when the receives are posted in another order.",
    why="A backend that drops tags delivers each message to the wrong tensor, with no error.",
    fix="Pass the tag on, and match on it.",
    needs=["p2p", "tags", "concurrent-p2p"],
    ranks=2,
    cases=grid(size=MESSAGE_SIZES[:2], tags=("small", "large")),
)
def tags_reversed(rank: Rank, size: int, tags: str) -> None:
    _exchange_tagged(rank, size, (0, 1, 2) if tags == "small" else (7, 7 + 256, 7 + 256 * 127))


def _exchange_tagged(rank: Rank, size: int, tags: tuple[int, ...]) -> None:
    sent = {tag: message(rank, 0, 1, size, tag) for tag in tags}
    received = {tag: blank(rank, size) for tag in reversed(tags)}
    if rank.index == 0:
        for work in [dist.isend(tensor, 1, tag=tag) for tag, tensor in sent.items()]:
            work.wait()
    elif rank.index == 1:
        for work in [dist.irecv(tensor, 0, tag=tag) for tag, tensor in received.items()]:
            work.wait()
        for tag in tags:
            rank.expect_tensor(f"the message with tag {tag}", received[tag], sent[tag])


@clause(
    "P2P-4",
    MUST,
    rule="A tag other than 0 works; a backend that does not claim tags may instead refuse it, but may not ignore it.",
    why="A program that relies on tags would get its messages mixed up, with no error.",
    fix="Raise for a tag other than 0 if the library has none.",
    needs=["p2p"],
    ranks=2,
)
def tags_not_ignored(rank: Rank) -> None:
    if "tags" in rank.capabilities:
        _exchange_tagged(rank, 5, (9,))
        return
    try:
        with rank.promptly("two tagged messages, received in the other order"):
            _exchange_tagged(rank, 5, (1, 2))
    except (RuntimeError, ValueError) as error:
        rank.note_refusal(error)
    expect_usable(rank)


@clause(
    "P2P-5",
    MUST,
    rule="A receive that names no sender takes a message with its tag from any rank, and reports which.",
    why="A server rank cannot answer if it does not know who asked.",
    fix="Implement recvAnysource, and sourceRank() on its work, as a rank of the group.",
    needs=["p2p", "any-source"],
    ranks=2,
    cases=grid(form=("recv", "irecv", Choice("tagged", ["tags", "concurrent-p2p"])), group=("world", "subgroup")),
)
def any_source(rank: Rank, form: str, group: str) -> None:
    chosen = rank.world if group == "world" else rank.renumbered()
    if chosen is None:
        return
    members = dist.get_process_group_ranks(chosen)
    server = members[0]
    if form == "tagged":
        _any_source_with_tags(rank, chosen, server)
        return
    if rank.index != server:
        dist.send(message(rank, rank.index, server), server, chosen)
        return
    senders = []
    for _ in members[1:]:
        tensor = blank(rank)
        if form == "recv":
            senders.append(dist.recv(tensor, group=chosen))
        else:
            work = dist.irecv(tensor, group=chosen)
            work.wait()
            senders.append(members[internals.source_rank(work)])
        rank.expect_tensor(f"the message from rank {senders[-1]}", tensor, message(rank, senders[-1], server))
    rank.expect_equal("the senders", sorted(senders), sorted(members[1:]))


def _any_source_with_tags(rank: Rank, group: dist.ProcessGroup, server: int) -> None:
    """The server asks for the tags in the opposite order to that in which they were sent."""
    for size in MESSAGE_SIZES[:2]:
        if rank.index != server:
            sent = {tag: message(rank, rank.index, server, size, tag) for tag in (0, 7)}
            for work in [dist.isend(tensor, server, group, tag) for tag, tensor in sent.items()]:
                work.wait()
        for tag in [7] * (group.size() - 1) + [0] * (group.size() - 1) if rank.index == server else []:
            sender = dist.recv(tensor := blank(rank, size), group=group, tag=tag)
            expected = message(rank, sender, server, size, tag)
            rank.expect_tensor(f"the message with tag {tag} from rank {sender}", tensor, expected)
        rank.meet(dist.get_process_group_ranks(group))


@clause(
    "P2P-6",
    MUST,
    rule="Independent isend and irecv calls make progress in any order, also when every rank sends or receives first.",
    why="A blocking send on a single thread deadlocks a ring once the message outgrows the library's buffers.",
    fix="Do not let a send or a receive that is waiting for its peer hold up another.",
    needs=["p2p", "concurrent-p2p"],
    ranks=2,
    cases=grid(first=("send", "receive"), size=MESSAGE_SIZES),
)
def concurrent_ring(rank: Rank, first: str, size: int) -> None:
    before, after = (rank.index - 1) % rank.size, (rank.index + 1) % rank.size
    source, output = message(rank, rank.index, after, size), blank(rank, size)
    steps = [lambda: dist.isend(source, after), lambda: dist.irecv(output, before)]
    for work in [step() for step in (steps if first == "send" else reversed(steps))]:
        work.wait()
    rank.expect_tensor("the message", output, message(rank, before, rank.index, size))


@clause(
    "P2P-7",
    MUST,
    rule="A send or a receive that is waiting for its peer does not hold up the group's collectives, or mix with them.",
    why="Collectives that are built from sends and receives can take a message that was meant for the program.",
    fix="Give collectives tags, or a communicator, of their own.",
    needs=["p2p", "concurrent-p2p"],
    ranks=2,
    cases=grid(pending=("send", "receive"), op=("all_reduce", "all_to_all_single", "gather", "scatter", "barrier")),
)
def beside_collectives(rank: Rank, pending: str, op: str) -> None:
    source, output = message(rank, 0, 1, 15), blank(rank, 15)
    step = {0: lambda: dist.isend(source, 1), 1: lambda: dist.irecv(output, 0)}.get(rank.index)
    early = rank.index == (0 if pending == "send" else 1)
    work = step() if step and early else None
    for root in 0, 1:
        Call(rank, op, root=root, seed=root).verify()
    if step:
        (work or step()).wait()
    if rank.index == 1:
        rank.expect_tensor("the message", output, source)


@clause(
    "P2P-8",
    MUST,
    rule="A batch in which a rank sends to itself delivers the message or is refused.",
    why="A ring of one rank does this, and so does a pipeline with two stages on one rank.",
    fix="Copy locally, or raise when the call is made.",
    needs=["p2p"],
    destructive=True,
)
def to_self(rank: Rank) -> None:
    call = Call(rank, "barrier")
    source, output = call.input(call.data(call.me)), call.output(call.data(call.me))
    batch = [dist.P2POp(dist.isend, source, rank.index), dist.P2POp(dist.irecv, output, rank.index)]
    with rank.promptly("a batch to the rank itself"):
        call.instead("the batch", lambda: call.wait(dist.batch_isend_irecv(batch))).attempt()


@clause(
    "P2P-9",
    MUST,
    rule="The functional isend and irecv deliver a message, and wait_tensor completes them.",
    why="Compiled pipelines use these forms.",
    fix="Let wait() be called more than once on a send's work.",
    needs=["p2p"],
    ranks=2,
    cases=[{}] if hasattr(internals.functional, "irecv") else [],
    destructive=True,  # torch leaves an entry in the registry for the sender's tensor.
)
def functional_pair(rank: Rank) -> None:
    source, name = message(rank, 0, 1), rank.world.group_name
    if rank.index == 0:
        internals.wait_tensor(internals.functional.isend(source, 1, 0, name))
    elif rank.index == 1:
        received = internals.wait_tensor(internals.functional.irecv(blank(rank), 0, 0, name))
        rank.expect_tensor("the message", received, source)
