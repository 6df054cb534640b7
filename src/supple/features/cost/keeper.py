"""The way of the cost from `info` into replay, the log and the multiplier."""

from collections import deque
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from supple.core.part import Part
from supple.core.record import Arrival, Field
from supple.core.trainer import Trainer
from supple.envs.info import find_cost
from supple.errors import EnvError
from supple.features.cost.critic import COST, HAS_COST, CostCritic
from supple.features.cost.multiplier import Multiplier
from supple.system.tensors import is_finite

COST_FIELDS = (Field(COST, is_signal=True), Field(HAS_COST, is_signal=True))
LATEST = 10  # episodes
NO_COST = (
    '`cost_limit` is set, and the environment gives no cost. Put it into info["cost"] at every step, also where it is '
    "0. A `Robot` takes a function as `cost`. In a loop of your own, pass `cost` to `observe`."
)


class CostKeeper(Part):
    def __init__(self, trainer: Trainer) -> None:
        assert trainer.config.cost_limit is not None
        self.limit, self.updater, envs = trainer.config.cost_limit, trainer.updater, trainer.spaces.num_envs
        self.critic = next(own for own in trainer.learner.objectives.values() if isinstance(own, CostCritic))
        self.multiplier = Multiplier()
        self.running = np.zeros((2, envs))  # the cost and the length of each episode that is under way
        self.recent: deque[list[float]] = deque(maxlen=max(LATEST, envs))  # the same, of those that have ended
        self.sums = np.zeros(3)  # of all costs so far: their count, they themselves and their squares
        self.length = 0.0  # of the latest episodes
        self.adjusted_at = 0  # updates
        # With several updates a step, the multiplier would outrun the steps that it reads.
        self.pace = 1 / max(trainer.config.updates_per_step, 1)

    def receive(self, arrival: Arrival) -> Arrival:
        record = arrival.record
        has_moved = np.ones(len(record.reward), bool) if record.idle is None else ~record.idle.cpu().numpy()
        cost = find_cost(arrival.info, len(has_moved))
        if cost is None and not self.sums[0]:
            raise EnvError(NO_COST)
        cost = np.full(len(has_moved), np.nan) if cost is None else cost
        is_known = has_moved & is_finite(cost)
        cost = np.where(is_known, cost, 0)
        if cost.min() < 0:
            raise EnvError(f"The environment gave a cost of {cost.min():g}. Give 0 where all is well, and more if not.")
        self._account(arrival, cost, has_moved, int(is_known.sum()))
        values = torch.from_numpy(np.array([cost, is_known], np.float32)).to(record.reward.device)
        return arrival._replace(record=record._replace(signals=record.signals | {COST: values[0], HAS_COST: values[1]}))

    def _account(self, arrival: Arrival, cost: np.ndarray, has_moved: np.ndarray, known: int) -> None:
        if arrival.cut is not None:
            self.running[:, arrival.cut.cpu().numpy()] = 0
        running, total = self.running[:, arrival.envs or slice(None)], float(cost.sum())
        running += cost, has_moved
        self.sums += known, total, cost @ cost
        if (ended := arrival.record.ended.cpu().numpy()).any():
            self.recent.extend(running[:, ended].T.tolist())
            running[:, ended] = 0
            self.length = self._mean_of_latest(1)
        self.multiplier.follow(total, known, self._usual_length())

    def _usual_length(self) -> float:
        """Episodes grow longer as a robot learns not to fall, and those under way show that first."""
        return max(self.length, float(self.running[1].mean()))

    def _mean_of_latest(self, column: int) -> float:
        """Of at least as many episodes as there are environments, since the short ones end first."""
        return float(np.mean([row[column] for row in self.recent]))

    def training_cost(self) -> float | None:
        """The mean over the latest episodes."""
        return self._mean_of_latest(0) if self.recent else None

    def before_sampling(self, step: int) -> None:
        updates, self.adjusted_at = self.updater.count - self.adjusted_at, self.updater.count
        if self.sums[1]:  # before any cost, it would only wind down
            usual = self.sums[2] / self.sums[1]  # the size of those that are not 0
            self.multiplier.adjust(self.limit, usual, self._usual_length(), self.pace * updates)
            self.critic.usual_cost.fill_(usual)
            self.critic.multiplier.fill_(self.multiplier.value)

    def metrics(self) -> dict[str, float]:
        own = {
            "train/cost_limit": self.limit,
            "rollout/total_cost": self.sums[1],
            "train/cost_multiplier": self.multiplier.value,
        }
        return own if (mean := self.training_cost()) is None else own | {"rollout/ep_cost_mean": mean}

    def state_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("running", "sums", "length", "adjusted_at")}
        return {"cost": own | {"recent": list(self.recent), "multiplier": asdict(self.multiplier)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = state["cost"]
        self.sums, self.length, self.adjusted_at = own["sums"].copy(), own["length"], own["adjusted_at"]
        self.multiplier = Multiplier(**own["multiplier"])
        self.recent.extend(own["recent"])
        if own["running"].shape == self.running.shape:
            self.running = own["running"].copy()
