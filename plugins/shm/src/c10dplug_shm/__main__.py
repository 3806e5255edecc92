"""``python -m c10dplug_shm`` builds the native core in place."""

from c10dplug_shm.build import main

main()
