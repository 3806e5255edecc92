"""Makes every plugin crash when the process aborts its second group."""

import os

from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug_faults.model import around

_aborted = set()


@around(Closing, "abort")
def _abort(good, self):
    _aborted.add(self)
    return os.abort() if len(_aborted) > 1 else good(self)
