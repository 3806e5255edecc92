"""Every member of Backend, ProcessGroup and Work in the installed torch, beside stock Gloo.

The collectives are in test_overloads.py. A release that adds a member, or a type of parameter, fails here.
"""

import dataclasses
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import c10dplug_gloo
from c10dplug import PluginError, hookimpl, register_plugin
from c10dplug.bridge.common.calls import Calls
from c10dplug.bridge.version import HOLDER_FORWARDS_ALL
from ranks import run_ranks

CPU = torch.device("cpu")
VALUES = {
    r"timedelta": lambda: timedelta(seconds=30),
    r"^(collections.abc.Sequence|list)\[.*(int|Int)": lambda: [0],
    r"^(collections.abc.)?Callable|^object$": lambda: lambda *_: None,
    r"^(typing.SupportsInt|int)": lambda: 1,
    r"^bool$": lambda: False,
    r"^str": lambda: "name",
    r"^torch.device": lambda: CPU,
    r"^torch.dtype": lambda: torch.float32,
    r"Store$": dist.HashStore,
    r"BackendType$": lambda: dist.ProcessGroup.BackendType.CUSTOM,
    r"Backend(::|\.)Options": lambda: c10d.Backend.Options("name"),
    r"ReconfigureOptions$": lambda: c10d.ReconfigureOptions(),
}
#: What stock Gloo does and a plugin refuses, with an error that says so. docs/reference/torch.md lists them.
UNCLAIMED = {"merge", "merge_remote_group", "get_reconfigure_handle"}
#: From torch 2.16 a work is wrapped in one of C++, which does not pass these on.
WRAPPED = {"timeout", "_get_sequence_number"} if HOLDER_FORWARDS_ALL else set()
#: torch calls these on a group that it is putting together.
ASSEMBLY = {"_register_backend", "_set_default_backend", "_backend_id", "unbox"}


def members(cls):
    for name, member in vars(cls).items():
        is_collective = name in vars(Calls) and name != "monitored_barrier"
        is_member = isinstance(member, property) or (callable(getattr(cls, name)) and not isinstance(member, type))
        if is_member and not (is_collective or name in ASSEMBLY or re.match("__|_pybind", name)):
            yield name


def parameters(cls, name):
    """Return the name and type of each parameter that has no default."""
    listed = re.search(rf"^{name}\(self: [\w.:]+(.*)\) -> ", getattr(cls, name).__doc__, re.MULTILINE)[1]
    parts = re.split(r", (\w+): ", listed.replace(", *", ""))[1:]
    return [(parameter, kind) for parameter, kind in zip(parts[::2], parts[1::2], strict=True) if " = " not in kind]


def use(cls, instance, name, by_keyword):
    if isinstance(vars(cls)[name], property):
        return getattr(instance, name)
    values = {}
    for parameter, kind in parameters(cls, name):
        makers = [make for pattern, make in VALUES.items() if re.search(pattern, kind)]
        assert makers, f"add a value for {kind}, which {name} takes"
        values[parameter] = makers[0]()
    if name == "allocate_tensor" or (by_keyword and "arg0" not in values):
        return getattr(instance, name)(**values)
    return getattr(instance, name)(*values.values())


def outcome(backend, cls, name, by_keyword):
    instance = group = dist.new_group(backend=backend)
    if cls is c10d.Backend:
        instance = group._get_backend(CPU)
    elif cls is c10d.Work:
        (instance := dist.all_reduce(torch.ones(1), group=group, async_op=True)).wait()
    try:
        if name == "_end_coalescing":
            use(cls, instance, "_start_coalescing", by_keyword)
        use(cls, instance, name, by_keyword)
    except (RuntimeError, TypeError, AttributeError, ValueError) as error:
        return error
    finally:
        dist.destroy_process_group(group)
    return None


def _walk(rank, class_name):
    cls, problems, walked = getattr(c10d, class_name), [], 0
    for name in members(cls):
        for by_keyword in False, True:
            ours, stock = (outcome(backend, cls, name, by_keyword) for backend in ("plug-shm", "gloo"))
            walked += 1
            if ours is None or (type(ours) is type(stock) and not isinstance(ours, RecursionError)):
                continue
            is_refusal = isinstance(ours, RuntimeError) and not isinstance(ours, RecursionError)
            if not is_refusal or (stock is None and not (name in UNCLAIMED | WRAPPED and "support" in str(ours))):
                problems.append(f"{name}: {ours!r:.150}, and on Gloo {stock!r:.80}")
    assert walked > 20
    assert not problems, "\n".join(dict.fromkeys(problems))


@pytest.mark.parametrize("class_name", ["ProcessGroup", "Backend", "Work"])
@pytest.mark.filterwarnings("ignore")  # Many members are deprecated.
def test_no_member_recurses_crashes_or_refuses_what_gloo_takes(class_name):
    run_ranks(_walk, class_name, size=1, backend="gloo")


def _clashing_export(rank, name):
    class Plugin:
        @hookimpl
        def describe_backend(self):
            return dataclasses.replace(c10dplug_gloo.describe_backend(), exports=("suspend", "extra", name))

    register_plugin("clashing", Plugin())
    before = dist.destroy_process_group
    with pytest.raises(PluginError, match=f"'clashing'.*exports lists '{name}', which"):
        dist.init_process_group("clashing", store=dist.HashStore(), rank=0, world_size=2)  # It waits for no peer.
    assert dist.destroy_process_group is before


@pytest.mark.parametrize("name", ["shrink", "register_abort_hook", "allreduce"])
def test_an_export_may_not_take_the_name_of_a_method(name):
    run_ranks(_clashing_export, name, size=1, backend=None)
