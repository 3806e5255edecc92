"""Stands in for a vendor's collective library. It knows nothing of c10dplug."""

from c10dplug_sim.library.comm import Comm

__all__ = ["Comm"]
