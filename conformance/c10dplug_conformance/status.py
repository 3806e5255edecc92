"""The exit statuses of every ``c10dplug`` command. Scripts rely on the numbers."""

import enum


class ExitStatus(enum.IntEnum):
    OK = 0
    #: A nonconformant backend, a regression between reports, or a benchmark that failed or gave wrong results.
    FAILED = 1
    USAGE_ERROR = 2
    #: The suite reached no verdict. That includes an interrupted run, which still writes its report.
    INCOMPLETE = 3
    #: A benchmark was stopped by a signal.
    INTERRUPTED = 130
