"""A list of a group's keys, for a store that cannot list its own, such as those of torch 2.8."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from c10dplug.runtime.lifecycle.stores import peek

_LEAST_TO_PRUNE = 256


class ListingStore(dist.Store):
    """Forwards to a root store, and lists each key with `token` in its name under `list_key` before it is written.

    The list is in the store, since this process may be dead when the keys are to go. Whoever makes one has to keep
    it: C++ holds only its C++ half.
    """

    def __init__(self, root: Any, token: str, list_key: str) -> None:
        super().__init__()
        self.underlying_store, self._token, self._list_key = root, token, list_key
        self._listed: set[str] = set()
        self._most, self._lock = _LEAST_TO_PRUNE, threading.RLock()
        self._clones: list[ListingStore] = []
        self.set_timeout(root.timeout)

    @contextlib.contextmanager
    def _listing(self, *keys: str) -> Iterator[Any]:
        root = self.underlying_store
        with self._lock:
            if len(self._listed) > self._most:  # Some keys, such as a barrier's, come and go.
                self._listed = {key for key in self._listed if root.check([key])}
                self._most = max(2 * len(self._listed), _LEAST_TO_PRUNE)
                root.set(self._list_key, _lines(self._listed))
            if new := {key for key in keys if self._token in key} - self._listed:
                root.append(self._list_key, _lines(new))
                self._listed |= new
            yield root

    def set(self, key: str, value: Any) -> None:
        with self._listing(key) as root:
            root.set(key, value)

    def multi_set(self, keys: Sequence[str], values: Any) -> None:
        with self._listing(*keys) as root:
            root.multi_set(keys, values)

    def add(self, key: str, value: int) -> int:
        with self._listing(key) as root:
            return root.add(key, value)

    def append(self, key: str, value: Any) -> None:
        with self._listing(key) as root:
            root.append(key, value)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        with self._listing(key) as root:
            return root.compare_set(key, expected_value, desired_value)

    def get(self, key: str) -> bytes:
        if self.timeout != self.underlying_store.timeout:
            self.wait([key])
        return self.underlying_store.get(key)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self.underlying_store.multi_get(keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self.underlying_store.wait(keys, self.timeout if timeout is None else timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return self.underlying_store.check(keys)

    def delete_key(self, key: str) -> bool:
        return self.underlying_store.delete_key(key)

    def num_keys(self) -> int:
        return self.underlying_store.num_keys()

    deleteKey, getNumKeys = delete_key, num_keys  # The names that C++ looks for.

    def has_extended_api(self) -> bool:
        return self.underlying_store.has_extended_api()

    def clone(self) -> dist.Store:
        """A clone has a list of its own, which this one names."""
        with self._listing(list_key := f"{self._list_key}/{len(self._clones)}") as root:
            self._clones.append(clone := ListingStore(root.clone(), self._token, list_key))
            root.set(list_key, "")  # Or pruning would drop it.
        return clone


def delete_listed(root: Any, token: str, list_key: str) -> None:
    for line in peek(root, list_key).splitlines():
        with contextlib.suppress(ValueError, AttributeError):  # Anyone can write to the store.
            if (key := json.loads(line)).startswith(f"{list_key}/"):
                delete_listed(root, token, key)
            elif token in key:
                root.delete_key(key)
    root.delete_key(list_key)


def _lines(keys: Any) -> str:
    return "".join(json.dumps(key) + "\n" for key in keys)
