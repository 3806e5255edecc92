import contextlib

import pytest


@pytest.fixture(scope="session")
def launcher():
    from c10dplug_conformance.pool.local import LocalLauncher

    with contextlib.closing(LocalLauncher()) as launcher:
        yield launcher
