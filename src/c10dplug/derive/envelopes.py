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


class Envelopes:
    def __init__(self, eager_bytes: int) -> None:
        """Without `eager_bytes`, the library needs messages as long as their receives, so envelopes are padded."""
        self._pads, self._nbytes = not eager_bytes, eager_bytes or _PADDED_BYTES

    def holds(self, payload: torch.Tensor) -> bool:
        return _HEADER.size + payload.nbytes <= self._nbytes

    def seal(self, signature: bytes, payload: torch.Tensor) -> torch.Tensor:
        inside = payload.nbytes if self.holds(payload) else 0
        content = bytearray(self._nbytes if self._pads else _HEADER.size + inside)
        _HEADER.pack_into(content, 0, signature, payload.nbytes)
        envelope = torch.frombuffer(content, dtype=torch.uint8)
        if inside:
            on_host = payload.cpu()
            ctypes.memmove(envelope.data_ptr() + _HEADER.size, on_host.data_ptr(), inside)
        return envelope if payload.is_cpu else envelope.to(payload.device)

    def room(self, payload: torch.Tensor) -> torch.Tensor:
        return torch.empty(self._nbytes, dtype=torch.uint8, device=payload.device)

    def open(self, envelope: torch.Tensor, signature: bytes, payload: torch.Tensor, sender: int, receiver: int) -> None:
        """Fill `payload` if the envelope holds it. The ranks are global."""
        on_host = envelope.cpu()
        theirs, nbytes = _HEADER.unpack(ctypes.string_at(on_host.data_ptr(), _HEADER.size))
        if theirs != signature and (nbytes or payload.nbytes or not may_agree(theirs, signature)):
            raise Disagreement({sender: theirs, receiver: signature})
        if nbytes != payload.nbytes:
            sizes = f"rank {sender} sends {nbytes} bytes to rank {receiver}, which expects {payload.nbytes}"
            raise ValueError(f"the ranks disagree: {sizes}")
        if not nbytes or not self.holds(payload):
            return
        if payload.is_cpu:
            ctypes.memmove(payload.data_ptr(), on_host.data_ptr() + _HEADER.size, nbytes)
        else:
            payload.copy_(on_host[_HEADER.size : _HEADER.size + nbytes].clone().view(payload.dtype))
