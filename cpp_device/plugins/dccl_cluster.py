"""The backend ``dccl-cluster``: the demo device's library, which serves one host, with Gloo between hosts."""

import dccl_library  # noqa: F401
from c10dplug import register_plugin
from c10dplug.kits import TwoLevelPlugin

register_plugin("dccl-cluster", TwoLevelPlugin(within="dccl-library", between="plug-gloo"))
