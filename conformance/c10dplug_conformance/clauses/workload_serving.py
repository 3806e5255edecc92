"""What inference servers and mixtures of experts do, against the same work in one process."""

from __future__ import annotations

import datetime

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.rank import Rank
from ..model import MUST, clause, grid
from .workload_support import MOST_TERMS, TOLERANCE, WIDTH, random_tensor

_TOKENS_OF_A_RANK, _HIDDEN_OF_A_RANK = 5, 3
#: How many sequences are decoded in each step, as requests come and go.
_BATCHES = 3, 3, 4, 1, 1, 7, 3, 3
_TIMEOUT = datetime.timedelta(minutes=10)


def _decode(rank: Rank, group: dist.ProcessGroup, side: dist.ProcessGroup | None = None) -> None:
    """The group's rank 0 schedules. It tells the others the size of each batch through ``side``, if there is one."""
    me, size = group.rank(), group.size()
    first = dist.get_global_rank(group, 0)
    vocabulary, hidden = _TOKENS_OF_A_RANK * size, _HIDDEN_OF_A_RANK * size
    shapes = (vocabulary, WIDTH), (hidden, WIDTH), (hidden, WIDTH), (vocabulary, WIDTH)
    embedding, up, down, head = weights = [random_tensor(rank, *shape, salt=n) / 2 for n, shape in enumerate(shapes)]
    down /= max(1, size / MOST_TERMS) ** 0.5  # Its sum over many ranks stays as large as that over a few.
    own_embedding, own_up, own_down, own_head = (weight.chunk(size)[me].to(rank.device) for weight in weights)
    tokens = torch.arange(max(_BATCHES)) % vocabulary
    for step, batch in enumerate(_BATCHES):
        if side is not None:
            plan = [batch if me == 0 else None]
            dist.broadcast_object_list(plan, dist.get_global_rank(side, 0), side)
            rank.expect_equal(f"the size of batch {step}", plan, [batch])
        ids = (tokens[:batch] if me == 0 else torch.full((batch,), -1)).to(rank.device, copy=True)
        dist.broadcast(ids, first, group)
        own_ids = torch.arange(_TOKENS_OF_A_RANK, device=rank.device) + me * _TOKENS_OF_A_RANK
        dist.all_reduce(state := (ids[:, None] == own_ids).float() @ own_embedding, group=group)
        dist.all_reduce(update := (state @ own_up.T).tanh() @ own_down, group=group)
        logits = torch.empty(size * batch, _TOKENS_OF_A_RANK, device=rank.device)
        dist.all_gather_into_tensor(logits, (state + update) @ own_head.T, group)

        whole = embedding[tokens[:batch]]
        expected = (whole + (whole @ up.T).tanh() @ down) @ head.T
        observed = torch.cat(logits.cpu().chunk(size), dim=1)
        rank.expect_tensor(f"the logits of step {step}", observed, expected, 10 * TOLERANCE)
        tokens[:batch] = expected.argmax(1)


@clause(
    "SERVE-1",
    MUST,
    rule="Decoding with tensor parallelism gives the logits that one process gets, as the batch changes in size.",
    why="A server makes many small blocking calls under inference mode, each on what the one before has produced.",
    fix="It needs broadcast, all_reduce and the single-buffer all_gather. Keep nothing by a tensor's address.",
    ranks=2,
)
def decodes(rank: Rank) -> None:
    with torch.inference_mode():
        _decode(rank, rank.world)


@clause(
    "SERVE-2",
    MUST,
    rule="A group works beside a Gloo group for the host, also if it is made from a store of its own, among processes "
    "that each have another default group.",
    why="Servers send their plans through Gloo, and a trainer joins their workers in a new group to send them weights.",
    fix="Take the rank, the size and the store from the arguments, and nothing from the default group.",
    ranks=2,
    cases=grid(made_from=("the_world", "a_store", "a_store_across_worlds")),
    bare=True,
    quick=1,
)
def serves_beside_gloo(rank: Rank, made_from: str) -> None:
    if made_from == "the_world":
        rank.init_process_group()
        group, side = rank.new_world(), dist.new_group(backend="gloo", timeout=_TIMEOUT)
    else:
        rank.keep(store := rank.new_store())
        if made_from == "a_store":
            dist.init_process_group("gloo", None, _TIMEOUT, rank.size, rank.index, dist.PrefixStore("world", store))
        else:
            dist.init_process_group("gloo", None, _TIMEOUT, 1, 0, dist.HashStore())
        place = store, rank.index, rank.size, _TIMEOUT
        group = internals.group_from_store(rank.backend, "weights", *place, rank.group_options().get("pg_options"))
        side = rank.world if made_from == "a_store" else None
    with torch.inference_mode():
        _decode(rank, group, side)
    rank.meet()


def _routes(rank: Rank, routing: str, sender: int, step: int) -> torch.Tensor:
    """The expert of each of a rank's tokens. Each rank has one."""
    draw = torch.Generator().manual_seed(rank.seed + step * rank.size + sender)
    count = 0 if routing == "idle_rank" and sender == step % rank.size else 5 + 3 * sender + step
    if routing == "one_expert":
        return torch.full((count,), step % rank.size)
    return torch.randint(rank.size**2, (count,), generator=draw).float().sqrt().long()


@clause(
    "EXPERT-1",
    MUST,
    rule="However tokens are routed to their experts and back, they have the values that one process gets.",
    why="The splits of each all-to-all come from the one before, differ in every step, and are often zero.",
    fix="It needs all_to_all_single with uneven splits, also on a rank that sends or receives nothing.",
    ranks=2,
    cases=grid(form=("eager", "functional"), routing=("skewed", "one_expert", "idle_rank")),
    quick=2,
)
def routes_to_experts(rank: Rank, form: str, routing: str) -> None:
    def all_to_all(source: torch.Tensor, received: list[int], sent: list[int]) -> torch.Tensor:
        if form == "functional":
            name = rank.world.group_name
            return internals.wait_tensor(internals.functional.all_to_all_single(source, received, sent, name))
        dist.all_to_all_single(output := source.new_empty(sum(received), *source.shape[1:]), source, received, sent)
        return output

    experts, one_each = random_tensor(rank, rank.size, WIDTH, WIDTH), [1] * rank.size
    for step in range(4):
        every = [_routes(rank, routing, sender, step).sort().values for sender in range(rank.size)]
        routes, received = every[rank.index], [int((each == rank.index).sum()) for each in every]
        tokens = random_tensor(rank, len(routes), WIDTH, salt=1 + step * rank.size + rank.index)
        sent = routes.bincount(minlength=rank.size)
        counts = all_to_all(sent.to(rank.device), one_each, one_each).tolist()
        rank.expect_equal(f"the counts of step {step}", counts, received)
        answers = all_to_all(tokens.to(rank.device), received, sent.tolist()) @ experts[rank.index].to(rank.device)
        observed = all_to_all(answers, sent.tolist(), received)
        expected = (tokens[:, None] @ experts[routes])[:, 0]
        rank.expect_tensor(f"the tokens after step {step}", observed, expected, 10 * TOLERANCE)
