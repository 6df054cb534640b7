"""Takeovers: a person, a shield or an interlock executed another action, and says so in `info["intervene_action"]`."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from supple.core.part import Part
from supple.core.record import Arrival, Record
from supple.core.trainer import Trainer
from supple.envs.info import INTERVENTION, StackedInfo
from supple.errors import EnvError, SpaceError
from supple.features.demonstrations.source import Demonstrations
from supple.features.imitation import TakeoverCloning
from supple.spaces import ActionMap
from supple.system.tensors import all_finite

SAME = 1e-5  # in the learner's units. A shield may report every action, also those that it lets through


class Takeovers(Part):
    """Replay gets the action that was executed, and the step joins the demonstrations."""

    def __init__(self, trainer: Trainer, demonstrations: Demonstrations) -> None:
        self.trainer: Trainer = weakref.proxy(trainer)  # which holds this part, and gigabytes
        self.demonstrations = demonstrations
        self.actions = ActionMap(trainer.spaces.action_space, trainer.config.action_bounds)
        # A few steps would fill their whole share of every batch, and a shield would fill the memory.
        self.fewest, self.most = trainer.replay.rows, trainer.config.replay.capacity
        self.total = self.recent = self.steps = 0  # the last two since the last row of metrics
        self.imitated_share = 0.0

    def receive(self, arrival: Arrival) -> Arrival:
        self.steps += arrival.moved
        record = as_executed(arrival.record, arrival.info, self.actions)
        if record is arrival.record:
            return arrival
        where = ((record.action - arrival.record.action).abs().amax(1) > SAME).cpu() & record.real.cpu()
        count, held = int(where.sum()), self.demonstrations
        self.total, self.recent = self.total + count, self.recent + count
        if count and held.used < self.most:
            held.fewest = held.fewest if held.used else self.fewest
            held.add_steps(self.trainer.completed(record, arrival.envs), where)
        if arrival.envs is None:  # a worker has told its own explorer
            self.trainer.explorer.took(record.action)
        return arrival._replace(record=record)

    def before_sampling(self, step: int) -> None:
        """Cloning begins once the takeovers have a share of each batch."""
        if not self.total or (share := self.demonstrations.share) == self.imitated_share:
            return
        trainer, self.imitated_share = self.trainer, share
        if TakeoverCloning.__name__ not in trainer.learner.objectives:
            trainer.updater.add_objective(partial(TakeoverCloning, rows=trainer.replay.rows))
        trainer.learner.objectives[TakeoverCloning.__name__].get_buffer("is_shown").copy_(~trainer.replay.own_rows())

    def metrics(self) -> dict[str, float]:
        recent, steps, self.recent, self.steps = self.recent, self.steps, 0, 0
        return {"rollout/takeover_rate": recent / steps} if self.total and steps else {}

    def state_dict(self) -> dict[str, Any]:
        return {"takeovers": [self.total, self.recent, self.steps, self.demonstrations.fewest]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.total, self.recent, self.steps, self.demonstrations.fewest = state["takeovers"]


def as_executed(record: Record, info: Mapping[str, Any], actions: ActionMap) -> Record:
    """`record` with the actions that `info` reports, or itself where that reports none. `actions` is on the CPU."""
    if not (executed := executed_actions(info, actions)):
        return record
    action = record.action.to("cpu", copy=True)
    for env, row in executed.items():
        action[env] = actions.from_env(row)[0]
    return record._replace(action=action.to(record.action.device))


def executed_actions(info: Mapping[str, Any], actions: ActionMap) -> dict[int, Tensor]:
    """For each environment that reports one: a row in the environment's units."""
    executed: dict[int, Tensor] = {}
    if not (reported := reported_actions(info)):
        return executed
    for env, value in reported.items():
        try:
            executed[env] = actions.read(value, 1, False).cpu()
        except SpaceError as error:
            raise EnvError(
                f"info[{INTERVENTION!r}] should be the action that was executed, in the form that `step` takes. {error}"
            ) from None
    if not all(map(all_finite, executed.values())):
        raise EnvError(f"info[{INTERVENTION!r}] is not finite. Give the action that was executed, or leave it out.")
    return executed


def reported_actions(info: Mapping[str, Any]) -> dict[int, Any]:
    """By environment. In a batch, a row of NaN reports nothing."""
    if isinstance(info, StackedInfo):
        return {env: x for env, own in enumerate(info.infos) if (x := own.get(INTERVENTION)) is not None}
    reported = reported_actions(info["final_info"]) if isinstance(info.get("final_info"), Mapping) else {}
    if (batch := info.get(INTERVENTION)) is not None:
        given, rows = info.get(f"_{INTERVENTION}"), enumerate(_rows(batch))
        reported |= {env: row for env, row in rows if (given is None or given[env]) and not _is_blank(row)}
    return reported


def _rows(batch: Any) -> list[Any]:
    if not isinstance(batch, Mapping):
        return list(batch.cpu() if isinstance(batch, Tensor) else batch)
    parts = {key: _rows(part) for key, part in batch.items() if not (key[:1] == "_" and key[1:] in batch)}
    return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]


def _is_blank(row: Any) -> bool:
    is_array = isinstance(row, Tensor | np.ndarray | np.floating)
    return row is None or (is_array and bool(torch.as_tensor(row).isnan().all()))
