"""The simulated transfer engines: threads that work through queues while the caller goes on."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence

import torch


class Request:
    """A transfer that has been posted."""

    def __init__(self, transfer: Callable[[], None]) -> None:
        self._transfers = [transfer]
        self._done = threading.Event()
        self._error: str | None = None

    def run(self) -> None:
        try:
            with torch.inference_mode():  # As hardware does, it writes to any tensor and leaves autograd out.
                self._transfers.pop()()  # Popped, so that the buffers are let go before anyone is woken.
        except Exception as error:
            self._error = f"{type(error).__name__}: {error}"  # Only the text: a traceback would hold the buffers.
        self._done.set()

    def join(self) -> None:
        self._done.wait()

    def wait(self) -> None:
        self.join()
        if self._error is not None:
            raise RuntimeError(self._error)


class Batch:
    """Requests that were posted together."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests

    def wait(self) -> None:
        for request in self._requests:  # An error must not come while another request still uses its buffers.
            request.join()
        for request in self._requests:
            request.wait()


class Engine:
    """Runs requests one at a time, in the order posted."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        # A daemon, because an executor's threads would hold up the exit of a process whose peer is gone.
        self._thread = threading.Thread(target=self._serve, name=f"simccl {name}", daemon=True)
        self._thread.start()

    def post(self, request: Request) -> None:
        self._queue.put(request)

    def stop(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while (request := self._queue.get()) is not None:
            request.run()
