"""Bundled observers. `C10DPLUG_OBSERVERS` turns them on by name."""
