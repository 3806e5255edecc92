"""Makes every plugin unable to create a group once the process has aborted one."""

from c10dplug.runtime.group import Group
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug_faults.model import around

_aborted = []
around(Closing, "abort")(lambda good, self: _aborted.append(self) or good(self))
around(Group, "__init__")(lambda good, *args, **more: 1 / 0 if _aborted else good(*args, **more))
