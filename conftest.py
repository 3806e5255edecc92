import contextlib
import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Runs of the suite note their failures there. The stand-in takes a minute to build, so it stays where it is."""
    built = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "c10dplug/stand-in")
    built.mkdir(parents=True, exist_ok=True)
    (own := tmp_path_factory.mktemp("cache") / "c10dplug").mkdir()
    (own / "stand-in").symlink_to(built)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(own.parent))
        yield


@pytest.fixture(scope="session")
def launcher():
    from c10dplug_conformance.pool.local import LocalLauncher
    from c10dplug_conformance.pool.processes import ONE_THREAD
    from demo import PYTHONPATH

    with contextlib.closing(LocalLauncher(variables=ONE_THREAD | {"PYTHONPATH": PYTHONPATH})) as launcher:
        yield launcher


@pytest.fixture
def hosts():
    from hosts import Unavailable, two_hosts

    try:
        with two_hosts() as prefixes:
            yield prefixes
    except Unavailable as error:
        pytest.skip(str(error))
