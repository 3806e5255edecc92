"""``plug-hybrid``: CPU tensors through shared memory within a host, and over Gloo between hosts."""

from c10dplug.kits import TwoLevelPlugin

plugin = TwoLevelPlugin(within="plug-shm", between="plug-gloo")
