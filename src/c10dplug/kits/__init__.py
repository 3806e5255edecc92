"""Bases for communicators."""

from c10dplug.kits.native import NativeCommunicator

__all__ = ["NativeCommunicator"]
