"""The model and its verdicts as one HTML page, with no script and nothing to fetch."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from supple.plant.dynamics import Departure
from supple.plant.verdict import Verdict, most_eventful, number
from supple.report.content import COLOURS
from supple.report.drawing import printable
from supple.report.page import drawing_for_a_page, inline_svg, rendered

if TYPE_CHECKING:
    from supple.plant.env import Fit, Plant

MOST_DRAWN = 6  # readings, and actions
GREY = "#777777"


def as_html(plant: "Plant", verdicts: Mapping[str, Verdict]) -> bytes:
    ranked = sorted(verdicts.items(), key=lambda item: (not item[1].is_trusted, -item[1].mean_return))
    rows = [(name, verdict, colour) for (name, verdict), colour in zip(ranked, cycle(COLOURS))]
    with drawing_for_a_page():
        episode = inline_svg(_episode(plant.fit, rows)) if rows else None
        pictures = {"forecasts": inline_svg(_forecasts(plant)), "responses": inline_svg(_responses(plant))}
    return rendered("plant/page.html", plant=plant, rows=rows, episode=episode, number=number, **pictures)


def _grid(rows: int, columns: int) -> tuple[Figure, Any]:
    figure = Figure((11, 0.3 + 2.1 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, sharex="col")
    for lowest in axes[-1]:
        lowest.set_xlabel("steps")
    return figure, axes


def _episode(fit: "Fit", rows: list[tuple[str, Verdict, str]]) -> Figure:
    episodes, set_points = fit.judged.episodes, dict(fit.tracking)
    shown = most_eventful(episodes)
    span = slice(episodes.first[shown], episodes.end[shown])
    readings = sorted(fit.model.scales.modelled.tolist(), key=lambda place: place not in set_points)[:MOST_DRAWN]
    panels = [("observations", place) for place in readings]
    panels += [("actions", place) for place in range(min(len(fit.actions), MOST_DRAWN))]
    figure, grid = _grid(len(panels), 1)
    for axes, (kind, place) in zip(grid[:, 0], panels, strict=True):
        axes.set_title(printable(getattr(fit, kind)[place], 60))
        axes.plot(getattr(episodes, kind)[shown, span, place], color=GREY, linewidth=2.5, alpha=0.6)
        if kind == "observations" and place in set_points:
            axes.plot(episodes.observations[shown, span, set_points[place]], "k:", drawstyle="steps-post")
        for _, verdict, colour in rows:
            if verdict.shown is not None:
                paths = getattr(verdict.shown, kind)[:, span, place]
                axes.fill_between(range(paths.shape[1]), paths.min(0), paths.max(0), color=colour, alpha=0.2, lw=0)
                axes.plot(np.median(paths, 0), color=colour, linewidth=1.2)
    return figure


def _forecasts(plant: "Plant") -> Figure:
    own, (figure, grid) = plant.held_out, _grid(min(len(plant.modelled), MOST_DRAWN), 2)
    errors = {"no change": (own.no_change_error, GREY), "linear part": (own.linear_error, COLOURS[1])}
    for place, (path, error) in enumerate(grid):
        name = printable(plant.modelled[place], 30)
        path.plot(own.logged[:, place], color=GREY, linewidth=2.5, alpha=0.6, label="logged")
        path.plot(own.predicted[:, place], color=COLOURS[0], label="forecast")
        path.set_title(f"{name}: one forecast")
        for label, (values, colour) in (errors | {"model": (own.error, COLOURS[0])}).items():
            error.plot(1 + np.arange(len(values)), values[:, place], color=colour, label=label)
        error.set(title=f"{name}: root mean squared error", yscale="log")
        error.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    for axes in grid[0]:
        axes.legend(frameon=False)
    return figure


def _responses(plant: "Plant") -> Figure:
    """From the mean of the log, to a step of a tenth of each action's range."""
    scales, count = plant.fit.model.scales, len(plant.fit.actions)
    sizes = np.ptp(plant.fit.action_range, axis=0) / 10
    stepped = np.zeros((count, len(scales.read)))
    stepped[:, -count:] = np.diag(sizes / scales.spread[-count:])
    departure = Departure(plant.fit.model.ensemble, count)
    path = [departure.readings]
    for _ in range(2 * len(plant.held_out.error)):
        rows = stepped + np.pad(departure.readings, [(0, 0), (0, 0), (0, len(scales.read) - len(scales.modelled))])
        path.append(departure.step(np.zeros_like(stepped), rows))
    figure, grid = _grid(min(len(plant.modelled), MOST_DRAWN), min(count, MOST_DRAWN))
    for (reading, action), axes in np.ndenumerate(grid):
        axes.plot(np.stack(path)[:, :, action, reading] * scales.units[reading], color=COLOURS[0], linewidth=0.8)
        names = printable(plant.modelled[reading], 20), printable(plant.fit.actions[action], 20)
        axes.set_title(f"{names[0]}, after {names[1]} + {sizes[action]:.3g}")
    return figure
