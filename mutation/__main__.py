"""Draws mutants of a plugin and of a raw backend, and runs on each the MUST cases that come past its change."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.model import MUST, Case
from c10dplug_conformance.pool.local import LocalLauncher
from c10dplug_conformance.pool.pool import CannotJoinError, Pool
from c10dplug_conformance.target import Target
from c10dplug_conformance.toml_file import tomllib
from mutation.switches import CONFINED, EVERYWHERE, VARIABLE

_MESSAGES = frozenset({"p2p", "tags", "concurrent-p2p"})
_OF_GLOO = _MESSAGES | {"any-source", "coalescing", "allgather-coalesced", "sparse"}
_TARGETS = (
    # A call that goes by its plan may have no operation, from which a mutant's scope is read.
    Target("plug-gloo", "cpu", 4, _OF_GLOO, imports=("c10dplug_faults.unplanned",)),
    Target("raw", "cpu", 4, _MESSAGES, imports=("mutation.raw_backend",)),
)
_LACKING = {"plug-gloo": [], "raw": ["managed.all_gather", "managed.reduce_scatter"]}
#: The raw backend checks few arguments and keeps no registry, and each case that it fails costs new ranks.
_NOT_FOR_RAW = "ARG", "REG", "LIFE", "MODE", "MEM", "COAL"
_PRELOAD = "mutation.switches", "c10dplug.cli.preload", "c10dplug_gloo"
#: A change that is listed as harmless still gets a try.
_SECONDS_FOR_THE_HARMLESS = 3
_AIM = 0.95


@dataclasses.dataclass
class Coverage:
    mutants: list[str]
    #: For each case that passes without a mutant: its seconds, and the mutants that it comes past.
    cases: dict[str, tuple[float, list[int]]]


def _shuffled(names: Iterable[str], seed: str) -> list[str]:
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


def _in_turn(groups: Iterable[list[str]]) -> Iterator[str]:
    return (name for names in itertools.zip_longest(*groups) for name in names if name is not None)


def _reached(pool: Pool) -> set[str]:
    return {mutant for found in pool.ask("mutation.switches:take_reached").results.values() for mutant in found}


def _candidates(target: Target) -> Iterator[Case]:
    for case in all_cases().values():
        clause = case.clause
        is_cheap = not (clause.destructive or clause.preload or case.large)
        fits = case.needs <= target.capabilities and case.ranks <= target.world_size
        is_lacking = target.backend == "raw" and (
            clause.id.partition("-")[0] in _NOT_FOR_RAW
            or any(
                str(value).startswith(("functional", "wait_tensor", *_LACKING["raw"])) for value in case.params.values()
            )
        )
        if clause.level is MUST and is_cheap and fits and not is_lacking:
            yield case


def measure_coverage(pool: Pool) -> Coverage:
    cases = list(_candidates(pool.target))
    pool.prepare_for(cases[0])
    if failures := pool.ask("mutation.sweep:sweep", [_LACKING[pool.target.backend]], 600).failures:
        raise SystemExit(f"the sweep failed: {failures[0]}")
    coverage = Coverage(sorted(_reached(pool)), {})
    numbers = {mutant: number for number, mutant in enumerate(coverage.mutants)}
    for case in cases:
        pool.prepare_for(case)
        began = time.monotonic()
        if not pool.run(case, seconds=5 if pool.target.backend == "raw" else None).failures:
            seconds = time.monotonic() - began
            coverage.cases[case.id] = seconds, [numbers[each] for each in _reached(pool) if each in numbers]
    return coverage


def draw(coverage: Coverage, count: int, seed: str) -> list[str]:
    """Evenly over the kinds of change and of scope, with no change twice."""
    strata = defaultdict(list)
    for mutant in _shuffled(coverage.mutants, seed):
        strata[mutant.partition(":")[0], mutant.rpartition(CONFINED)[2].split()[0]].append(mutant)
    by_change: dict[str, str] = {}
    for mutant in _in_turn(strata[key] for key in sorted(strata)):
        by_change.setdefault(mutant.rpartition(CONFINED)[0], mutant)
    return list(by_change.values())[:count]


def catch(pool: Pool, coverage: Coverage, mutant: str, seconds: float) -> str | None:
    """The first case that fails. Clauses take turns, until cases that usually take ``seconds`` have run."""
    number, by_clause = coverage.mutants.index(mutant), defaultdict(list)
    is_lasting = ".__init__: " in mutant and mutant.endswith(EVERYWHERE)  # It can show in any later case.
    reaching = [case_id for case_id, (_, past) in coverage.cases.items() if number in past]
    for case_id in _shuffled(coverage.cases if is_lasting else reaching, mutant):
        by_clause[case_id.partition("[")[0]].append(case_id)
    pool.close()
    pool.target, spent = dataclasses.replace(pool.target, variables={VARIABLE: mutant}), 0.0
    for case_id in _in_turn(by_clause.values()):
        case, usual = all_cases()[case_id], coverage.cases[case_id][0]
        if spent + usual > seconds:
            continue
        spent += usual
        try:
            pool.prepare_for(case)
        except CannotJoinError:
            return "init_process_group"
        failures = pool.run(case, seconds=4 + 10 * usual).failures
        if failures and failures[0].kind == "hang":  # A busy machine must not count as a catch.
            pool.prepare_for(case)
            failures = pool.run(case, seconds=8 + 20 * usual).failures
        if failures:
            return f"{case_id} ({failures[0].kind})"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=80, help="mutants of each backend")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--seconds", type=float, default=math.inf, help="give up on a mutant after about this long")
    parser.add_argument("--only", default="", metavar="TEXT", help="run those of the mutants whose names have this")
    parser.add_argument("--coverage", type=Path, metavar="FOLDER", help="keep what the cases reach here, for next time")
    options = parser.parse_args()
    harmless = tomllib.loads(Path(__file__).with_name("harmless.toml").read_text(encoding="utf-8"))
    counts: Counter[str] = Counter()
    with contextlib.closing(LocalLauncher()) as launcher:
        for target in _TARGETS:
            with contextlib.closing(Pool(launcher, target, _PRELOAD)) as pool:
                kept = options.coverage and options.coverage / f"{target.backend}.json"
                coverage = (
                    Coverage(**json.loads(kept.read_text())) if kept and kept.exists() else measure_coverage(pool)
                )
                if kept:
                    kept.write_text(json.dumps(vars(coverage)))
                print(
                    f"{target.backend}: {len(coverage.mutants)} possible mutants, {len(coverage.cases)} cases",
                    flush=True,
                )
                for mutant in (each for each in draw(coverage, options.count, options.seed) if options.only in each):
                    is_harmless = mutant in harmless
                    catcher = catch(
                        pool, coverage, mutant, _SECONDS_FOR_THE_HARMLESS if is_harmless else options.seconds
                    )
                    counts[outcome := "caught" if catcher else "harmless" if is_harmless else "SURVIVED"] += 1
                    print(f"{outcome}: {mutant}{f', by {catcher}' if catcher else ''}", flush=True)
    harmful = counts["caught"] + counts["SURVIVED"]
    print(
        f"{counts.total()} mutants: {counts['harmless']} harmless, and {counts['caught']} of the other {harmful} caught"
    )
    return int(counts["caught"] < _AIM * harmful or not harmful)


if __name__ == "__main__":
    sys.exit(main())
