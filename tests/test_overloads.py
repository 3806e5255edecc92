"""A plugin's group takes every overload of ProcessGroup in the installed torch. Stock Gloo is the control."""

import itertools
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from c10dplug.bridge.version import RELEASE
from ranks import run_ranks

NO_COLLECTIVES = {"_end_coalescing", "reconfigure"}
MESSAGES = {"send", "recv", "recv_anysource"}
LONG = timedelta(seconds=30)


def overloads(cls=dist.ProcessGroup):
    """Yield the name and the (name, type, has a default) of the parameters, as the bindings' docstrings give them."""
    for name in sorted(set(dir(cls)) - NO_COLLECTIVES):
        text = getattr(cls, name).__doc__ or ""
        for listed in re.findall(rf"^(?:\d+\. )?{name}\(self: [\w.]+(.*)\) -> [\w.:]*Work$", text, re.MULTILINE):
            parts = re.split(r", (\w+): ", listed)[1:]
            yield name, [(p, t.partition(" = ")[0], " = " in t) for p, t in zip(parts[::2], parts[1::2], strict=True)]


def arguments(name, parameters, rank, root=1, timeout=LONG):
    """Make the arguments for one of two ranks, with other values than the defaults."""
    numbers = itertools.count(100 * rank, 10)
    # The Gloo of torch 2.8 sums in a reduce-scatter, whatever the op.
    op = dist.ReduceOp.SUM if "reduce_scatter" in name and RELEASE < (2, 13) else dist.ReduceOp.MAX

    def tensors(parameter, kind):
        output, depth = parameter.startswith("output"), len(re.findall(r"(?:list|Sequence)\[", kind))
        per_rank = bool(re.search("alltoall|all_to_all|" + ("gather" if output else "scatter"), name))
        flat = depth == 0 or re.search("(single|tensor)_coalesced", name)
        if per_rank and name in ("gather", "scatter") and rank != root:
            return []

        def tensor():
            return torch.arange(4.0 if per_rank and flat else 2.0) + next(numbers)

        if depth < 2:
            return [tensor() for _ in range(2 if per_rank and not flat else 1)] if depth else tensor()
        return [[tensor()], [tensor()]] if name == "allgather_coalesced" else [[tensor(), tensor()]]

    def value(parameter, kind):
        if "torch.Tensor" in kind:
            return tensors(parameter, kind)
        if parameter == "opts":
            options = getattr(c10d, kind.rpartition(".")[2])()
            for field, wanted in ("rootRank", root), ("reduceOp", op), ("timeout", timeout):
                if hasattr(options, field):
                    setattr(options, field, wanted)
            return options
        known = {"op": op, "root": root, "timeout": timeout, "tag": 7, "arg1": 7}
        known |= {"dstRank": 1 - rank, "srcRank": 1 - rank, "output_split_sizes": [2, 2], "input_split_sizes": [2, 2]}
        return known[parameter]

    return {parameter: value(parameter, kind) for parameter, kind, _ in parameters}


def spellings(parameters):
    """Yield the names to pass by position and by keyword, for each choice of the optional ones."""
    names = [name for name, _, _ in parameters]
    optional = [name for name, _, has_default in parameters if has_default]
    for count in range(len(optional) + 1):
        for omitted in itertools.combinations(optional, count):
            given = [name for name in names if name not in omitted]
            for cut in range(len(given) + 1):
                if given[:cut] == names[:cut] and "arg0" not in given[cut:] and "arg1" not in given[cut:]:
                    yield given[:cut], given[cut:]


def call(group, name, values, positional, keywords):
    return getattr(group, name)(*(values[each] for each in positional), **{each: values[each] for each in keywords})


