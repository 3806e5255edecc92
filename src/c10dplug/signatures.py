"""A call as a few bytes, which ranks compare to find out that they disagree."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping, Sequence

import torch

#: What the user called: the kind, a count of elements, the dtype, the op, the root's global rank, and a digest of the
#: layout that the count leaves open. What does not apply is None or 0. A plain tuple, since every call makes one.
Call = tuple[str, int, torch.dtype | None, str | None, int | None, int]

MESSAGE, OBSERVER = "a message", "an observer"
_KINDS = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"),
    *("barrier", "sparse all_reduce", "a batch of collectives", MESSAGE, OBSERVER),
    *("one_shot_all_reduce", "two_shot_all_reduce", "fused_all_gather_matmul", "fused_matmul_reduce_scatter"),
)
_OPS = None, "SUM", "PRODUCT", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR", "PREMUL_SUM"
_KIND_CODES = {kind: code for code, kind in enumerate(_KINDS)}
_OP_CODES = {op: code for code, op in enumerate(_OPS)}
# By name, since the ranks may have different releases of torch.
_DTYPE_CODES: dict[torch.dtype | None, int] = {None: 0} | {
    each: zlib.crc32(str(each).encode()) for each in vars(torch).values() if isinstance(each, torch.dtype)
}
_DTYPES = {code: dtype for dtype, code in _DTYPE_CODES.items()}
_LAYOUT = struct.Struct("<QQIiIBB2x")

SIGNATURE_BYTES = _LAYOUT.size
"""The length of the ``signature`` that a hook may take."""


def signature_of(call: Call, sequence: int = 0) -> bytes:
    kind, count, dtype, op, root, digest = call
    root = -1 if root is None else root
    return _LAYOUT.pack(sequence, count, _DTYPE_CODES[dtype], root, digest, _KIND_CODES[kind], _OP_CODES[op])


def call_of(signature: bytes) -> tuple[Call, int]:
    """The reverse of `signature_of`."""
    sequence, count, dtype, root, digest, kind, op = _LAYOUT.unpack(signature)
    return (_KINDS[kind], count, _DTYPES[dtype], _OPS[op], None if root < 0 else root, digest), sequence


def made_on_stream(signature: bytes, device: torch.device) -> torch.Tensor:
    """A copy from the host would wait for the stream, and could not be captured."""
    words = torch.empty(SIGNATURE_BYTES // 8, dtype=torch.int64, device=device)
    for word, value in zip(words.split(1), memoryview(signature).cast("q"), strict=True):
        word.fill_(value)
    return words.view(torch.uint8)


def sequence_of(signature: bytes) -> int:
    return _LAYOUT.unpack(signature)[0]


def may_agree(first: bytes, second: bytes) -> bool:
    """In an all-to-all, two ranks that exchange no elements need not have one dtype."""
    ours, theirs = _LAYOUT.unpack(first), _LAYOUT.unpack(second)
    return ours == theirs or (ours[5] == theirs[5] == _KIND_CODES["all_to_all"] and ours[0] == theirs[0])


def uneven(kind: str, counts: Sequence[int], dtype: torch.dtype, op: str | None = None) -> Call:
    return kind, sum(counts), dtype, op, None, zlib.crc32(struct.pack(f"<{len(counts)}Q", *counts))


def batch_of(calls: Sequence[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    digest = zlib.crc32(b"".join(map(signature_of, calls)))
    kinds, counts, dtypes, ops, _, _ = zip(*calls, strict=True)
    kind, dtype, op = (each[0] if len(set(each)) == 1 else None for each in (kinds, dtypes, ops))
    return kind or "a batch of collectives", sum(counts), dtype, op, None, digest


class Disagreement(ValueError):
    """Ranks made different calls. A plugin raises it with the ``signature`` of each, by global rank."""

    def __init__(self, signatures: Mapping[int, bytes]) -> None:
        super().__init__(dict(signatures))

    def __str__(self) -> str:
        callers: dict[bytes, list[str]] = {}
        for rank, signature in sorted(self.args[0].items()):
            callers.setdefault(bytes(signature), []).append(str(rank))
        parts = (f"rank{'s' * (len(who) > 1)} {', '.join(who)} {_describe(call)}" for call, who in callers.items())
        return f"the ranks disagree: {'; '.join(parts)}"


def _describe(signature: bytes) -> str:
    try:
        (kind, count, dtype, op, root, digest), sequence = call_of(signature)
    except (struct.error, LookupError):
        return "called something else"
    elements = f"{count} x {str(dtype or 'mixed').removeprefix('torch.')}"
    if kind == MESSAGE:
        return f"has a message of {elements}"
    details = (
        {"barrier": None, "all_to_all": elements.removeprefix("0 x ")}.get(kind, elements),
        op,
        root is not None and f"root {root}",
        digest and f"layout checksum {digest:08x}",
    )
    text = f"called {kind}({', '.join(each for each in details if isinstance(each, str))})"
    return f"{text} as collective {sequence}" if sequence else text
