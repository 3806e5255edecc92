"""A switch that delivers every frame late, for kernels without netem. Usage: relay.py SECONDS PORT=MAC..."""

from __future__ import annotations

import contextlib
import select
import socket
import sys
import time
from collections import deque

_SOL_PACKET, _PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING, _SO_RCVBUFFORCE, _EVERY_PROTOCOL = 263, 15, 23, 33, 3
#: Behind the header that describes offloaded checksums and segments.
_DESTINATION = slice(10, 16)


def _open(port: str) -> socket.socket:
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    end.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    end.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    end.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**26)
    end.bind((port, _EVERY_PROTOCOL))
    return end


def main(seconds: float, ports: dict[str, str]) -> None:
    ends = {bytes.fromhex(mac.replace(":", "")): _open(port) for port, mac in ports.items()}
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    print("ready", flush=True)
    while True:
        patience = max(0, held[0][0] - time.monotonic()) if held else None
        for source in select.select(list(ends.values()), [], [], patience)[0]:
            frame = source.recv(2**17)
            known = ends.get(frame[_DESTINATION])
            for end in [known] if known else [end for end in ends.values() if end is not source]:
                held.append((time.monotonic() + seconds, end, frame))
        while held and held[0][0] <= time.monotonic():
            _, end, frame = held.popleft()
            with contextlib.suppress(OSError):  # A switch drops what a port does not take.
                end.send(frame)


if __name__ == "__main__":
    main(float(sys.argv[1]), dict(word.split("=") for word in sys.argv[2:]))
