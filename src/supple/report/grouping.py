"""Which runs are seeds of one experiment, what to call each group, and which settings differ."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from supple.config import ENDLESS_SCHEDULES
from supple.errors import SettingError, suggest
from supple.report.reading import Run
from supple.system.user_code import import_path

Item = TypeVar("Item")

# Runs that differ only in these follow one learning curve, for a shorter or longer stretch of it.
_INCIDENTAL = (
    *("seed", "steps", "stop_at_return", "progress", "log_every", "log_info", "trackers"),
    *("checkpoint_every", "eval_every", "eval_episodes", "resume_episodes"),
)


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]


def group_runs(runs: Sequence[Run], keys: Sequence[str] = ()) -> list[Group]:
    """By the settings `keys`. Without any, by every setting that shapes a curve, and the label."""
    if keys:
        groups = split(runs, lambda run: tuple(shown(run.settings.get(key)) for key in keys))
        return [Group(", ".join(_described(group[0], key) for key in keys), group) for group in groups]
    shaping = [key for key in differing(runs) if key not in _INCIDENTAL]
    if all(run.settings[f"{net}.schedule"] in ENDLESS_SCHEDULES for run in runs for net in ("actor", "critic")):
        shaping = [key for key in shaping if key != "schedule_steps"]
    groups = split(runs, lambda run: tuple(shown(run.settings.get(key)) for key in shaping))
    return [Group(_name(group[0], [other[0] for other in groups], shaping), group) for group in groups]


def _name(run: Run, rivals: list[Run], keys: list[str]) -> str:
    """Its label or recipe, then only as many settings as tell it from its rivals."""
    parts = [_stem(run)]
    rivals = [rival for rival in rivals if _stem(rival) == _stem(run)]
    for key in keys:
        alike = [rival for rival in rivals if shown(rival.settings.get(key)) == shown(run.settings.get(key))]
        if len(alike) < len(rivals):
            parts.append(_described(run, key))
        rivals = alike
    return ", ".join(parts)


def _stem(run: Run) -> str:
    return run.settings["label"] or run.settings["recipe"]


def _described(run: Run, key: str) -> str:
    value = run.settings.get(key)
    return value if key in ("label", "recipe", "env") and value else f"{key}={shown(value)}"


def checked_keys(runs: Sequence[Run], keys: Iterable[str]) -> list[str]:
    known = {name for run in runs for name in run.settings}
    names = [key if key in known else key.replace("-", "_") for key in keys]
    for name in names:
        if name not in known:
            raise SettingError(f"No run has a setting {name!r} to group by.{suggest(name, known)}")
    return names


def differing(runs: Sequence[Run]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if len({shown(run.settings.get(name)) for run in runs}) > 1]


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"  # a sweep's 0.9400000000000001
    return (
        "unset"
        if value is None
        else value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, default=import_path)
    )


def rounded(value: Any) -> str:
    return "–" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def split(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    parts: dict[Hashable, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())
