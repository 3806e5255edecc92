"""The covering array, the bounds on rounding, and the basis of each clause."""

import functools
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from c10dplug_conformance import covering
from c10dplug_conformance.bases import HARMS, KINDS, all_bases
from c10dplug_conformance.catalog import all_cases, all_clauses
from c10dplug_conformance.clauses.combinations import stored_rows
from c10dplug_conformance.kit import oracle, rounding
from c10dplug_conformance.model import MUST

DTYPES = st.sampled_from([getattr(torch, name) for name in oracle.FLOATS])
QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.mark.skipif(not hasattr(torch.distributed, "gather_single"), reason="the array has the operations of 2.14")
def test_every_pair_and_chosen_triple_meets():
    rows = stored_rows()
    assert all(map(covering.is_allowed, rows))
    assert list(covering.uncovered(rows)) == []
    assert list(covering.uncovered(rows[1:]))


def terms_of(kind, dtype, ranks, seed, numel):
    return [rounding.inexact(kind, (numel,), dtype, ranks, (seed + rank + 1, seed)) for rank in range(ranks)]


def as_tree(terms, combine):
    half = len(terms) // 2
    return combine(as_tree(terms[:half], combine), as_tree(terms[half:], combine)) if half else terms[0]


@QUICK
@given(DTYPES, st.sampled_from([*rounding.KINDS, "factors"]), st.integers(2, 16), st.integers(0, 2**20), st.booleans())
def test_a_correct_ring_or_tree_is_within_the_bound(dtype, kind, ranks, seed, averages):
    terms = terms_of(kind, dtype, ranks, seed, 500)
    reduction, combine = ("product", torch.mul) if kind == "factors" else ("avg" if averages else "sum", torch.add)
    exact, bound = rounding.exact_and_bound(terms, reduction)
    for result in functools.reduce(combine, terms[::-1]), as_tree(terms, combine):
        assert (((result / ranks if reduction == "avg" else result).double() - exact).abs() <= bound).all()


@QUICK
@given(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]), st.integers(2, 8), st.integers(0, 2**20))
def test_a_correct_ring_or_tree_has_no_bias(dtype, ranks, seed):
    terms = terms_of("signed", dtype, ranks, seed, 6000)
    exact, _ = rounding.exact_and_bound(terms, "sum")
    for result in functools.reduce(torch.add, terms), as_tree(terms, torch.add):
        assert max(map(abs, rounding.biases(result, exact))) <= rounding.MOST_BIAS


@pytest.mark.parametrize("dtype", rounding.FLOAT8)
@pytest.mark.parametrize("seed", range(5))
def test_rounding_a_pair_to_eight_bits_has_no_bias(dtype, seed):
    terms = terms_of("signed", getattr(torch, dtype), 2, seed, 6000)
    exact, _ = rounding.exact_and_bound(terms, "sum")
    assert max(map(abs, rounding.biases(exact.to(terms[0].dtype), exact))) < rounding.MOST_BIAS / 2


def test_levels_follow_from_the_bases():
    for clause in all_clauses():
        check_level(clause)


def check_level(clause):
    basis = all_bases()[clause.id]
    assert basis["kind"] in KINDS
    assert basis.get("guards", "hang") in HARMS
    assert ("source" in basis) == (basis["kind"] != "project")
    if clause.level is MUST:
        assert "source" in basis or "guards" in basis, clause.id
    else:
        assert "guards" not in basis or basis.get("torch_causes_it"), clause.id


def test_every_id_can_be_given_to_k():
    assert [case for case in all_cases() if not re.fullmatch(r"[\w.\[\]-]+", case)] == []


def test_no_basis_is_left_over():
    assert set(all_bases()) == {clause.id for clause in all_clauses()}


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the sources are those of torch 2.14")
def test_sources_that_come_with_torch_have_what_is_cited():
    package, checked = Path(torch.__file__).parent, 0
    for path, name in (basis["source"].split("::", 1) for basis in all_bases().values() if "source" in basis):
        if path.startswith("torch/") and not path.endswith((".cpp", ".cu")):
            file = package.parent / path if path.endswith(".py") else package / "include" / path
            assert re.split(r"[.:]", name)[-1] in file.read_text(), (path, name)
            checked += 1
    assert checked > 50
