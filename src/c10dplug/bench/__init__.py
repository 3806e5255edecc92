"""Time collectives and the calls of training on any backends, interleaved in one run, and check their results."""
