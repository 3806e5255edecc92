"""Time collectives on any backends, interleaved in one run, and check their results."""
