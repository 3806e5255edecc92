"""What happens when a group fails, before its calls raise: the flight recorder's dump and the abort hooks."""

from __future__ import annotations

import logging
import os
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path

from c10dplug.runtime.health import Failure, Health, Kind
from c10dplug.runtime.lifecycle.board import Seat
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.process.threads import has_ended, pool, run_logged
from c10dplug.runtime.recorder import recorder, trace

LOOK_SECONDS = 1.0  # How often a rank with nothing pending looks for a peer's failure.
_LINGER_SECONDS = 2 * LOOK_SECONDS
_PATIENCE_SECONDS = 2.0
_SWITCHES = "TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"
_PREFIXES = "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
_BOOLEANS = dict.fromkeys(("1", "y", "yes", "t", "true"), True) | dict.fromkeys(("0", "n", "no", "f", "false"), False)

_log = logging.getLogger("c10dplug")
_writing = threading.Lock()


class PostMortem:
    def __init__(self, health: Health) -> None:
        """Reads torch's variables, so make it before the plugin, which may change them for its own library."""
        self._health = health
        self.abort_hooks: dict[int, Callable[[], object]] = {}
        (switch, value), (_, prefix) = recorder.setting(*_SWITCHES), recorder.setting(*_PREFIXES)
        if switch and value.lower() not in _BOOLEANS:
            raise ValueError(f"{switch} must be 1 or 0, not {value!r}")
        self._dumps = bool(recorder.buffer().maxlen) and _BOOLEANS.get(value.lower(), True)
        #: Whether ranks with nothing pending dump too. That costs requests to the store, so it has to be asked for.
        self.wants_every_rank = self._dumps and bool(switch or prefix)
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self._path = Path(os.path.expanduser(f"{prefix or f'{cache}/torch/comm_lib_trace_rank_'}{health.rank}"))
        self._peers_have_dumped = 0.0
        self._over = threading.Event()

    def attend(self, seat: Seat) -> None:
        """Call it before anything else listens, so that the calls in progress are still on their stacks."""
        self._health.before_errors = self._await_end
        self._health.listen(self._on_failure)
        if self.wants_every_rank:  # The analyser wants the files of ranks outside the failed group too.
            seat.on_failure_elsewhere = lambda: pool.run_surely(self._dump)
            seat.board.poll(STORE_SECONDS)  # To tell later failures from those of earlier runs.

    def _on_failure(self, failure: Failure) -> None:
        dumps = self._dumps and not failure.deliberate  # The file may hold the evidence of a real failure.
        if dumps and self.wants_every_rank and failure.kind is not Kind.REMOTE_ERROR:
            self._peers_have_dumped = time.monotonic() + _PATIENCE_SECONDS + _LINGER_SECONDS  # At the latest.
        try:
            if dumps or self.abort_hooks:  # A file system or a hook that is stuck is left behind.
                has_ended(pool.submit(lambda: self._run(dumps), surely=True), _PATIENCE_SECONDS)
        finally:
            self._peers_have_dumped = min(self._peers_have_dumped, time.monotonic() + _LINGER_SECONDS)
            self._over.set()

    def _await_end(self) -> None:
        if not self._over.wait(_PATIENCE_SECONDS):
            self._over.set()

    def let_peers_dump(self) -> None:
        """When this process ends, the launcher ends the others, and the store may go with it."""
        time.sleep(max(0.0, self._peers_have_dumped - time.monotonic()))

    def _run(self, dumps: bool) -> None:
        if dumps:
            self._dump()
        self._health.excused = threading.get_ident()
        for hook in list(self.abort_hooks.values()):
            run_logged(hook)
        self._health.excused = 0

    def _dump(self) -> None:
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
