"""One chart on matplotlib's axes, for the page and the PDF alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from supple.report.content import AXES, Chart

MOST_POINTS = 200  # of a line
LOGARITHMIC = ("train/critic_loss", "train/ent_coef")
_STYLE: Any = {
    "text.parse_math": False,  # a label with dollar signs is no formula
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
}


@contextmanager
def styled() -> Iterator[None]:
    """From matplotlib's defaults, so that the user's own `text.usetex` cannot run a label through TeX."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def draw(chart: Chart, axes: Axes) -> None:
    values = np.concatenate([values for curve in chart.curves for _, values in curve.seeds])
    if chart.metric in LOGARITHMIC and 0 < 30 * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    for curve in chart.curves:
        for series in curve.seeds if len(curve.seeds) > 1 else ():
            _line(axes, *series, color=curve.colour, linewidth=0.6, alpha=0.45)
        _line(axes, curve.band.at, curve.band.mean, color=curve.colour, linewidth=1.8, zorder=3)
    for level in chart.levels:
        axes.axhline(level.value, color="#555555", linestyle="--", linewidth=1)
        place = {"xycoords": axes.get_yaxis_transform(), "xytext": (4, 3), "textcoords": "offset points"}
        axes.annotate(printable(level.name, 40), (0, level.value), color="#555555", **place)  # type: ignore[arg-type]
    # The lines set the scale. The interval of two or three seeds can be many times as wide as their spread.
    axes.set_ylim(axes.get_ylim())
    for curve in chart.curves:
        if len(curve.seeds) > 1:
            at, mean, margin = map(_thinned, curve.band)
            axes.fill_between(at, mean - margin, mean + margin, color=curve.colour, alpha=0.15, linewidth=0)
    axes.set(title=printable(chart.title, 44), xlabel=AXES[chart.axis])
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _line(axes: Axes, at: np.ndarray, values: np.ndarray, **style: Any) -> None:
    axes.plot(_thinned(at), _thinned(values), marker="o" if len(at) == 1 else "", markersize=4, **style)


def _thinned(values: np.ndarray) -> np.ndarray:
    """Means of neighbours, which keep a long run's page small."""
    if len(values) <= MOST_POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, MOST_POINTS)])


def printable(text: str, most: int = 300) -> str:
    """On one line, and no longer than `most`."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= most else text[: most - 1] + "…"
