"""Draw one task's learning curves."""

import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

if TYPE_CHECKING:
    from benchmarks.scores import Variant

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")  # of Okabe and Ito, distinct to the colour-blind
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with two $ in it is not a formula
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw_panel(axes: Axes, variants: "list[Variant]") -> None:
    lines, labels = [], []
    for variant, colour in zip(variants, COLOURS, strict=False):
        curve = variant.curve
        assert curve
        axes.fill_between(curve.steps, curve.low, curve.high, color=colour, alpha=0.18, linewidth=0)
        marker = "o" if len(curve.steps) < 10 else ""  # a line through one point is invisible
        dashes = "--" if curve.kind == "evaluation" else "-"
        lines += axes.plot(
            curve.steps, curve.mean, color=colour, linestyle=dashes, marker=marker, markersize=4
        )
        notes = ["evaluation"] * (curve.kind == "evaluation") + ["unfinished"] * (not variant.finished)
        labels.append(textwrap.fill(", ".join([variant.label, *notes]), 56, break_on_hyphens=False))
    for target in {variant.target for variant in variants if variant.target is not None}:
        axes.axhline(target, color="grey", linestyle=":", linewidth=1)
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(0, -0.16), frameon=False, ncols=1)
    axes.set_xlim(left=0)
    axes.set_xlabel("steps")
    axes.set_ylabel("return")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(labelleft=True)
    axes.grid(alpha=0.25)


def draw(task: str, variants: "list[Variant]", path: Path) -> None:
    """A few variants to a panel, since more bands hide each other. Those of like length share a panel."""
    variants = sorted(variants, key=lambda variant: variant.first.flags["total_steps"])
    panels = math.ceil(len(variants) / len(COLOURS))
    columns = min(panels, 2)
    rows = math.ceil(panels / columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.8 * columns, 3.8 * rows), layout="constrained")
        figure.suptitle(textwrap.fill(task, 50 * columns))
        for index in range(panels):
            axes = figure.add_subplot(rows, columns, index + 1, sharey=figure.axes[0] if index else None)
            draw_panel(
                axes, variants[index * len(variants) // panels : (index + 1) * len(variants) // panels]
            )
        figure.savefig(path, dpi=100)
