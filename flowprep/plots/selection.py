"""How well each candidate flow scores."""

from collections.abc import Mapping

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from flowprep.store import StackKey

_SYMBOLS = {"stride": "stride", "gamma": "γ"}


def candidate_figure(scores: Mapping[StackKey, float], axis: str, name: str) -> Figure:
    """A panel for each method, with `axis` ("stride" or "gamma") across and a line for each value of the other."""
    other, methods = "gamma" if axis == "stride" else "stride", sorted({key.method for key in scores})
    ticks, levels = (sorted({getattr(key, field) for key in scores}) for field in (axis, other))
    figure = Figure(figsize=(2.2 + 2.6 * len(methods), 3.2), layout="constrained")
    panels = figure.subplots(1, len(methods), sharey=True, squeeze=False)[0]
    lines = {}
    for panel, method in zip(panels, methods):
        series: dict[tuple[float, bool], list[tuple[int, float]]] = {}
        for key, score in scores.items():
            if key.method == method:
                line = series.setdefault((getattr(key, other), key.remove_dominant), [])
                line.append((ticks.index(getattr(key, axis)), score))
        for (level, removed), points in sorted(series.items()):
            colour = colormaps["viridis"](0.85 * levels.index(level) / max(1, len(levels) - 1))
            label = f"{_SYMBOLS[other]} {level:g}" + ", dominant motion removed" * removed
            (lines[label],) = panel.plot(*zip(*sorted(points)), "s--" if removed else "o-", color=colour, markersize=4)
        panel.set(title=method, xlabel=_SYMBOLS[axis], xticks=range(len(ticks)), xticklabels=[f"{t:g}" for t in ticks])
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(name)
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
    return figure
