"""What ``--share-device`` puts into the environment of each rank."""

from __future__ import annotations

import contextlib

from c10dplug.discovery import parse_backend
from c10dplug.errors import PluginError
from c10dplug.loading import catalog

# Ranks with host ids of their own talk over NCCL's network transport, for which it would pick the best real network.
_NCCL_ON_LOOPBACK = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}


def sharing_variables(backend: str, device: str, one_host: bool) -> dict[str, str]:
    """Return the variables of a backend string, with ``{rank}`` still in their values.

    A backend that is no plugin declares none. It gets those of the plugins for its device, which may wrap its library.
    """
    names = [name for named_device, name in parse_backend(backend) if named_device in (None, device)]
    variables: dict[str, str] = {}
    for name in names if set(names) <= set(catalog.names()) else catalog.names():
        with contextlib.suppress(PluginError):  # It serves another device, or is broken and not the one to run.
            variables = {**(catalog.load(name).variant(device).info.sharing_variables or {}), **variables}
    return variables | _NCCL_ON_LOOPBACK if one_host and "NCCL_HOSTID" in variables else variables
