"""torch's symmetric memory, from a plugin's two hooks."""
