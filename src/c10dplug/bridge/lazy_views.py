"""Let conjugate and negative views reach a plugin's backend, on torch 2.14 and later.

c10d's schemas do not mark their outputs as written to, so the dispatcher hands a backend a resolved copy of such a view
and drops the result. These kernels run only for calls that have one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from c10dplug.bridge.access import find_backend

_KEYS = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative


@functools.cache
def pass_lazy_views_through() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")  # Its kernels last as long as the cache keeps it.
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and "." not in name:
            operator = getattr(torch.ops.c10d, name).default
            parameters = [argument.name for argument in operator._schema.arguments]
            for key in _KEYS if "process_group" in parameters else ():
                kernel = _kernel(operator, key, parameters.index("process_group"))
                library.impl(name, kernel, key.name, with_keyset=True)
    return library


def _kernel(operator: Any, key: Any, group_position: int) -> Callable[..., Any]:
    stock = torch.library.get_kernel(operator, key)

    def kernel(keys: Any, *args: Any) -> Any:
        group = c10d.ProcessGroup.unbox(args[group_position])
        if find_backend(group, tree_leaves(args[:group_position])[0].device) is None:
            return stock.call_boxed(keys, *args)
        return operator.redispatch(keys.remove(_KEYS[0]).remove(_KEYS[1]), *args)

    return kernel
