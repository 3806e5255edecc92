"""Reconfiguring and shrinking."""

from __future__ import annotations

import sys
from typing import Any

from c10dplug.runtime.group import Group
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug.runtime.lifecycle.membership import Membership
from c10dplug_faults.model import around, fault

_SINCE = 2, 14


@fault("ELASTIC-1", since=_SINCE)
def order_of_handles_ignored() -> None:
    """A list of handles is treated as a set."""
    around(Membership, "read")(lambda good, self, handles: sorted(good(self, handles)))


@fault("ELASTIC-2[stopped]", "ELASTIC-5[default-stopped-default]", since=_SINCE)
def closing_waits_for_the_dead() -> None:
    """The old communicator closes only together with all its peers."""
    groups: dict[Closing, Group] = {}
    around(Group, "__init__")(lambda good, self, *args: good(self, *args) or groups.update({self.closing: self}))

    @around(Closing, "retire")
    def retire(good: Any, self: Closing, reason: str) -> None:
        if (group := groups[self]).info.communicator is not object:
            group.issue(group.requests.barrier(), False)
        good(self, reason)


@fault("ELASTIC-3", since=_SINCE)
def uuid_can_be_reused() -> None:
    """Any uuid is accepted."""
    around(Membership, "_claim")(lambda good, self, *args: self._context.store.clone())


@fault("ELASTIC-6[reconfigure]", since=_SINCE)
def cpp_sees_the_first_size() -> None:
    """The size changes for Python's callers alone."""
    from c10dplug.bridge.elastic.group import ElasticGroup

    first: dict[ElasticGroup, int] = {}

    @around(ElasticGroup, "getSize")
    def size(good: Any, self: ElasticGroup) -> int:
        stale = first.setdefault(self, good(self))
        return stale if sys._getframe(2).f_code.co_name == "_engine_run_backward" else good(self)
