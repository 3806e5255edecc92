"""torch 2.8 to 2.13, where Python has to replace the whole ProcessGroup."""
