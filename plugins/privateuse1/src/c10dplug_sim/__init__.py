"""A simulated PrivateUse1 device, ``sim``, and its distributed backend, ``simccl``. Importing this changes nothing."""

from c10dplug_sim.device import register_device

__all__ = ["register_device"]
