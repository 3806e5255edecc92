"""Measures the suite on faults that nobody chose: ``tox -e mutation``. See docs/reference/coverage.md."""
