"""All-reduce of a sparse COO tensor, from dense all-gathers."""

from __future__ import annotations

from collections.abc import Callable

import torch


def sparse_all_reduce(
    tensor: torch.Tensor, all_gather: Callable[[torch.Tensor, torch.Tensor], None], size: int
) -> None:
    def gathered(block: torch.Tensor) -> torch.Tensor:
        rows = block.new_empty(size, *block.shape)
        all_gather(rows.view(-1), block.reshape(-1))
        return rows

    def concatenated(entries: torch.Tensor) -> torch.Tensor:
        padded = entries.new_zeros(max(counts), *entries.shape[1:])
        padded[: len(entries)] = entries
        return torch.cat([rows[:count] for rows, count in zip(gathered(padded), counts, strict=True)])

    with torch.no_grad():
        local = tensor.coalesce()
        counts = gathered(torch.tensor([len(local.values())], device=tensor.device)).view(-1).tolist()
        indices, values = concatenated(local.indices().t()).t(), concatenated(local.values())
        tensor.copy_(torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True).coalesce())
