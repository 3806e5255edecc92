"""A warning on a rank fails its test, wherever it is raised."""

import socket
import threading
import warnings

import pytest

from ranks import run_ranks


def _warn(rank, where):
    if where == "call":
        warnings.warn("careless", stacklevel=1)
    elif where == "thread":
        (thread := threading.Thread(target=_warn, args=(rank, "call"))).start()
        thread.join()
    else:
        cycle = [socket.socket()]
        cycle.append(cycle)
    return where


@pytest.mark.parametrize(("where", "message"), [("call", "careless"), ("thread", "careless"), ("garbage", "unclosed")])
def test_warning_is_fatal(where, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        run_ranks(_warn, where, size=1, backend=None)


@pytest.mark.filterwarnings("ignore:careless")
def test_ranks_have_the_filters_of_the_test():
    assert run_ranks(_warn, "call", size=1, backend=None) == ["call"]
