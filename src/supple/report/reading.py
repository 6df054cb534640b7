"""A run's settings and metrics, read from its folder while it may still be written."""

import csv
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from supple.config import Config
from supple.config.tree import to_stored
from supple.config.yaml_file import read_settings
from supple.errors import FileError
from supple.runs.names import CONFIG, CSV, STEP, from_cell


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # by dotted name
    metrics: dict[str, np.ndarray]  # NaN where a row has no value

    def series(self, metric: str, axis: str = STEP) -> tuple[np.ndarray, np.ndarray]:
        """The finite values of a metric, and where they lie on `axis`."""
        if metric not in self.metrics or axis not in self.metrics:
            return np.empty(0), np.empty(0)
        known = np.isfinite(self.metrics[metric]) & np.isfinite(self.metrics[axis])
        return self.metrics[axis][known], self.metrics[metric][known]

    def values(self, metric: str) -> np.ndarray:
        return self.series(metric)[1]

    def last(self, metric: str) -> float | None:
        values = self.values(metric)
        return float(values[-1]) if len(values) else None


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Each path is a run folder, or a folder with runs somewhere inside it."""
    folders: dict[Path, Path] = {}
    for path in paths:
        inside = [path] if (path / CONFIG).is_file() else [file.parent for file in sorted(path.rglob(CSV))]
        if not (found := [folder for folder in inside if (folder / CONFIG).is_file()]):
            raise FileError(f"{path} holds no run. Give a folder with a {CONFIG}, or one that has such folders in it.")
        folders |= {folder.resolve(): folder for folder in found}
    # A page is passed on, so it names a run by no more of its path than tells it from the others.
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [
        Run(str(Path(*full.parts[-depth:])), _read_settings(folder / CONFIG), _read_metrics(folder / CSV))
        for full, folder in folders.items()
    ]


def _read_settings(file: Path) -> dict[str, Any]:
    return _flat(to_stored(Config(**read_settings(file))))


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _read_metrics(file: Path) -> dict[str, np.ndarray]:
    try:
        content = file.read_bytes() if file.exists() else b""
        whole_lines = content[: content.rfind(b"\n") + 1].decode("utf-8-sig")  # the last may be half written
        header, *rows = [row for row in csv.reader(io.StringIO(whole_lines, newline="")) if row] or [[STEP]]
        table = np.array([[float(cell or "nan") for cell in row] for row in rows]).reshape(len(rows), len(header))
    except OSError as error:
        raise FileError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, csv.Error) as error:
        raise FileError(f"{file} is damaged ({error!s:.200}). Resuming the run writes it anew.") from error
    return dict(zip(map(from_cell, header), table.T, strict=True))
