"""torch.compile for clauses: Inductor where it can generate code for the device, and aot_eager elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import internals
from .rank import Rank

#: For a clause's ``preload``. DDP imports the first.
DYNAMO = ("torch._dynamo",)
COMPILER = (*DYNAMO, "torch._inductor.compile_fx")


@dataclass(frozen=True)
class Graph:
    run: Callable[..., Any]
    #: What Inductor generated; None under aot_eager.
    source: str | None


_compiled: dict[Callable[..., Any], Graph] = {}


def compile_graph(rank: Rank, function: Callable[..., Any], *example: Any) -> Graph:
    """Compile a function that does not communicate, once per process. Rank 0 goes first and fills the cache."""
    if rank.index:
        rank.fetch(0, "compiled")
    if function not in _compiled:
        inductor = internals.inductor_supports(rank.device)
        run = torch.compile(function, backend="inductor" if inductor else "aot_eager", fullgraph=True, dynamic=False)
        if inductor:
            _compiled[function] = Graph(run, "\n".join(internals.run_and_get_code(run, *example)[1]))
        else:
            run(*example)
            _compiled[function] = Graph(run, None)
    rank.post("compiled")
    rank.notes["compiler"] = "aot_eager" if _compiled[function].source is None else "inductor"
    return _compiled[function]
