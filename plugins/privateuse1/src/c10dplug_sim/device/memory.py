"""Device memory. Python cannot give torch an allocator, so each sim storage borrows the bytes of a host storage."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

_C: Any = torch._C
_CPU_KERNEL = _C.DispatchKeySet(_C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_pins: dict[Pin, list[Any]] = {}  # Single dictionary operations are atomic, which stands in for a lock.


def storage_over(host: torch.UntypedStorage) -> Any:
    """Return a sim storage that owns `host`."""
    storage = _borrow(host, "sim:0")
    storage.host = host
    # torch's own methods would call the allocator that is not there.
    storage.clone = functools.partial(_clone, host)
    storage.resize_ = functools.partial(_resize, weakref.ref(storage))
    return storage


def tensor_over(host: torch.Tensor) -> torch.Tensor:
    """Return a sim tensor that takes over the memory of a host tensor."""
    return _view(_C._acc.create_empty_tensor((0,), host.dtype), storage_over(host.untyped_storage()), host)


def host_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return a host tensor on the memory of a sim tensor."""
    storage = tensor.untyped_storage()
    # torch makes a few short-lived storages from bare addresses, which have no host storage behind them.
    host = storage.host if hasattr(storage, "host") else _borrow(storage, "cpu")
    return _view(torch.empty(0, dtype=tensor.dtype, device="cpu"), host, tensor)


def follow(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """Give a sim tensor the shape and memory that a kernel has given its host alias."""
    if (tensor.data_ptr(), tensor.shape, tensor.stride()) != (alias.data_ptr(), alias.shape, alias.stride()):
        _view(tensor, _following_host(tensor.untyped_storage()), alias)


def register_deserializer() -> None:
    """Let ``torch.load`` restore sim tensors. It takes precedence over torch's, which would call the allocator."""

    def restore(host: torch.UntypedStorage, location: str) -> Any:
        return storage_over(host) if location.partition(":")[0] == "sim" else None

    torch.serialization.register_package(19, lambda storage: None, restore)  # type: ignore[arg-type]


class Pin:
    """Until it is released, the storages of some tensors refuse ``resize_``, with which FSDP frees memory."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        _pins[self] = [tensor.untyped_storage() for tensor in tensors]

    def release(self) -> None:
        del _pins[self]


def pinned_bytes() -> int:
    """Count the bytes of the storages that are pinned."""
    return sum(storage.nbytes() for storage in _pinned().values())


class Pool:
    """Allocates tensors, and keeps count of those whose memory is still in use."""

    def __init__(self) -> None:
        self._hosts: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._lock = threading.Lock()

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        host = torch.empty(numel, dtype=dtype, device="cpu")
        with self._lock:
            self._hosts.add(host.untyped_storage())
        return tensor_over(host)

    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and getattr(tensor.untyped_storage(), "host", None) in self._hosts

    def live_bytes(self) -> int:
        with self._lock:
            return sum(host.nbytes() for host in self._hosts)


def _pinned() -> dict[int, Any]:
    return {id(storage): storage for storages in _pins.copy().values() for storage in storages}


def _borrow(storage: torch.UntypedStorage, device: str) -> Any:
    return _C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device(device), storage.nbytes())


def _view(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    # The CPU kernel of set_ only writes metadata, so it serves a sim tensor too.
    _SET.redispatch(_CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj():
        _C._set_conj(tensor, True)
    if like.is_neg():
        _C._set_neg(tensor, True)
    return tensor


def _clone(host: torch.UntypedStorage) -> Any:
    return storage_over(host.clone())


def _resize(reference: weakref.ref[Any], nbytes: int) -> Any:
    storage: Any = reference()
    if nbytes != storage.nbytes() and id(storage) in _pinned():
        raise RuntimeError("this sim storage is pinned by an operation in flight; wait for it before resize_()")
    if _CAN_MOVE_STORAGE:
        storage.host.resize_(nbytes)
        return _following_host(storage)
    if nbytes > storage.nbytes():
        raise NotImplementedError(f"torch {torch.__version__} cannot grow a sim storage in place")
    return storage  # It keeps its memory, so that it can be given its old size again.


def _following_host(storage: Any) -> Any:
    host = storage.host
    if (storage.data_ptr(), storage.nbytes()) == (host.data_ptr(), host.nbytes()):
        return storage
    if not _CAN_MOVE_STORAGE:
        return storage_over(host)
    # A swap needs equal sizes or an empty side, so it goes by way of an empty storage.
    for target in torch.UntypedStorage(0), host:
        storage._swap_data_ptr_(_borrow(target, "sim:0"))
    return storage
