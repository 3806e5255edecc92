"""What the framework asks of an accelerator, and which one a thread works on.

It uses torch's generic interface, which a device gets from its C++ device guard. Opening a device that belongs to
another rank costs that rank memory.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch

from c10dplug.hookspec import GroupContext

_SELECTS_DEVICES = "_VISIBLE_DEVICES", "_AFFINITY_MASK"
_UNCHANGED = contextlib.nullcontext()


def _is_generic(device_type: str) -> bool:
    """`torch.accelerator` serves one type. CUDA beside a PrivateUse1 device is reached through its own module."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device_type


class Accelerator:
    """One device. Its functions are called for every operation, so they are torch's own, unwrapped."""

    current_index: Callable[[], int]
    current_stream: Callable[[], torch.Stream]
    set_stream: Callable[[torch.Stream], None]  # This device has to be current.
    is_capturing: Callable[[torch.Stream], bool]  # Of the current stream.

    def __init__(self, device: torch.device) -> None:
        module: Any = torch.get_device_module(device)
        self.device, self.kind, self.index = device, device.type, device.index
        if _is_generic(device.type):
            self.current_index, self.set_stream = torch._C._accelerator_getDeviceIndex, torch._C._accelerator_setStream
            self.current_stream = partial(torch._C._accelerator_getStream, device.index)
        else:
            self.current_index, self.set_stream = module.current_device, module.set_stream
            self.current_stream = partial(module.current_stream, device.index)
        ask = getattr(module, "is_current_stream_capturing", bool)  # A vendor's guard may not answer what this does.
        if hasattr(torch.Stream, "is_capturing") and (ask is bool or device.type == "cuda"):
            self.is_capturing = torch.Stream.is_capturing
        else:
            self.is_capturing = lambda _: ask()
        # Destroying a CUDA event opens the current device of whichever thread does it, so those are used again.
        # Not on other devices, where recording an event anew may change the waits that are already enqueued for it.
        self.reuses_events = device.type == "cuda"
        self.spare_events: list[torch.Event] = []

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Switching streams, and querying an event, open the thread's current device."""
        return _UNCHANGED if self.current_index() == self.index else on_device(self.device)

    @cached_property
    def has_streams(self) -> bool:
        """A device that is written in Python gives out the same stream again and again."""
        with self.selected():
            return torch.Stream(self.device) != torch.Stream(self.device)

    @contextlib.contextmanager
    def on_stream(self, stream: torch.Stream) -> Iterator[None]:
        with self.selected():
            former = self.current_stream()
            self.set_stream(stream)
            try:
                yield
            finally:
                self.set_stream(former)


accelerator_of = cache(Accelerator)


