"""What a report says, whichever form it takes."""

import colorsys
import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from supple.report.bands import CONFIDENCE, Band, Series, band, mean_and_margin
from supple.report.findings import findings
from supple.report.grouping import Group, checked_keys, differing, group_runs, rounded, shown, split
from supple.report.reading import Run
from supple.runs.names import EVALUATION_RETURN, SECONDS, STEP, TRAINING_RETURN, as_cell

AXES = {STEP: "steps", SECONDS: "seconds"}
RETURNS = {EVALUATION_RETURN: "Evaluation return", TRAINING_RETURN: "Training return"}
LEARNING = {
    "train/critic_loss": "Critic loss",
    "train/actor_loss": "Actor loss",
    "train/ent_coef_loss": "Temperature loss",
    "train/ent_coef": "Temperature α",
    "train/entropy": "Entropy",
    "train/q_mean": "Mean Q",
    "train/action_saturation": "Share of actions at their bounds",
    "train/edge_mass": "Mass on the support's edges",
    "time/fps": "Steps a second",
}
EPISODES = {
    "eval/success_rate": "Evaluation success rate",
    "rollout/success_rate": "Training success rate",
    "rollout/ep_len_mean": "Episode length",
}
OWN_PREFIXES = ("train/", "time/", "rollout/", "eval/")
HOW_TO_READ = (
    "A thick line is the mean of a group's runs, as far as all of them have come, and its band is the "
    f"{CONFIDENCE:.0%} confidence interval of that mean (Student's t), as is ± above. Thin lines are single runs."
)
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Curve(NamedTuple):
    group: str
    colour: str
    seeds: list[Series]
    band: Band


class Chart(NamedTuple):
    title: str
    metric: str
    axis: str
    curves: list[Curve]


@dataclass(frozen=True)
class Comparison:
    """The runs of one environment. Returns of different environments share no axis."""

    env: str
    legend: list[tuple[str, str]]  # each group's name and colour
    summary: Table
    warnings: list[tuple[str, str]]  # the run's name, and the warning
    charts: dict[str, list[Chart]]  # by heading
    details: list[Table]


def compare(runs: Sequence[Run], group_by: Sequence[str] = ()) -> list[Comparison]:
    keys = checked_keys(runs, group_by)
    return [_comparison(part, group_runs(part, keys)) for part in split(runs, lambda run: run.settings["env"])]


def _comparison(runs: list[Run], groups: list[Group]) -> Comparison:
    logged = sorted({name for run in runs for name in run.metrics if not name.startswith(OWN_PREFIXES)})
    titles = {"Returns": RETURNS, "Episodes and logged terms": EPISODES | {name: name for name in logged}}
    charts = {
        heading: [
            Chart(title, metric, axis, curves)
            for metric, title in metrics.items()
            for axis in (AXES if metrics is RETURNS else [STEP])
            if (curves := list(_curves(groups, metric, axis)))
        ]
        for heading, metrics in (titles | {"Learning": LEARNING}).items()
    }
    scored = [run for run in runs if run.last(TRAINING_RETURN) is not None]
    is_evaluated = all(run.last(EVALUATION_RETURN) is not None for run in scored)
    score = EVALUATION_RETURN if is_evaluated else TRAINING_RETURN
    return Comparison(
        runs[0].settings["env"] or "Your own environment",
        [(group.name, _colour(index)) for index, group in enumerate(groups)],
        _summary(groups, score),
        [(run.name, finding) for run in runs for finding in findings(run)],
        {heading: part for heading, part in charts.items() if part},
        [table for table in (_differences(runs, groups), _each_run(groups, score)) if table.rows],
    )


def _curves(groups: list[Group], metric: str, axis: str) -> Iterator[Curve]:
    for index, group in enumerate(groups):
        if seeds := [series for run in group.runs if len((series := run.series(metric, axis))[0])]:
            yield Curve(group.name, _colour(index), seeds, band(seeds))


def _colour(index: int) -> str:
    if index < len(COLOURS):
        return COLOURS[index]
    # Steps of the golden ratio round the circle of hues never come back to one.
    return "#" + bytes(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.7, 0.7)).hex()


def _summary(groups: list[Group], score: str) -> Table:
    rows = []
    for group in groups:
        steps, seconds, returns = (_lasts(group, metric) for metric in (STEP, SECONDS, score))
        mean, margin = mean_and_margin(returns) if len(returns) else (None, np.nan)
        result = rounded(mean) + ("" if np.isnan(margin) else f" ± {rounded(margin)}")
        rows.append([group.name, str(len(group.runs)), _span(steps), _span(seconds), result])
    return Table("Summary", ["Group", "Runs", "Steps", "Seconds", f"Last {RETURNS[score].lower()}"], rows)


def _differences(runs: list[Run], groups: list[Group]) -> Table:
    rows = [
        [name, *(" | ".join(dict.fromkeys(shown(run.settings.get(name)) for run in group.runs)) for group in groups)]
        for name in differing(runs)
    ]
    return Table("Settings that differ", ["Setting", *(group.name for group in groups)], rows)


def _each_run(groups: list[Group], score: str) -> Table:
    rows = []
    for group in groups:
        for run in group.runs:
            steps, planned = run.last(STEP) or 0, run.settings["steps"] or 0
            progress = f"{steps:,.0f}" + (f" of {planned:,}" if steps < planned else "")
            numbers = (run.last(SECONDS), run.last(score), max(run.values(score), default=None))
            rows.append([run.name, group.name, str(run.settings["seed"]), progress, *map(rounded, numbers)])
    return Table("Runs", ["Run", "Group", "Seed", "Steps", "Seconds", "Last return", "Best return"], rows)


def _lasts(group: Group, metric: str) -> np.ndarray:
    return np.array([value for run in group.runs if (value := run.last(metric)) is not None])


def _span(values: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{end(values):,.0f}" for end in (min, max))) if len(values) else "–"


def as_csv(comparisons: Sequence[Comparison]) -> bytes:
    """Every point of every group's curve."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["env", "group", "metric", "axis", "at", "mean", "low", "high", "runs"])
    for comparison in comparisons:
        for chart in (chart for charts in comparison.charts.values() for chart in charts):
            for curve in chart.curves:
                names = [as_cell(name) for name in (comparison.env, curve.group, chart.metric, AXES[chart.axis])]
                for at, mean, margin in zip(*curve.band, strict=True):
                    numbers = ("" if np.isnan(x) else f"{x:.12g}" for x in (at, mean, mean - margin, mean + margin))
                    writer.writerow([*names, *numbers, len(curve.seeds)])
    return text.getvalue().encode(errors="replace")
