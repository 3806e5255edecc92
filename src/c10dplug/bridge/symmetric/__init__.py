"""torch's symmetric memory, on the device types that a plugin serves."""
