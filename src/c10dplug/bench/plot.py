"""Time against size, one panel per collective. Needs matplotlib."""

from __future__ import annotations

import io
import math
import statistics
from collections.abc import Mapping, Sequence

from c10dplug.bench.plan import format_size
from c10dplug.bench.results import Row

_COLUMNS = 3
_MARKERS = "osD^vP"


def panels_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    panels: dict[str, list[Row]] = {}
    for row in rows:
        title = " ".join(filter(None, (row.collective, row.dtype, row.op)))
        panels.setdefault(f"{title}, {row.ranks} ranks", []).append(row)
    return panels


def plot(panels: Mapping[str, Sequence[Row]], suffix: str, caveats: Sequence[str] = ()) -> bytes:
    """Return the content of a file whose name ends in `suffix`."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = min(_COLUMNS, len(panels))
    lines = -(-len(panels) // columns)
    names = list(dict.fromkeys(t.backend for rows in panels.values() for t in rows[0].timings))
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "c10dplug"}):
        figure = Figure(figsize=(4.4 * columns, 3.4 * lines), layout="constrained")
        if caveats:
            figure.suptitle("\n".join(caveats), fontsize="small", wrap=True)
        for position, (title, rows) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(lines, columns, position, xscale="log", yscale="log", title=title)
            sizes = [row.nominal_size for row in rows]
            for index, timing in enumerate(rows[0].timings):
                style = names.index(timing.backend)
                low, median, high = zip(*(_quartiles(row.timings[index].rounds) for row in rows), strict=True)
                color, marker = f"C{style}", _MARKERS[style % len(_MARKERS)]
                axes.plot(sizes, median, color=color, marker=marker, markersize=4, label=timing.backend)
                axes.fill_between(sizes, low, high, color=color, alpha=0.2, linewidth=0)
            ticks = sizes[:: -(-len(sizes) // 6)]
            axes.set_xticks(ticks, [format_size(size) for size in ticks], fontsize="small", rotation=30)
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.minorticks_off()
            axes.set_ylabel("µs per call")
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        figure.savefig(image := io.BytesIO(), format=suffix.lower().removeprefix("."))
    return image.getvalue()


def _quartiles(rounds: Sequence[float]) -> list[float]:
    microseconds = [seconds * 1e6 for seconds in rounds] or [math.nan]  # An unsupported call leaves a gap.
    return statistics.quantiles(microseconds, method="inclusive") if len(rounds) > 1 else microseconds * 3
