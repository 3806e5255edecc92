"""The many forms of an operation, under the one name that a plugin's hook has."""

from __future__ import annotations

import re

COLLECTIVES = "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "reduce", "gather", "scatter"
REDUCING = "all_reduce", "reduce_scatter", "reduce"
MESSAGES = "send and recv"
FORM = re.compile(
    rf"\b(?:\w+\.)?({'|'.join(COLLECTIVES)}|barrier|batch_isend_irecv|send_recv|i?send\b|i?recv\b)(?:_\w*)?\b"
)


def family_of(text: str) -> str | None:
    """That of the first operation that the text names."""
    if found := FORM.search(text):
        return found[1] if found[1] in (*COLLECTIVES, "barrier") else MESSAGES
    return None
