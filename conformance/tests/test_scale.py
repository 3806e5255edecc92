"""What the suite expects is what a correct backend gives, at any world size. No process is started."""

import functools
from types import SimpleNamespace

import pytest
import torch

from c10dplug_conformance.clauses import elastic, symmetric_memory, values, workload_autograd, workload_pipeline
from c10dplug_conformance.clauses.workload_support import MOST_TERMS, TOLERANCE, WIDTH, term_of
from c10dplug_conformance.fuzzing.steps import draw_program
from c10dplug_conformance.kit import call, oracle, rounding
from c10dplug_conformance.kit.comparison import difference
from c10dplug_conformance.target import Target

SIZES = pytest.mark.parametrize("ranks", [64, 1000, 1024])
IN_TORCH = {"product": torch.mul, "min": torch.minimum, "max": torch.maximum}
IN_TORCH |= {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}


def as_tree(terms, combine):
    half = len(terms) // 2
    return combine(as_tree(terms[:half], combine), as_tree(terms[half:], combine)) if half else terms[0]


def correct_results(terms, reduction="sum"):
    """Of a ring and of a tree that store every partial result in the dtype. An average divides last, or first."""
    dtype, count = terms[0].dtype, len(terms)
    is_float = dtype.is_floating_point or dtype.is_complex
    wide = torch.complex128 if dtype.is_complex else torch.float64 if is_float else torch.int64

    def combine(left, right):
        return IN_TORCH.get(reduction, torch.add)(left.to(wide), right.to(wide)).to(dtype)

    def scale(tensor):
        if reduction == "avg":
            return torch.div(tensor.to(wide), count, rounding_mode=None if is_float else "trunc").to(dtype)
        return (tensor.to(wide) * oracle.PREMUL_FACTOR).to(dtype) if reduction == "premul_sum" else tensor

    results = [scale(functools.reduce(combine, terms)), scale(as_tree(terms, combine))]
    if is_float and reduction in ("avg", "premul_sum"):
        scaled = list(map(scale, terms))
        results += [functools.reduce(combine, scaled), as_tree(scaled, combine)]
    return results


def assert_accepted(results, expected, tolerance=0):
    assert [difference(result, expected, tolerance) for result in results] == [None] * len(results)


@pytest.fixture
def first_rank(ranks, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_process_group_ranks", lambda _: list(range(ranks)))
    return SimpleNamespace(index=0, size=ranks, seed=7, world=None, device=torch.device("cpu"))


@SIZES
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_reductions(first_rank, dtype):
    for reduction in filter(lambda each: oracle.is_defined(each, dtype), [*oracle.REDUCTIONS, "premul_sum"]):
        made = call.Call(first_rank, "all_reduce", dtype=dtype, reduction=reduction, shape=(300,))
        terms = [made.data(member) for member in range(made.size)]
        assert_accepted(correct_results(terms, reduction), made.expected[0], made.tolerance)
        if reduction == "sum" and dtype != "bool":
            whole = torch.stack([term.to(torch.complex128) for term in terms]).sum(0)
            assert "64" in dtype or whole.equal(made.expected[0].to(torch.complex128)), "nothing wraps round"
            assert len(set(whole.tolist())) > 4, "the sums differ"


@SIZES
def test_data_that_is_only_moved_tells_the_ranks_apart(first_rank):
    made = call.Call(first_rank, "all_gather", dtype="float8_e5m2", shape=(33,))
    assert len({tuple(block.float().tolist()) for block in made.expected}) == made.size


@pytest.mark.parametrize("ranks", [1024, 8192])
@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("kind", [*rounding.KINDS, "factors"])
def test_bounds_on_rounding(kind, dtype, ranks):
    terms = [rounding.inexact(kind, (64,), getattr(torch, dtype), ranks, (rank + 1, 0)) for rank in range(ranks)]
    reduction = "product" if kind == "factors" else "sum"
    exact, bound = rounding.exact_and_bound(terms, reduction)
    for result in correct_results(terms, reduction):
        assert ((result.double() - exact).abs() <= bound).all()


@SIZES
def test_average_near_overflow(ranks):
    terms = [values.near_overflow(member, 0, (1,)) for member in range(ranks)]
    assert torch.stack(terms).min() > 40_000
    *summed_first, ring, tree = correct_results(terms, "avg")
    assert_accepted([ring, tree], oracle.reduce(terms, "avg"), 32 * ranks)
    assert torch.stack(summed_first).isinf().all()


@SIZES
def test_sums_of_symmetric_memory(ranks):
    terms = [symmetric_memory.terms(member, ranks, 200, 1) for member in range(ranks)]
    assert_accepted(correct_results([term.bfloat16() for term in terms]), torch.stack(terms).sum(0).bfloat16())


@SIZES
def test_sums_after_reconfiguring(ranks):
    marks = elastic.marks_of(range(ranks))
    assert len(set(marks.tolist())) == ranks
    assert_accepted(correct_results(list(marks)), marks.double().sum().float())
    gradients = torch.tensor([elastic.gradient_of(member) for member in range(ranks)])
    assert_accepted(correct_results(list(gradients), "avg"), gradients.double().mean().float(), 1e-3)


@SIZES
def test_partial_tensors(ranks):
    terms = torch.randn(MOST_TERMS, 40, 50, generator=torch.Generator().manual_seed(0))
    parts = [term_of(terms, member, ranks) for member in range(ranks)]
    assert all(part.any() for part in parts)
    assert_accepted(correct_results(parts), terms.sum(0), TOLERANCE)


@SIZES
def test_gradient_through_all_reduce(first_rank):
    inputs, weights = workload_autograd.inputs_and_weights(first_rank, "all_reduce")
    for summed in inputs.tanh(), weights:
        assert all(own.any() for own in summed)
        assert_accepted(correct_results(list(summed)), summed.sum(0), TOLERANCE / 4)


@pytest.mark.parametrize("depth", [128, 2048])
def test_gradients_reach_the_first_stage_of_a_long_pipeline(depth):
    stages = workload_pipeline.stages_of(depth)
    stages(torch.ones(4, WIDTH)).square().sum().backward()
    assert all(1e-20 < parameter.grad.abs().max() < 1e6 for parameter in stages.parameters())


@SIZES
def test_programs_fit_in_memory(ranks):
    steps = [step for seed in range(20) for step in draw_program(seed, Target("", "cpu", ranks))]
    assert 0 < max(ranks * len(step.members) * step.numel for step in steps) <= 2**22