def synchronize(tensors: Sequence[torch.Tensor]) -> None:
    """Wait for the current stream of the tensors' device."""
    if tensors:
        accelerator = accelerator_of(tensors[0].device)
        with accelerator.selected():
            accelerator.current_stream().synchronize()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make the device current, and afterwards the former one, without opening that as `set_device` would."""
    if device.index is None:
        return _UNCHANGED
    if _is_generic(device.type):
        return torch.accelerator.device_index(device.index)
    guard = getattr(torch.get_device_module(device.type), "device", None)
    return _UNCHANGED if guard is None else guard(device.index)


def current_device(device_type: str) -> torch.device:
    if _is_generic(device_type):
        return torch.device(device_type, torch.accelerator.current_device_index())
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def device_count(device_type: str) -> int:
    return int(torch.get_device_module(device_type).device_count())


def chosen_device(device_type: str) -> torch.device | None:
    """Return the current device, unless that is only the one on which every thread starts."""
    if not _is_initialised(device_type):
        return None
    device = current_device(device_type)
    return device if device.index or _is_open(device_type, 0) else None


def likely_device(context: GroupContext, known: int | None = None) -> torch.device:
    """Return the device that the program has made current or has used or, failing that, the one torch would guess.

    Every rank of the group has to ask. Any import may have used device 0, so a rank does not take it from another.
    """
    device_type = context.device.type
    local_rank, count = os.environ.get("LOCAL_RANK", ""), device_count(device_type)
    guess = index = (int(local_rank) if local_rank.isdecimal() else context.global_ranks[context.rank]) % count
    if known is not None:
        guess = index = known
    elif _is_initialised(device_type) and not (index := current_device(device_type).index):
        used = [index for index in range(count) if _is_open(device_type, index)]
        index = guess if guess in used or not used else used[-1]
    with contextlib.suppress(RuntimeError):  # The call that follows names the rank that is absent.
        if _claim(context, index, waits=index == 0 != guess) > 1:
            index = guess
    return torch.device(device_type, index)


def _claim(context: GroupContext, index: int, waits: bool) -> int:
    """Tell the peers of this rank's device. With `waits`, return how many ranks have named it."""
    visible = [value for name, value in sorted(os.environ.items()) if name.endswith(_SELECTS_DEVICES)]
    store, key = context.store, f"likely-device/{socket.gethostname()}/{visible}/{index}"
    store.add(key, 1)
    if store.add("likely-device/answered", 1) == context.size:
        store.set("likely-device/complete", "")
    if not waits:
        return 0
    store.wait(["likely-device/complete"], context.timeout)
    return store.add(key, 0)


def _is_initialised(device_type: str) -> bool:
    """Asking CUDA or XPU for their current device would initialise them, after which a process cannot fork."""
    if device_type in ("cuda", "xpu"):
        return bool(torch.get_device_module(device_type).is_initialized())
    return _is_generic(device_type)


def _is_open(device_type: str, index: int) -> bool:
    """Where torch cannot tell, only the first device counts as open."""
    has_context = getattr(torch._C, f"_{device_type}_hasPrimaryContext", None)
    return index == 0 if has_context is None else has_context(index)


@cache
def can_assert(device_type: str) -> bool:
    """Say whether the device has a kernel of its own for `_assert_async`. A fallback would wait for the stream."""
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_assert_async.msg", key)


def lacking(device_type: str) -> list[str]:
    """Try what a plugin with streams needs of its device, on the current one, and describe what fails."""
    module = getattr(torch, device_type, None)
    if not hasattr(module, "device_count"):
        return [f"torch.{device_type}.device_count() is missing: see torch._register_device_module"]
    if not _is_generic(device_type) and not hasattr(module, "set_stream"):
        return [f"torch.accelerator does not serve {device_type!r}"]
    made: dict[str, Any] = {}
    steps: dict[str, Callable[[], object]] = {
        "torch.accelerator.current_device_index()": lambda: made.update(on=Accelerator(current_device(device_type))),
        "torch.accelerator.current_stream()": lambda: made.update(current=made["on"].current_stream()),
        "torch.Stream(device)": lambda: made.update(side=torch.Stream(made["on"].device)),
        "torch.accelerator.set_stream()": lambda: made["on"].set_stream(made["current"]),
        "torch.Event.record()": lambda: made.setdefault("event", torch.Event(device_type)).record(made["current"]),
        "torch.Stream.wait_event()": lambda: made["side"].wait_event(made["event"]),
        "torch.Event.query()": lambda: made["event"].query(),
        "torch.futures.Future(devices=[device]).then()": lambda: _chain_future(made["on"].device),
    }
    for name, step in steps.items():
        try:
            step()
        except Exception as error:  # Each step needs those before it.
            return [f"{name} fails: {str(error).partition(chr(10))[0]}"]
    return []


def _chain_future(device: torch.device) -> None:
    """Its callback takes a stream from the guard's `getStreamFromGlobalPool`."""
    first: torch.futures.Future[None] = torch.futures.Future(devices=[device])
    first.set_result(None)
    first.then(id).wait()