def outcome(group, name, values, *spelling):
    rank = group.rank()
    if name in MESSAGES and rank == 1:
        tensor = torch.full((2,), 5.0)
        (group.recv if name == "send" else group.send)([tensor], 0, 7).wait()
        return tensor.tolist()
    call(group, name, values, *spelling).wait()
    if name == "reduce" and rank != (1 if {"root", "opts"} & {*spelling[0], *spelling[1]} else 0):
        return None  # Gloo leaves partial results there.
    return [leaf.tolist() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _every_spelling(rank, as_backend):
    world, stock, compared = dist.group.WORLD, dist.new_group(backend="gloo"), set()
    if as_backend:
        world, stock = (group._get_backend(torch.device("cpu")) for group in (world, stock))
    for name, parameters in overloads(c10d.Backend if as_backend else dist.ProcessGroup):
        for spelling in spellings(parameters):
            root = 1 if {"root", "opts"} & {*spelling[0], *spelling[1]} else 0
            ours = outcome(world, name, arguments(name, parameters, rank, root), *spelling)
            if name in ("gather", "scatter") and "root" in spelling[0] + spelling[1] and RELEASE < (2, 13):
                continue  # The Gloo of torch 2.8 refuses this overload on every rank but the root.
            try:
                theirs = outcome(stock, name, arguments(name, parameters, rank, root), *spelling)
            except RuntimeError as error:
                assert re.search("does not support|not supported|unsupported", str(error)), (name, spelling)
            else:
                assert ours == theirs, (name, spelling, ours, theirs)
                compared.add(name)
    return compared


@pytest.mark.parametrize("as_backend", [False, True])
def test_every_spelling_gives_what_gloo_gives(as_backend):
    for compared in run_ranks(_every_spelling, as_backend):
        assert compared >= {"allreduce", "broadcast", "reduce", "allgather", "gather", "scatter", "barrier", *MESSAGES}


def _timeouts(rank):
    short = timedelta(seconds=0.5)
    cases = [
        (dist.new_group(), name, parameters, timeout, by_keyword)
        for name, parameters in overloads()
        if parameters[-1][0] == "timeout"
        for timeout, by_keyword in ((short, True), (short, False), (0.5, True))
    ]
    dist.barrier()
    works, start = [], time.monotonic()
    for group, name, parameters, timeout, by_keyword in cases if rank == 0 else ():
        values = arguments(name, parameters, rank, int(name in ("broadcast", "scatter")), timeout)
        names = list(values)
        works.append(call(group, name, values, *((names[:-1], names[-1:]) if by_keyword else (names, []))))
    for work in works:
        with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout"):
            work.wait()
    assert time.monotonic() - start < 30
    dist.barrier()


@pytest.mark.skipif("timeout" not in dist.ProcessGroup.barrier.__doc__, reason="this torch's overloads have no timeout")
def test_timeout_is_honoured():
    run_ranks(_timeouts, timeout=90)


class Spy(torch.Tensor):
    @staticmethod
    def __new__(cls, tensor):
        return torch.Tensor._make_wrapper_subclass(cls, tensor.shape)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise LookupError(operator.name())


def _subclasses(rank):
    world, stock = dist.group.WORLD, dist.new_group(backend="gloo")
    for name, parameters in overloads():
        if name == "barrier":
            continue
        for spelling in spellings(parameters):
            seen = []
            for group in stock, world:
                with pytest.raises(LookupError, match="c10d::") as caught:
                    call(group, name, tree_map_only(torch.Tensor, Spy, arguments(name, parameters, rank)), *spelling)
                seen.append(str(caught.value))
            assert seen[0] == seen[1], (name, spelling)
    for keyword, wrap in ("tensor", lambda t: t), ("tensors", lambda t: [t]), ("tensors", lambda t: (t,)):
        world.allreduce(**{keyword: wrap(AsyncCollectiveTensor(tensor := torch.ones(2)))}).wait()
        assert tensor.tolist() == [2, 2]
        if rank == 0:  # Alone, so a real collective would not return.
            fake = FakeTensorMode().from_tensor(tensor)
            world.allreduce(**{keyword: wrap(fake)}).wait()


def test_subclasses_are_seen_in_every_spelling():
    run_ranks(_subclasses)


def _mistakes(rank):
    tensor = torch.ones(2)
    for group in dist.new_group(backend="gloo"), dist.group.WORLD:
        for name, args, kwargs in [
            ("allreduce", [tensor], {"timeuot": LONG}),
            ("allreduce", [tensor], {"tensor": tensor}),
            ("allreduce", [tensor], {"timeout": "soon"}),
            ("allreduce", [], {"op": dist.ReduceOp.MAX}),
            ("send", [[tensor]], {"tag": 0}),
        ]:
            with pytest.raises(TypeError):
                getattr(group, name)(*args, **kwargs)
        group.barrier().wait()


def test_mistakes_are_type_errors():
    run_ranks(_mistakes)
