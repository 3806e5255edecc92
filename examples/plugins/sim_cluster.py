from c10dplug import register_plugin
from c10dplug.kits import TwoLevelPlugin

register_plugin("sim-cluster", TwoLevelPlugin(within="simccl", between="plug-gloo"))
