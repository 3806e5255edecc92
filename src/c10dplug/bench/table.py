"""The text of a run, in the columns of nccl-tests. Every line but the figures starts with ``#``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from c10dplug.bench.results import Row, mean_ratio

_WIDTHS = 12, 11, 9, 5, 11, 8, 8, 7


def heading(row: Row) -> Iterator[str]:
    names = _cells("size", "count", "type", "op", "time", "algbw", "busbw", "#wrong")
    if len(row.timings) > 1:
        names += f"  {'backend':<{_name_width(row)}}  time / {row.timings[0].backend} (quartiles)"
    yield f"#\n# {row.collective}"
    yield "#" + names[1:]
    yield "#" + _cells("(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "")[1:].rstrip()


def lines(row: Row) -> Iterator[str]:
    for index, timing in enumerate(row.timings):
        figures = f"{timing.seconds * 1e6:.1f}", f"{row.algbw(timing):.3f}", f"{row.busbw(timing):.3f}"
        line = _cells(row.size, row.count, row.dtype, row.op or "none", *figures, timing.wrong)
        if len(row.timings) > 1:
            line += f"  {timing.backend:<{_name_width(row)}}"
        if index:
            ratio = row.ratio(index)
            line += f"  {ratio.median:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"
        yield line.rstrip()


def summary(rows: Sequence[Row], caveats: Sequence[str]) -> Iterator[str]:
    yield "#"
    for caveat in caveats:
        yield f"# {' '.join(caveat.split())}"
    names = [timing.backend for timing in rows[0].timings]
    for index, name in enumerate(names):
        wrong = sum(row.timings[index].wrong for row in rows)
        line = f"# {name}: {wrong} wrong elements{', FAILED' if wrong else ''}"
        if index:
            line += f"; time / {names[0]}: geometric mean {mean_ratio(rows, index):.3f}"
            line += f", worst {max(row.ratio(index).median for row in rows):.3f}"
        yield line


def _cells(*values: object) -> str:
    return " ".join(f"{value!s:>{width}}" for value, width in zip(values, _WIDTHS, strict=True))


def _name_width(row: Row) -> int:
    return max(len("backend"), *(len(timing.backend) for timing in row.timings))
