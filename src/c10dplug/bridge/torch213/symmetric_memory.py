"""Let symmetric memory's ``rendezvous`` take a plugin's group on torch 2.11 to 2.13. This has not run on a GPU.

There C++ asks the group for its store, which a ProcessGroup written in Python cannot be given, and would follow a null
pointer. So the ranks meet under the name of a plain group that has the same members and the store.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge.common.backend import Common
from c10dplug.symmetric import allocations


def rendezvous(stock: Any, tensor: Any, group: Any) -> Any:
    resolved = c10d._resolve_process_group(group) if isinstance(group, str) else group
    reaches_cpp = isinstance(resolved, Common) and allocations.find(tensor) is None
    return stock(tensor, _stand_in(resolved) if reaches_cpp else group)


def _stand_in(group: Any) -> Any:
    if "_stand_in" not in vars(group):
        name = f"{group.group_name}:symmetric-memory"
        plain: Any = dist.ProcessGroup(dist.PrefixStore(name, group.get_group_store()), group.rank(), group.size())
        c10d._register_process_group(name, plain)
        group._stand_in = plain, name
    return group._stand_in[1]
