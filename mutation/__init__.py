"""Measures the suite on faults that nobody chose: ``tox -e mutation``. docs/conformance.md has the method."""
