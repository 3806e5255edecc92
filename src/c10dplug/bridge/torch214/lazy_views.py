"""Let conjugate and negative views reach a plugin's backend, on torch 2.14 and later.

c10d's schemas do not mark their outputs as written to, so the dispatcher hands a backend a resolved copy of such a view
and drops the result. These kernels run only for calls that have one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from c10dplug.bridge.common.access import find_backend

_KEYS = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative


def pass_through(operator: Any, group_position: int, keys: Any, *args: Any) -> Any:
    group = c10d.ProcessGroup.unbox(args[group_position])
    if find_backend(group, tree_leaves(args[:group_position])[0].device) is None:
        # As torch's kernel does. Python could call that only with the GIL, for which Gloo's threads may be waiting.
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.resolve_conj().resolve_neg(), args)
    return operator.redispatch(keys.remove(_KEYS[0]).remove(_KEYS[1]), *args)
