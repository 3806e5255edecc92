"""Importing this gives ``torch.demo`` the four names of ``torch.cuda`` that torch's FSDP2 looks up on a device."""

from __future__ import annotations

import contextlib

import torch

from torch_demo import module


def _on_stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else stream


vars(module).update(
    Stream=torch.Stream, Event=torch.Event, current_stream=torch.accelerator.current_stream, stream=_on_stream
)
