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
import time
import uuid
import weakref
from collections import deque
from collections.abc import Hashable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from c10dplug.runtime.lifecycle.key_lists import ListingStore, delete_listed
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS, own_client, peek, root_of, set_default, table_in
from c10dplug.runtime.process.threads import call_bounded

HEALTHY = "healthy"  # A group's state until a notice replaces it.
KEPT_UNTIL = "kept-until"  # The time of day until which a rank needs the keys of a group that has a notice.

_ARCHIVE = "c10dplug/notices/archive"  # The latest notices of deleted groups, for ranks that have yet to read them.
_ARCHIVED = 64
_ENDED = "c10dplug/ended/"
_DEBT = "c10dplug/debt"  # The members of the groups whose keys are yet to be listed.
_LISTED_PER_MEMBER = 1000  # Only the whole store can be listed, so in a large one several groups share a listing.
_CLIENTS_KEPT = 8
_TORCHS = dist.TCPStore, dist.FileStore, dist.HashStore
_TOKEN = re.compile("[0-9a-f]{32}")

# The store's address, the token, the size, and how many members have to close the group.
_closed: deque[tuple[Hashable, str, int, int]] = deque(maxlen=4096)
# By root store and token. Without a listing, only a group's own store reaches its holder, since no prefix can be read
# back. An entry goes with the root's Python object, so it keeps no port or file open.
_prefixes = weakref.WeakKeyDictionary[Any, dict[str, Any]]()
# The servers that the program has come back to with a new client. It may drop that too, so groups get their own.
_revisited: set[Hashable] = set()
_own_clients: dict[str, Any] = {}
os.register_at_fork(after_in_child=_closed.clear)


def new_token() -> str:
    return uuid.uuid4().hex


def key_of(token: str, name: str = "state") -> str:
    """Name a group's key in the root store."""
    return f"c10dplug/{token}/{name}"


def note_prefix(store: Any, token: str, timeout: timedelta) -> None:
    """Keep a way to the holder of a group that may have one."""
    if _needs_lists(root := root_of(store)):
        prefix = dist.PrefixStore("c10dplug", store)
        if address_of(root) in _revisited:
            with contextlib.suppress(RuntimeError):  # The group's next request reports a store that is lost.
                _own_clients[token] = own_client(prefix, timeout)
        else:
            _prefixes.setdefault(root, {})[token] = prefix


def findable(store: Any, token: str, rank: int) -> Any:
    """Return a store in which a sweep finds the keys with `token` in their names. The caller has to keep it."""
    root = root_of(store)
    return ListingStore(root, token, key_of(token, f"keys/{rank}")) if _needs_lists(root) else store


def archived(root: Any, token: str) -> str:
    return str(table_in(peek(root, _ARCHIVE)).get(token, ""))


def address_of(store: Any) -> Hashable:
    """Tell stores apart without keeping one alive."""
    if isinstance(root := root_of(store), dist.TCPStore):
        return root.host, root.port
    return root.path if isinstance(root, dist.FileStore) else id(root)


def note_closed(address: Hashable, token: str, size: int) -> None:
    """Note that one of `size` members has done with a group."""
    _closed.append((address, token, size, size))


def note_abandoned(store: Any, token: str, size: int) -> None:
    """Note a group that no member will close."""
    _closed.append((address_of(store), token, size, 1))


def succeed(store: Any, token: str, size: int) -> None:
    """Take over a prefix that serves one group at a time. The last one's processes may have ended with no word."""
    if (can_list := _can_list(root := root_of(store))) or _needs_lists(root):
        if earlier := peek(store, "holder"):
            note_abandoned(store, earlier, size)
        keys = [f"{token}/holder", "holder"] if can_list else ["holder"]  # The first shows a listing the prefix.
        store.multi_set(keys, [token] * len(keys))


def sweep(store: Any) -> None:
    """A large job's sweep goes on in the background."""
    address, groups = address_of(store), []
    for entry in _closed.copy():
        if entry[0] == address:
            with contextlib.suppress(ValueError):  # Another thread has taken it.
                _closed.remove(entry)
                groups.append(entry[1:])
    for _, token, _, _ in list(_closed)[:-_CLIENTS_KEPT]:  # The program may never come back to those servers.
        _own_clients.pop(token, None)
    if groups:
        if isinstance(root := root_of(store), dist.TCPStore) and root not in _prefixes:
            _revisited.add(address)
        with contextlib.suppress(Exception):  # The store may be slow, gone, or unable to delete.
            call_bounded(lambda: _sweep(root, groups), STORE_SECONDS)


def _sweep(root: Any, groups: list[tuple[str, int, int]]) -> None:
    ended, prefixes = [], {}
    for token, size, closers in groups:
        state = peek(root, key_of(token))
        if state not in ("", HEALTHY) and _is_kept(root, token):
            _closed.append((address_of(root), token, size, closers))
            continue
        prefixes[token] = _take_prefix(token)
        if state and _end(root, token, state, closers):
            ended.append((token, size))
    if not _can_list(root):
        for token, size in ended:
            if (prefix := prefixes[token]) is not None and peek(prefix, holder := f"{size}/holder") == token:
                prefix.delete_key(holder)
            for rank in range(size):
                delete_listed(root, token, key_of(token, f"keys/{rank}"))
    elif ended:
        root.multi_set([_ENDED + token for token, _ in ended], [""] * len(ended))
        debt = root.add(_DEBT, sum(size for _, size in ended))
        if debt * _LISTED_PER_MEMBER >= root.num_keys():
            root.set(_DEBT, "0")
            _delete_ended(root)


def _take_prefix(token: str) -> Any:
    for reference in _prefixes.keyrefs():
        if (root := reference()) is not None and (prefix := _prefixes[root].pop(token, None)) is not None:
            return prefix
    return _own_clients.pop(token, None)


def _is_kept(root: Any, token: str) -> bool:
    with contextlib.suppress(ValueError):
        return time.time() < float(peek(root, key_of(token, KEPT_UNTIL)))
    return False


def _end(root: Any, token: str, state: str, closers: int) -> bool:
    """Say whether it falls to this process to delete the group's keys."""
    if state != HEALTHY:
        set_default(root, _ARCHIVE, token, state, _ARCHIVED)
    elif closers > 1 and root.add(key_of(token, "closed"), 1) < closers:
        if not peek(root, key_of(token)):  # Another rank has ended it meanwhile, and may have missed this key.
            root.delete_key(key_of(token, "closed"))
        return False
    if not root.delete_key(key_of(token)):
        return False
    for name in "closed", "leavers", "confirmations", KEPT_UNTIL:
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


def _needs_lists(root: Any) -> bool:
    return isinstance(root, _TORCHS) and not _can_list(root)


def _can_list(root: Any) -> bool:
    """Older releases of torch cannot, nor can a store in Python that has no such method of its own."""
    if isinstance(root, _TORCHS):
        return hasattr(root, "list_keys")
    return inspect.isfunction(getattr(type(root), "list_keys", None))
