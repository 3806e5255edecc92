"""Deletes from the store what ended groups have left there, the plugins' keys included.

Every key of a group has the group's token in its name. They go when all members have closed the group, or when it
has a notice, as then some may be dead. A process sees to that when it next makes a group, and not as it closes one:
by then the rank that hosts the store may have exited.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import uuid
from collections import deque
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from c10dplug.runtime.lifecycle.key_lists import ListingStore, delete_listed
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS, peek, root_of, set_default, table_in
from c10dplug.runtime.process.threads import call_bounded

HEALTHY = "healthy"  # A group's state until a notice replaces it.

_ARCHIVE = "c10dplug/notices/archive"  # The latest notices of deleted groups, for ranks that have yet to read them.
_ARCHIVED = 64
_ENDED = "c10dplug/ended/"
_DEBT = "c10dplug/debt"  # The members of the groups whose keys are yet to be listed.
_LISTED_PER_MEMBER = 1000  # Only the whole store can be listed, so in a large one several groups share a listing.
_TORCHS = dist.TCPStore, dist.FileStore, dist.HashStore
_TOKEN = re.compile("[0-9a-f]{32}")

_closed: deque[tuple[Hashable, str, int]] = deque(maxlen=4096)  # The store's address, the token and the size.
os.register_at_fork(after_in_child=_closed.clear)


def new_token() -> str:
    return uuid.uuid4().hex


def key_of(token: str, name: str = "state") -> str:
    """Name a group's key in the root store."""
    return f"c10dplug/{token}/{name}"


def base_for(store: Any, token: str, rank: int) -> Any:
    """Return the store in which a group puts its keys, under its token. The caller keeps it while a plugin uses it."""
    root = root_of(store)
    if _can_list(root) or not isinstance(root, _TORCHS):
        return store
    return ListingStore(root, token, key_of(token, f"keys/{rank}"))  # No prefix can be read back to delete a key.


def archived(root: Any, token: str) -> str:
    return str(table_in(peek(root, _ARCHIVE)).get(token, ""))


def address_of(store: Any) -> Hashable:
    """Tell stores apart without keeping one alive."""
    if isinstance(root := root_of(store), dist.TCPStore):
        return root.host, root.port
    return root.path if isinstance(root, dist.FileStore) else id(root)


def note_closed(address: Hashable, token: str, size: int = 1) -> None:
    """Note that one of `size` members has done with a group."""
    _closed.append((address, token, size))


def succeed(store: Any, token: str) -> None:
    """Take over a prefix that serves one group at a time. The last one's processes may have ended with no word."""
    if _can_list(root_of(store)):
        if earlier := peek(store, "holder"):
            note_closed(address_of(store), earlier)
        store.multi_set([f"{token}/holder", "holder"], ["", token])


def sweep(store: Any) -> None:
    """A large job's sweep goes on in the background."""
    address, groups = address_of(store), []
    for entry in _closed.copy():
        if entry[0] == address:
            with contextlib.suppress(ValueError):  # Another thread has taken it.
                _closed.remove(entry)
                groups.append(entry[1:])
    if groups:
        with contextlib.suppress(Exception):  # The store may be slow, gone, or unable to delete.
            call_bounded(lambda: _sweep(root_of(store), groups), STORE_SECONDS)


def _sweep(root: Any, groups: list[tuple[str, int]]) -> None:
    ended = [(token, size) for token, size in groups if _end(root, token, size)]
    if not _can_list(root):
        for token, size in ended:
            for rank in range(size):
                delete_listed(root, token, key_of(token, f"keys/{rank}"))
    elif ended:
        root.multi_set([_ENDED + token for token, _ in ended], [""] * len(ended))
        debt = root.add(_DEBT, sum(size for _, size in ended))
        if debt * _LISTED_PER_MEMBER >= root.num_keys():
            root.set(_DEBT, "0")
            _delete_ended(root)


def _end(root: Any, token: str, size: int) -> bool:
    """Say whether it falls to this process to delete the group's keys."""
    if not (state := peek(root, key_of(token))):
        return False
    if state != HEALTHY:
        set_default(root, _ARCHIVE, token, state, _ARCHIVED)
    elif size > 1 and root.add(key_of(token, "closed"), 1) < size:
        return False
    if not root.delete_key(key_of(token)):
        return False
    for name in "closed", "leavers", "confirmed":
        root.delete_key(key_of(token, name))
    return True


def _delete_ended(root: Any) -> None:
    keys = root.list_keys()
    tokens = {key.removeprefix(_ENDED) for key in keys if key.startswith(_ENDED)}
    for key in sorted(keys, key=lambda key: key.startswith(_ENDED)):  # The marks last, in case this process dies.
        if token := next(filter(tokens.__contains__, _TOKEN.findall(key)), None):
            if key.endswith("/holder") and peek(root, holder := key.replace(f"{token}/", "")) == token:
                root.delete_key(holder)
            root.delete_key(key)


def _can_list(root: Any) -> bool:
    """Older releases of torch cannot, nor can a store in Python that has no such method of its own."""
    if isinstance(root, _TORCHS):
        return hasattr(root, "list_keys")
    return inspect.isfunction(getattr(type(root), "list_keys", None))
