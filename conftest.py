import contextlib

import pytest


@pytest.fixture(scope="session")
def launcher():
    from c10dplug_conformance.pool.local import LocalLauncher

    with contextlib.closing(LocalLauncher()) as launcher:
        yield launcher


@pytest.fixture
def hosts():
    from hosts import Unavailable, two_hosts

    try:
        with two_hosts() as prefixes:
            yield prefixes
    except Unavailable as error:
        pytest.skip(str(error))
