import pytest

from cluster import Cluster, set_up_open_mpi, start_slurm, unpack_debian_packages


def pytest_addoption(parser):
    parser.addoption("--backend", default="plug-hybrid", help="the backend to judge across hosts")
    parser.addoption("--cases", metavar="EXPR", help="judge only these cases, as with -k of `c10dplug conform`")


@pytest.fixture
def backend(request):
    return request.config.getoption("--backend")


@pytest.fixture(scope="session")
def overlay(tmp_path_factory):
    return unpack_debian_packages(tmp_path_factory.mktemp("debian"))


@pytest.fixture
def cluster(tmp_path_factory):
    with Cluster(3, shared=[tmp_path_factory.getbasetemp()]) as cluster:
        yield cluster


@pytest.fixture
def open_mpi(tmp_path_factory, overlay):
    with Cluster(3, shared=[tmp_path_factory.getbasetemp()], overlay=overlay) as cluster:
        set_up_open_mpi(cluster)
        yield cluster


@pytest.fixture
def slurm(open_mpi):
    start_slurm(open_mpi)
    return open_mpi
