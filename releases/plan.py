"""What is run."""

#: The Python for each torch. The oldest of each go together, and so do the newest.
PYTHONS = {
    "2.8": "3.10",
    "2.9": "3.10",
    "2.10": "3.13",
    "2.11": "3.14",
    "2.12": "3.12",
    "2.13": "3.11",
    "2.14": "3.12",
    "2.15": "3.13",
    "2.16": "3.14",
}

#: The tests of the bridge, of its patches, and of what else depends on the release of torch or of Python.
CORE = (
    "tests/test_changed_torch.py",
    "tests/test_discovery.py",
    "tests/test_elastic.py",
    "tests/test_examples.py",
    "tests/test_frames.py",
    "tests/test_functional.py",
    "tests/test_in_flight.py",
    "tests/test_other_groups.py",
    "tests/test_overloads.py",
    "tests/test_patches.py",
    "tests/test_replace.py",
    "tests/test_signals.py",
    "tests/test_tools.py",
    "plugins/gloo/tests/test_gloo.py",
)

BACKENDS = ("plug-gloo", "plug-shm")
RANKS = 2
