"""Environments that the user steps, in a loop of their own."""

from typing import NoReturn

import torch
from torch import Tensor

from supple.collect.exploration import Explorer
from supple.collect.source import Arrival, Clock, Demand, Source
from supple.data import Obs, Step, map_tensors
from supple.errors import EnvError
from supple.policy import Policy


class Manual(Source):
    """Its steps are handed in by `observe`. Every agent has one, and an agent with no environment has no other."""

    def __init__(self, explorer: Explorer, clock: Clock, random_steps: int) -> None:
        self.explorer, self.clock, self.random_steps = explorer, clock, random_steps
        self.expected: Obs | None = None  # the last `next_obs`
        self.awaits_action = True  # whether that is still the observation to act on

    def act(self, obs: Obs, starts: Tensor | None) -> Tensor:
        """In the environment's units."""
        if starts is not None:
            self.explorer.restart(starts)
        if self.awaits_action and self.expected is not None:
            self.explorer.restart(~_same_rows(obs, self.expected))
        self.awaits_action = False
        return self.explorer.act(obs, self.clock.now < self.random_steps)[1].clone()

    def observe(self, obs: Obs, action: Tensor, step: Step) -> Arrival:
        cut = torch.ones_like(step.real) if self.expected is None else ~_same_rows(obs, self.expected)
        self.expected, self.awaits_action = step.successor, True
        self.explorer.took(action)
        return Arrival(obs, action, step, cut if cut.any() else None)

    def start(self, demand: Demand) -> NoReturn:
        raise EnvError(_NOTHING_TO_LEARN_FROM)

    def collect(self) -> NoReturn:
        raise EnvError(_NOTHING_TO_LEARN_FROM)

    def evaluate(self, policy: Policy, episodes: int, seed: int, deterministic: bool) -> NoReturn:
        raise EnvError("This agent has no environment to evaluate in. Pass `env`.")


_NOTHING_TO_LEARN_FROM = (
    "This agent has no environment to learn from. Pass `env` when you make or load it, "
    "or drive it with `act`, `observe` and `update`."
)


def _same_rows(obs: Obs, other: Obs) -> Tensor:
    """For each environment, whether `other` agrees in all the groups of `obs`."""
    same = map_tensors(lambda x, y: (x == y.to(x.device)).reshape(len(x), -1).all(1), obs, other)
    return torch.stack(list(same.values())).all(0)
