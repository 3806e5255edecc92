"""Every patch of torch, from the patches.py of each folder. Each leaves the groups of other backends to the stock code.

Those modules hold only names. After a change to one, run ``python docs/make_reference.py``.
"""

from __future__ import annotations

from c10dplug.bridge import applying, patches, version
from c10dplug.bridge.common import patches as common
from c10dplug.bridge.elastic import patches as elastic
from c10dplug.bridge.patching import When
from c10dplug.bridge.symmetric import patches as symmetric
from c10dplug.bridge.torch213 import patches as torch213
from c10dplug.bridge.torch214 import patches as torch214

#: Rows are applied in order, so of two with one target the later wraps the earlier.
PATCHES = tuple(row for part in (patches, common, torch213, torch214, elastic, symmetric) for row in part.PATCHES)

#: What the rest of the bridge reads only once a group is made or used. What it reads on import shows by itself.
NEEDS = common.NEEDS + (torch214.NEEDS + elastic.NEEDS if version.HAS_PYTHON_BACKEND else torch213.NEEDS)


def check_for_groups() -> None:
    """Raise Mismatch with every name that a group needs and torch lacks."""
    applying.check(PATCHES, When.FIRST_GROUP, needs=NEEDS)
