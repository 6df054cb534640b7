"""The rows of metrics so far, and their copies in `metrics.csv` and TensorBoard's events."""

import csv
import io
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from supple import storage
from supple.errors import FileError, warn

STEP = "time/total_timesteps"
CSV = "metrics.csv"
EVENTS = "events.out.tfevents."

Row = dict[str, float]


class History:
    """A checkpoint holds all of it. The files are only ever a copy, so resuming writes them anew."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.names: dict[str, None] = {STEP: None}
        self.files: MetricFiles | None = None

    def add(self, row: Row) -> None:
        is_wider = not row.keys() <= self.names.keys()
        self.names |= dict.fromkeys(row)
        self.rows.append(row)
        if self.files is not None:
            self.files.append(self, is_wider)

    def columns(self) -> dict[str, list[float]]:
        return {name: [row[name] for row in self.rows if name in row] for name in self.names if self.rows}

    def state_dict(self) -> dict[str, Any]:
        table = [[row.get(name, math.nan) for name in self.names] for row in self.rows]
        return {"names": list(self.names), "table": torch.tensor(table, dtype=torch.float64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.names = dict.fromkeys(state["names"])
        self.rows = [
            {name: _tidy(value) for name, value in zip(self.names, values, strict=True) if not math.isnan(value)}
            for values in state["table"].tolist()
        ]


class MetricFiles:
    def __init__(self, folder: Path, history: History) -> None:
        self.folder = folder
        self.events: Path | None = None
        self._rewrite(history)

    def append(self, history: History, is_wider: bool) -> None:
        """A full disk does not stop a run: the files catch up once they can be written."""
        try:
            if self.events is None:
                return self._rewrite(history)
            with storage.writing(self.folder), self.events.open("ab") as events:
                events.write(_event_records(history.rows[-1:]))
                if is_wider:
                    return storage.write_atomically(self.folder / CSV, _csv(history, history.rows, header=True))
                with (self.folder / CSV).open("ab") as table:
                    table.write(_csv(history, history.rows[-1:], header=False))
        except FileError as error:
            self.events = None
            warn(f"{error} The metrics are kept, and will be written later.")

    def _rewrite(self, history: History) -> None:
        storage.write_atomically(self.folder / CSV, _csv(history, history.rows, header=True))
        events = self.folder / f"{EVENTS}{time.time_ns()}.supple"
        storage.write_atomically(events, _event_records(history.rows, opening=True))
        for older in self.folder.glob(f"{EVENTS}*.supple"):
            if older != events:
                older.unlink()
        self.events = events


def _tidy(value: float) -> float:
    return int(value) if float(value).is_integer() and abs(value) < 2**53 else value


def as_cell(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _csv(history: History, rows: Iterable[Row], *, header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(map(as_cell, history.names))
    writer.writerows([_tidy(row[name]) if name in row else "" for name in history.names] for row in rows)
    return text.getvalue().encode()


def _event_records(rows: Iterable[Row], *, opening: bool = False) -> bytes:
    """One event a row, without `SummaryWriter`'s thread, whose queue a killed run would lose."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import masked_crc32c

    now = time.time()
    # The session's start tells a TensorBoard that is already running to forget what a resume has cut.
    start = [{"file_version": "brain.Event:2"}, {"session_log": SessionLog(status=SessionLog.START)}]
    events = [Event(wall_time=now, **fields) for fields in start if opening]
    for row in rows:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
        events.append(Event(wall_time=now, step=int(row[STEP]), summary=Summary(value=values)))
    bodies = [event.SerializeToString() for event in events]
    pieces = [piece for body in bodies for piece in (len(body).to_bytes(8, "little"), body)]
    return b"".join(piece + masked_crc32c(piece).to_bytes(4, "little") for piece in pieces)
