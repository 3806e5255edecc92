"""Once this is imported, a repeated call takes the same path as a new one, which is where most faults are seeded."""

from c10dplug.bridge.common import repeats
from c10dplug_faults.model import disable

disable(repeats, "_learn")
