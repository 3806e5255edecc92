"""DistributedDataParallel's built-in communication hooks, on a plugin's group."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from c10dplug.bridge.common.access import find_backend


def register_builtin_hook(stock: Any, model: Any, comm_hook_type: Any) -> None:
    is_ours = find_backend(model.process_group, model.device_type) is not None
    if not is_ours or comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS:
        return stock(model, comm_hook_type)
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model.logger._set_comm_hook_name(str(comm_hook_type))
    return dist._register_comm_hook(model.reducer, model.process_group, fp16_compress_hook)
