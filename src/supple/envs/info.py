"""`info` in one form, Gymnasium's for vectors: each key holds an array with an entry for each environment."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from numbers import Number
from operator import contains
from typing import Any

import numpy as np

from supple.errors import EnvError
from supple.system.conventions import MASK_KEY

COST, INTERVENTION, DIVERGED = "cost", "intervene_action", "diverged"


def keys_read(logged: Sequence[str] = ()) -> set[str]:
    """All the keys that supple itself looks up, with those that a dotted name in `logged` reaches through."""
    own = {COST, INTERVENTION, DIVERGED, MASK_KEY, "is_success", "success", "final_info"}
    return own | {*logged, *(name.partition(".")[0] for name in logged)}


class StackedInfo(Mapping[str, Any]):
    """One dict for each environment, stacked only for the keys that are asked for. A missing number is NaN."""

    def __init__(self, infos: Sequence[Mapping[str, Any]]) -> None:
        self.infos = infos

    def __getitem__(self, key: str) -> Any:
        present = [info[key] for info in self.infos if key in info]
        if not present:
            raise KeyError(key)
        if all(isinstance(value, Mapping) for value in present):
            return StackedInfo([info.get(key, {}) for info in self.infos])
        if all(isinstance(value, Number | np.bool_) for value in present):
            return np.array([info.get(key, np.nan) for info in self.infos])
        stacked = np.empty(len(self.infos), object)
        for index, info in enumerate(self.infos):
            stacked[index] = info.get(key)
        return stacked

    def __contains__(self, key: object) -> bool:
        return any(map(contains, self.infos, repeat(key)))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (the base class would raise and catch an error)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(key for info in self.infos for key in info))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def as_mapping(info: Any) -> Mapping[str, Any]:
    return StackedInfo(info) if isinstance(info, list | tuple) else {} if info is None else info


def look_up(info: Mapping[str, Any], key: str) -> Any:
    """The value at `key`, where a dot may reach into a nested dict; None if there is none.

    It is NaN for the environments that Gymnasium's `_<key>` mask leaves out. An ended episode's `final_info` wins.
    """
    value = _masked(info, key)
    final = _masked(info["final_info"], key) if isinstance(info.get("final_info"), Mapping) else None
    if isinstance(final, np.ndarray) and final.dtype.kind == "f":
        return final if value is None else np.where(np.isnan(final), value, final)
    return value


def _masked(info: Mapping[str, Any], key: str) -> Any:
    if key in info:
        value, mask = info[key], info.get(f"_{key}")
        is_masked = mask is not None and isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype != object
        return np.where(np.asarray(mask), value, np.nan) if is_masked else value
    outer, _, inner = key.partition(".")
    return _masked(info[outer], inner) if isinstance(info.get(outer), Mapping) else None


def find_success(info: Mapping[str, Any]) -> Any:
    found = look_up(info, "is_success")
    return look_up(info, "success") if found is None else found


def find_cost(info: Mapping[str, Any], count: int) -> np.ndarray | None:
    """One for each of `count` environments, which is NaN for those that give none."""
    if (found := look_up(info, COST)) is None:
        return None
    try:
        found = np.asarray(found.detach().cpu().float() if hasattr(found, "detach") else found)
        rows = [np.nan if x is None else float(np.reshape(x, ())) for x in found] if found.dtype == object else found
        return np.asarray(rows, np.float64).reshape(count)
    except (TypeError, ValueError):
        raise EnvError(f"info[{COST!r}] should be one number for each environment, not {found!r:.80}.") from None
