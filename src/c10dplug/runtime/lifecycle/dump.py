"""The flight recorder's dump and the abort hooks, which come before the calls of a failed group raise."""

from __future__ import annotations

import logging
import os
import pickle
import threading
import time
from pathlib import Path

from c10dplug.runtime.health import Failure, Health, Kind
from c10dplug.runtime.lifecycle.notices import Notices
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.process.threads import run_bounded, run_logged, wait_until
from c10dplug.runtime.process.variables import flag, setting
from c10dplug.runtime.recorder import recorder, trace

IDLE_POLL_SECONDS = 1.0  # How often a rank with nothing pending looks for a peer's failure.
_LINGER_SECONDS = 2 * IDLE_POLL_SECONDS
_PATIENCE_SECONDS = 2.0

_log = logging.getLogger("c10dplug")
_writing = threading.Lock()


class Dump:
    def __init__(self, health: Health) -> None:
        """Reads torch's variables, so make it before the plugin, which may change them for its own library."""
        switch = flag("TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT")
        _, prefix = setting("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        self._health, self._is_on = health, bool(recorder.buffer().maxlen) and switch is not False
        # Whether ranks with nothing pending dump too. That costs requests to the store, so it has to be asked for.
        self._wants_every_rank = self._is_on and bool(switch or prefix)
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self._path = Path(os.path.expanduser(f"{prefix or f'{cache}/torch/comm_lib_trace_rank_'}{health.rank}"))
        self._peers_have_dumped, self._is_over = 0.0, False

    def listen(self, notices: Notices) -> None:
        """Call it before anything else listens, so that the calls in progress are still on their stacks."""
        self._health.before_telling(self._await_end)
        self._health.listen(self._on_failure)
        if self._wants_every_rank:  # The analyser wants the files of ranks outside the failed group too.
            notices.outside_listeners.append(self._write)
            notices.poll(STORE_SECONDS)  # To tell later failures from those of earlier runs.

    def _on_failure(self, failure: Failure) -> None:
        writes = self._is_on and not failure.deliberate  # The file may hold the evidence of a real failure.

        def write_and_run_hooks() -> None:
            if writes:
                run_logged(self._write)
            self._health.run_abort_hooks()

        if writes and self._wants_every_rank and failure.kind is not Kind.REMOTE_ERROR:
            self._peers_have_dumped = time.monotonic() + _PATIENCE_SECONDS + _LINGER_SECONDS  # At the latest.
        try:
            if writes or self._health.abort_hooks:  # A file system or a hook that is stuck is left behind.
                run_bounded(write_and_run_hooks, _PATIENCE_SECONDS)
        finally:
            self._peers_have_dumped = min(self._peers_have_dumped, time.monotonic() + _LINGER_SECONDS)
            self._is_over = True

    def _await_end(self) -> None:
        wait_until(lambda: self._is_over, _PATIENCE_SECONDS)
        self._is_over = True

    def let_peers_dump(self) -> None:
        """When this process ends, the launcher ends the others, and the store may go with it."""
        time.sleep(max(0.0, self._peers_have_dumped - time.monotonic()))

    def _write(self) -> None:
        path = self._path
        # The analyser reads every file whose name has the prefix, so this one's does not.
        partial = path.with_name(f".c10dplug-{os.getpid()}-{self._health.rank}.partial")
        try:
            with _writing:
                content = pickle.dumps(trace.snapshot(aligned=True))
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    partial.write_bytes(content)
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            _log.warning("%s: the flight recorder cannot be written to %s: %s", self._health.backend, path, error)
        else:
            _log.info("%s: the flight recorder is in %s", self._health.backend, path)
