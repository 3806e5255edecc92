"""Collectives in two levels: within each host, and between hosts in lanes. A host's link carries a byte only once.

A call is cut into rounds. A round *collects* within each host what every lane has to carry, *crosses* in the lanes, and
*distributes* within each host what has arrived. Each element of a reduction is computed in one lane and then copied, so
all ranks get the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch

from c10dplug.derive.layout import Among, Layout
from c10dplug.derive.over_p2p import OverP2P
from c10dplug.derive.wire import Wire
from c10dplug.hookspec import ReduceOp

ONE_LANE_BYTES = 64 * 1024  # Up to here more lanes only add messages.
BYTES_PER_HOST = 512 * 1024  # What a lane carries in one round, for each host.
MOST_LANE_BYTES = 8 * 1024 * 1024

Job = Callable[[], object]
#: It collects, yields its crossing, which may be nothing, and distributes when that has ended.
Round = Iterator[Job | None]


class Within(Protocol):
    """The collectives of one host. Each has finished when it returns."""

    def broadcast(self, tensor: torch.Tensor, root: int) -> None: ...
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None: ...
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None: ...
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None: ...


class Staging:
    """The memory that the wire between hosts takes. Here it is that of the program's tensors."""

    def room(self, like: torch.Tensor, numel: int) -> torch.Tensor:
        return like.new_empty(numel)

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor if the wire takes it, or else room for a copy."""
        return tensor

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return _assign(self.stand_in(tensor), tensor)


def at_once(job: Job) -> Job:
    job()
    return bool


class TwoLevel:
    def __init__(
        self,
        layout: Layout,
        within: Within,
        between: Wire,
        staging: Staging | None = None,
        start: Callable[[Job], Job] = at_once,
        lane_bytes: int | None = None,
    ) -> None:
        """`start` begins a job and returns what waits for it. If that is on another thread, the levels overlap."""
        self._layout, self._within, self._staging, self._start = layout, within, staging or Staging(), start
        self._rank, self._size = between.rank, between.size
        self._lane = OverP2P(Among(between, layout.lane or [self._rank]), crosses_hosts=True)
        self._lane_bytes = lane_bytes or min(BYTES_PER_HOST * len(layout.hosts), MOST_LANE_BYTES)
        # Where each rank has a block, a lane carries those of its own ranks, and of some ranks that have no lane.
        carried = [[ranks[lane :: layout.lanes] for ranks in layout.hosts] for lane in range(layout.lanes)]
        self._in_lane_order = _Rows(rank for lane in carried for ranks in lane for rank in ranks)
        self._blocks_of_lanes = [sum(map(len, lane)) for lane in carried]
        self._blocks_of_hosts = [len(ranks) for ranks in carried[layout.position]] if layout.lane else []
        self._blocks_here = [len(lane[layout.host]) for lane in carried]
        self._has_extra_ranks = len(layout.neighbours) > layout.lanes

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        def round_of(segment: torch.Tensor, counts: Sequence[int]) -> Round:
            crossing = self._staging.of(mine := self._reduce_within(segment, counts, op))
            yield (lambda: self._lane.all_reduce(crossing, op)) if mine.numel() else None
            self._spread_within(segment, counts, _assign(mine, crossing))

        self._run(round_of(*each) for each in self._segments(tensor))

    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        host, _ = self._layout.place_of(root)

        def round_of(segment: torch.Tensor, counts: Sequence[int]) -> Round:
            crossing = self._staging.of(mine := self._reduce_within(segment, counts, op))
            yield (lambda: self._lane.reduce(crossing, op, host)) if mine.numel() else None
            if host == self._layout.host:
                result = segment if root == self._rank else torch.empty_like(segment)
                self._spread_within(result, counts, _assign(mine, crossing))

        self._run(round_of(*each) for each in self._segments(tensor))

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        host, position = self._layout.place_of(root)
        is_source = host == self._layout.host

        def round_of(segment: torch.Tensor, counts: Sequence[int]) -> Round:
            if is_source and len(self._layout.neighbours) > 1:
                self._within.broadcast(segment, position)
            mine = self._own_block(segment, counts)
            crossing = self._staging.of(mine) if is_source else self._staging.stand_in(mine)
            yield (lambda: self._lane.broadcast(crossing, host)) if mine.numel() else None
            if not is_source:
                self._spread_within(segment, counts, _assign(mine, crossing))

        self._run(round_of(*each) for each in self._segments(tensor))

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        layout = self._layout

        def round_of(columns: slice) -> Round:
            own, width = input[columns], len(input[columns])
            if self._has_extra_ranks:
                self._within.all_gather(of_host := own.new_empty(len(layout.neighbours) * width), own)
                own = of_host.view(-1, width)[layout.position :: layout.lanes]
            counts = [blocks * width for blocks in self._blocks_of_hosts]
            crossing = self._staging.room(input, sum(counts))
            if counts:
                crossing.split_with_sizes(counts)[layout.host].copy_(own.reshape(-1))
            yield (lambda: self._lane.all_gather_uneven(crossing, counts)) if counts else None
            gathered, counts = input.new_empty(self._size * width), [each * width for each in self._blocks_of_lanes]
            self._spread_within(gathered, counts, _assign(self._own_block(gathered, counts), crossing))
            self._in_lane_order.unpack(output.view(self._size, -1)[:, columns], gathered.view(-1, width))

        self._run(map(round_of, self._columns(input)))

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        layout = self._layout

        def round_of(columns: slice) -> Round:
            result, width = output[columns], len(output[columns])
            packed = self._in_lane_order.pack(input.view(self._size, -1)[:, columns])
            crossing = self._staging.of(self._reduce_within(packed, [n * width for n in self._blocks_of_lanes], op))
            del packed
            counts = [blocks * width for blocks in self._blocks_of_hosts]
            arrived = self._staging.room(input, counts[layout.host] if counts else 0)
            yield (lambda: self._lane.reduce_scatter_uneven(arrived, crossing, counts, op)) if counts else None
            if not self._has_extra_ranks:
                result.copy_(arrived)
                return
            of_host, counts = input.new_empty(len(layout.neighbours) * width), [n * width for n in self._blocks_here]
            self._spread_within(of_host, counts, _assign(self._own_block(of_host, counts), arrived))
            block, lane = divmod(layout.position, layout.lanes)
            result.copy_(of_host.split_with_sizes(counts)[lane].view(-1, width)[block])

        self._run(map(round_of, self._columns(output)))

    def _run(self, rounds: Iterable[Round]) -> None:
        """While one round crosses, the one before it distributes and the one after it collects."""
        rounds = list(rounds)
        start = self._start if len(rounds) > 1 else at_once
        earlier: Round = iter(())
        wait: Job = bool
        for current in rounds:
            crossing = next(current)
            wait()
            wait = start(crossing) if crossing else bool
            next(earlier, None)
            earlier = current
        wait()
        next(earlier, None)

    def _segments(self, tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, list[int]]]:
        """Cut a tensor into rounds, and give each lane's count of elements."""
        lanes = self._layout.lanes if tensor.nbytes > min(ONE_LANE_BYTES, self._lane_bytes) else 1
        for segment in tensor.split(lanes * max(1, self._lane_bytes // tensor.itemsize)):
            each, rest = divmod(len(segment), lanes)
            yield segment, [each + (lane < rest) for lane in range(lanes)]

    def _columns(self, block: torch.Tensor) -> Iterator[slice]:
        width = max(1, self._lane_bytes // (self._blocks_of_lanes[0] * block.itemsize))
        return (slice(start, start + width) for start in range(0, len(block), width))

    # Within a host. `counts` has the length of each lane's block in `whole`.

    def _own_block(self, whole: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        position = self._layout.position
        return whole[sum(counts[:position]) : sum(counts[: position + 1])]

    def _are_equal(self, counts: Sequence[int]) -> bool:
        return len(counts) == len(self._layout.neighbours) and min(counts) == max(counts)

    def _reduce_within(self, whole: torch.Tensor, counts: Sequence[int], op: ReduceOp) -> torch.Tensor:
        """Return this rank's block of the host's total, in new memory."""
        if len(self._layout.neighbours) == 1:
            return whole.clone()
        mine = torch.empty_like(self._own_block(whole, counts))
        if self._are_equal(counts):
            self._within.reduce_scatter(mine, whole, op)
            return mine
        for root, block in enumerate(whole.split_with_sizes(counts)):
            if block.numel():
                self._within.reduce(mine.copy_(block) if root == self._layout.position else block, op, root)
        return mine

    def _spread_within(self, whole: torch.Tensor, counts: Sequence[int], mine: torch.Tensor) -> None:
        if len(self._layout.neighbours) > 1 and self._are_equal(counts):
            return self._within.all_gather(whole, mine)
        _assign(self._own_block(whole, counts), mine)
        for root, block in enumerate(whole.split_with_sizes(counts) if len(self._layout.neighbours) > 1 else ()):
            if block.numel():
                self._within.broadcast(block, root)


class _Rows:
    """An order of a matrix's rows. It is kept as runs with a constant step, each of which takes one copy."""

    def __init__(self, order: Iterable[int]) -> None:
        runs: list[range] = []
        for row in order:
            last = runs[-1] if runs else range(0)
            if len(last) == 1 and row > last[0]:
                runs[-1] = range(last[0], row + 1, row - last[0])
            elif last and row == last[-1] + last.step:
                runs[-1] = range(last[0], row + 1, last.step)
            else:
                runs.append(range(row, row + 1))
        self._runs, self._lengths = [slice(run.start, run.stop, run.step) for run in runs], list(map(len, runs))

    def pack(self, rows: torch.Tensor) -> torch.Tensor:
        packed = rows.new_empty(rows.shape)
        for run, part in zip(self._runs, packed.split_with_sizes(self._lengths), strict=True):
            part.copy_(rows[run])
        return packed.view(-1)

    def unpack(self, rows: torch.Tensor, packed: torch.Tensor) -> None:
        for run, part in zip(self._runs, packed.split_with_sizes(self._lengths), strict=True):
            rows[run].copy_(part)


def _assign(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    is_same = target.device == source.device and target.data_ptr() == source.data_ptr()
    return target if is_same or not target.numel() else target.copy_(source)
