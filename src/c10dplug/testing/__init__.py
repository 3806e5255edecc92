"""For a vendor's own pytest: run a function on several ranks, and the suite's cases as tests.

This is no pytest plugin, so it does nothing until a test module imports it.
"""

from c10dplug.testing.cases import conformance_tests
from c10dplug.testing.ranks import init_method, run_ranks

__all__ = ["conformance_tests", "init_method", "run_ranks"]
