"""The first message of a derived collective to each peer: the call's signature, and the payload too if that fits.

Its receiver knows how much room it needs whatever the sender has called. So no library is given a receive of the wrong
size, and no payload is taken from a rank that disagrees.
"""

from __future__ import annotations

import ctypes
import struct

import torch

from c10dplug.signatures import SIGNATURE_BYTES, Disagreement, may_agree

_HEADER = struct.Struct(f"<{SIGNATURE_BYTES}sQ")  # And the payload's bytes, which in all_to_all only the pair knows.
_PADDED_BYTES = 512


class Envelope:
    """The memory for such messages to or from one peer. It serves one collective after another."""

    def __init__(self, eager_bytes: int) -> None:
        """Without `eager_bytes`, the library needs messages as long as their receives, so envelopes are padded."""
        self._pads = not eager_bytes
        with torch.inference_mode(False):  # A later call may be outside it.
            allocate = torch.zeros if self._pads else torch.empty
            self._on_host = allocate(eager_bytes or _PADDED_BYTES, dtype=torch.uint8, device="cpu")
        self._content = (ctypes.c_char * self._on_host.nbytes).from_address(self._on_host.data_ptr())
        self._payload_address = self._on_host.data_ptr() + _HEADER.size
        self._capacity = self._on_host.nbytes - _HEADER.size
        self._sealed = self._room = self._on_host

    def holds(self, payload: torch.Tensor) -> bool:
        return payload.nbytes <= self._capacity

    def seal(self, signature: bytes, payload: torch.Tensor) -> torch.Tensor:
        nbytes = payload.nbytes
        _HEADER.pack_into(self._content, 0, signature, nbytes)
        if inside := nbytes if nbytes <= self._capacity else 0:
            on_host = payload if payload.is_cpu else payload.cpu()
            ctypes.memmove(self._payload_address, on_host.data_ptr(), inside)
        if not self._pads and self._sealed.nbytes != _HEADER.size + inside:
            self._sealed = self._on_host[: _HEADER.size + inside]
        return self._sealed if payload.is_cpu else self._sealed.to(payload.device)

    def room(self, payload: torch.Tensor) -> torch.Tensor:
        self._room = self._on_host if payload.is_cpu else torch.empty_like(self._on_host, device=payload.device)
        return self._room

    def open(self, signature: bytes, payload: torch.Tensor, sender: int, receiver: int) -> None:
        """Check what has arrived in the room, and fill `payload` if that holds it. The ranks are global."""
        if self._room is not self._on_host:
            self._on_host.copy_(self._room)
            self._room = self._on_host
        theirs, nbytes = _HEADER.unpack_from(self._content)
        if theirs != signature and (nbytes or payload.nbytes or not may_agree(theirs, signature)):
            raise Disagreement({sender: theirs, receiver: signature})
        if nbytes != payload.nbytes:
            sizes = f"rank {sender} sends {nbytes} bytes to rank {receiver}, which expects {payload.nbytes}"
            raise ValueError(f"the ranks disagree: {sizes}")
        if not 0 < nbytes <= self._capacity:
            return
        if payload.is_cpu:
            ctypes.memmove(payload.data_ptr(), self._payload_address, nbytes)
        else:
            payload.copy_(self._on_host[_HEADER.size : _HEADER.size + nbytes].clone().view(payload.dtype))
