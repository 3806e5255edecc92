"""Importing this module registers the device ``sim``."""

from c10dplug_sim.device import register_device

register_device()
