"""The text of a run. Collectives have the columns of nccl-tests. Every line but the figures starts with ``#``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from c10dplug.bench.results import CallRow, Comparison, Document, Row, mean_ratio, worst_row

_WIDTHS = 12, 11, 9, 5, 11, 8, 8, 7
_CALL_WIDTHS = 16, 9, 8, 11, 7
_HOSTS_NAMED = 8


def hosts(found: Sequence[Document]) -> Iterator[str]:
    named = ", ".join(f"{host['ranks']} on {host['name']}" for host in found[:_HOSTS_NAMED])
    more = f", and others on {len(found) - _HOSTS_NAMED} more hosts" if len(found) > _HOSTS_NAMED else ""
    yield f"# ranks: {named}{more}"


def heading(row: Row) -> Iterator[str]:
    names = _cells(_WIDTHS, "size", "count", "type", "op", "time", "algbw", "busbw", "#wrong")
    yield f"#\n# {row.collective}"
    yield "#" + names[1:] + _comparison_heading(row)
    yield "#" + _cells(_WIDTHS, "(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "")[1:].rstrip()


def lines(row: Row) -> Iterator[str]:
    for index, timing in enumerate(row.timings):
        if timing.unsupported:
            yield f"# {timing.backend} cannot do {row.collective} of {row.size} B, {row.dtype}: {timing.unsupported}"
            continue
        figures = f"{timing.seconds * 1e6:.1f}", f"{row.algbw(timing):.3f}", f"{row.busbw(timing):.3f}"
        line = _cells(_WIDTHS, row.size, row.count, row.dtype, row.op or "none", *figures, timing.wrong)
        yield line + _comparison(row, index)


def call_heading(row: CallRow) -> Iterator[str]:
    yield "#"
    yield "#" + _cells(_CALL_WIDTHS, "call", "size", "tensors", "time", "#wrong")[1:] + _comparison_heading(row)
    yield "#" + _cells(_CALL_WIDTHS, "", "(B)", "", "(us)", "")[1:].rstrip()


def call_lines(row: CallRow) -> Iterator[str]:
    for index, timing in enumerate(row.timings):
        if timing.unsupported:
            yield f"# {timing.backend} cannot do {row.call}: {timing.unsupported}"
        else:
            line = _cells(_CALL_WIDTHS, row.call, row.size, row.tensors, f"{timing.seconds * 1e6:.1f}", timing.wrong)
            yield line + _comparison(row, index)


def summary(rows: Sequence[Comparison], caveats: Sequence[str]) -> Iterator[str]:
    yield "#"
    for caveat in caveats:
        yield f"# {' '.join(caveat.split())}"
    names = [timing.backend for timing in rows[0].timings]
    for index, name in enumerate(names):
        wrong = sum(row.timings[index].wrong for row in rows)
        line = f"# {name}: {wrong} wrong elements{', FAILED' if wrong else ''}"
        if index and (compared := [row for row in rows if row.has_ratio(index)]):
            line += f"; time / {names[0]}"
            if len(compared) < len(rows):
                line += f" over {len(compared)} of {len(rows)} calls"
            worst = worst_row(compared, index)
            line += f": geometric mean {mean_ratio(compared, index):.3f}, worst {worst.ratio(index).median:.3f}"
            if isinstance(worst, CallRow):
                line += f" ({worst.call})"
        yield line


def _cells(widths: Sequence[int], *values: object) -> str:
    return " ".join(f"{value!s:>{width}}" for value, width in zip(values, widths, strict=True))


def _comparison_heading(row: Comparison) -> str:
    if len(row.timings) == 1:
        return ""
    return f"  {'backend':<{_name_width(row)}}  time / {row.timings[0].backend} (quartiles)"


def _comparison(row: Comparison, index: int) -> str:
    if len(row.timings) == 1:
        return ""
    name = row.timings[index].backend
    if not index or not row.has_ratio(index):
        return f"  {name}"
    ratio = row.ratio(index)
    return f"  {name:<{_name_width(row)}}  {ratio.median:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"


def _name_width(row: Comparison) -> int:
    return max(len("backend"), *(len(timing.backend) for timing in row.timings))
