"""Draw docs/images/speed.png from the solver's table in docs/benchmarks.md."""

import math
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
SERIES = (
    ("flowprep, H200 A", "#2a6fb0"),
    ("flowprep, H200 B (slow card)", "#9cc3e6"),
    ("OpenCV CUDA, H100", "#888888"),
)


def main() -> None:
    table = (DOCS / "benchmarks.md").read_text().split("| Solver |")[1].split("\n\n")[0].splitlines()[2:]
    rows = [[cell.strip().replace("`", "") for cell in line.strip("|").split("|")] for line in table]
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for column, (label, colour) in enumerate(SERIES, 1):
        rates = [float(row[column].replace(",", "") or math.nan) for row in rows]
        bars = axes.barh([n + 0.27 * (column - 2) for n in range(len(rows))], rates, 0.25, label=label, color=colour)
        axes.bar_label(bars, [row[column] for row in rows], padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(10, 50_000), xlabel="TV-L1 pairs a second (340x256 unless stated)")
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
