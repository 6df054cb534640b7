"""Scoring a policy by whole episodes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from supple.config import Config
from supple.core.collect.episodes import on_host, success_of
from supple.envs.adapter import Adapter
from supple.envs.info import DIVERGED, find_cost, find_success, keys_read, look_up
from supple.envs.safe_action import pausing_after
from supple.envs.step import Step
from supple.errors import EnvError, SettingError, warn
from supple.features.takeovers import executed_actions
from supple.spaces import ActionMap
from supple.store.names import EVALUATION_COST
from supple.system.seeds import Random
from supple.system.tensors import Obs, where_rows

LONG_EPISODE, LONGEST_EPISODE = 10_000, 1_000_000


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`, and the event of `Callback.on_evaluation`.

    Periodic evaluations leave out `info_means` and `action_change`.

    Attributes:
        returns: The sum of the rewards of each episode.
        lengths: The number of steps of each episode.
        success_rate: The mean of `info["is_success"]` or `info["success"]` at the episodes' ends, or `None` if there is
            neither.
        info_means: The mean per step of each number in `info`.
        action_change: How far the action moves in a step, in its own units, averaged over steps and entries. For a
            Discrete action, the share of steps at which it changes.
        failure_rate: The share of episodes that ended without success or, where `info` says nothing of success, that
            terminated.
        costs: The sum of `info["cost"]` over each episode. It is empty where the environment gives no cost.
    """

    returns: list[float]
    lengths: list[int]
    success_rate: float | None
    info_means: dict[str, float] = field(default_factory=dict)
    action_change: float | None = None
    failure_rate: float = 0.0
    costs: list[float] = field(default_factory=list)

    @property
    def mean_cost(self) -> float | None:
        """The mean of the episodes' costs, to compare with `cost_limit`. `None` where there are none."""
        return float(np.mean(self.costs)) if self.costs else None

    @property
    def mean_return(self) -> float:
        """The mean of the episodes' returns."""
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        """The standard deviation of the episodes' returns."""
        return float(np.std(self.returns))

    def metrics(self) -> dict[str, float]:
        """Returns the result under the names that it has in the log, such as `eval/mean_reward`."""
        metrics = {"eval/mean_reward": self.mean_return, "eval/mean_ep_length": float(np.mean(self.lengths))}
        optional = {"eval/success_rate": self.success_rate, EVALUATION_COST: self.mean_cost}
        return metrics | {name: value for name, value in optional.items() if value is not None}


class Cancelled(Exception):
    """An evaluation was given up."""


def _tell_of_long_episode(steps: int) -> None:
    message = f"An episode of the evaluation has not ended after {steps:,} steps. Set `max_episode_steps`."
    if steps >= LONGEST_EPISODE:
        raise EnvError(message)
    if steps == LONG_EPISODE:
        warn(message)


class Controller(Protocol):
    config: Config
    state_size: int
    device: torch.device
    actions: ActionMap

    def advance(self, obs: Obs, state: Tensor, noise: Tensor | None = None) -> tuple[Tensor, ...]:
        """The action in the environment's units, and the next state."""

    def took(self, state: Tensor, env: int, action: Tensor) -> Tensor:
        """`state` where that environment executed `action`, one row in its own units, in place of the last one."""


class _Details:
    """Means over the steps of the episodes that count."""

    def __init__(self, is_discrete: bool) -> None:
        self.is_discrete = is_discrete
        self.last_action: np.ndarray = np.empty(0)
        self.sums: dict[str | None, np.ndarray] = {}  # a total and a count for each key; None is the action's change

    def add(self, action: Tensor, info: Mapping[str, Any], counts: np.ndarray, follows: np.ndarray) -> None:
        now = action.cpu().numpy().reshape(len(action), -1).astype(float)
        if follows.any():
            change = np.abs(now - self.last_action)[follows & counts]
            self._count(None, (change > 0 if self.is_discrete else change).mean(1))
        self.last_action = now
        for key in _keys(info):
            values = np.asarray(on_host(look_up(info, key)))
            if values.dtype.kind in "biuf" and values.shape in ((), counts.shape):
                self._count(key, np.broadcast_to(values, counts.shape)[counts])

    def _count(self, key: str | None, values: np.ndarray) -> None:
        if len(values := values[np.isfinite(values)]):
            self.sums[key] = self.sums.get(key, 0) + np.array([values.sum(), len(values)], float)

    def means(self) -> tuple[dict[str, float], float | None]:
        means = {key: float(total / count) for key, (total, count) in self.sums.items()}
        return {key: mean for key, mean in means.items() if key is not None}, means.get(None)


class _Costs:
    """Where no limit is set, the key `cost` may hold anything."""

    def __init__(self, count: int, is_limited: bool) -> None:
        self.running, self.is_limited, self.is_given = np.zeros(count), is_limited, False
        self.ended: list[float] = []

    def add(self, info: Mapping[str, Any], moved: np.ndarray | bool) -> None:
        with nullcontext() if self.is_limited else suppress(EnvError):
            if (cost := find_cost(info, len(self.running))) is not None:
                self.running, self.is_given = np.where(moved, self.running + np.nan_to_num(cost), 0), True

    def end(self, env: int, counts: bool) -> None:
        self.ended += [float(self.running[env])] * counts
        self.running[env] = 0


def _keys(info: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Dotted, and without what a vector environment adds."""
    for key in info:
        if isinstance(key, str) and not key.startswith("final_") and not (key[:1] == "_" and key[1:] in info):
            yield from _keys(info[key], f"{prefix}{key}.") if isinstance(info[key], Mapping) else [prefix + key]


def _has_failed(step: Step, env: int, success: float | None) -> bool:
    """Of an episode that has ended. A robot's is truncated where its physics has `diverged`."""
    if success is not None:
        return not success
    return bool(step.terminated[env]) or bool(success_of(on_host(look_up(step.info, DIVERGED)), env))


@torch.no_grad()
def evaluate(
    policy: Controller,
    envs: Adapter,
    episodes: int,
    seed: int,
    deterministic: bool = True,
    is_cancelled: Callable[[], bool] = bool,
    in_detail: bool = True,
) -> Evaluation:
    """Each environment owes a fixed share of the episodes. Taking the first to end would favour the short ones."""
    if not isinstance(episodes, int | np.integer) or episodes < 1:
        raise SettingError(f"`episodes` should be a whole number from 1, not {episodes!r}.")
    envs.narrow_info(None if in_detail else keys_read())
    with pausing_after(envs):
        return _play(policy, envs, episodes, seed, deterministic, is_cancelled, in_detail)


def _play(
    policy: Controller,
    envs: Adapter,
    episodes: int,
    seed: int,
    deterministic: bool,
    is_cancelled: Callable[[], bool],
    in_detail: bool,
) -> Evaluation:
    count, random = envs.spaces.num_envs, Random(seed, "evaluation", policy.device)
    owed = (episodes + np.arange(count)) // count
    totals, steps = np.zeros(count), np.zeros(count, np.int64)
    returns, lengths, successes = [], [], []
    failures = 0
    obs, state = envs.reset(seed), torch.zeros(count, policy.state_size, dtype=torch.float32, device=policy.device)
    details, costs = _Details(policy.actions.discrete), _Costs(count, policy.config.cost_limit is not None)
    while owed.any():
        if is_cancelled():
            raise Cancelled
        for env in np.flatnonzero(owed == 0).tolist():
            envs.rest(env)
        noise = None if deterministic else random.normal(count, policy.actions.size)
        action, state = policy.advance(obs, state, noise)
        step = envs.step(action.nan_to_num())
        obs, ended = step.obs, step.terminated | step.truncated
        if policy.state_size:
            for env, executed in executed_actions(step.info, policy.actions).items():
                state = policy.took(state, env, executed)
            state = where_rows((ended if step.idle is None else ended | step.idle).to(policy.device), 0, state)
        moved = True if step.idle is None else ~step.idle.cpu().numpy()
        if step.idle is not None:  # a lost process takes its episodes along
            totals, steps = np.where(moved, totals, 0), np.where(moved, steps, 0)
        totals += np.where(moved, step.reward.cpu().numpy(), 0)
        costs.add(step.info, moved)
        if in_detail:
            details.add(action, step.info, moved & (owed > 0), steps > 0)
        steps += moved & (owed > 0)
        for env in np.flatnonzero(ended.cpu().numpy()).tolist():
            costs.end(env, bool(owed[env]))
            if owed[env]:
                owed[env] -= 1
                returns.append(float(totals[env]))
                lengths.append(int(steps[env]))
                successes.append(success_of(on_host(find_success(step.info)), env))
                failures += _has_failed(step, env, successes[-1])
            totals[env] = steps[env] = 0
        if (longest := steps.max()) >= LONG_EPISODE and not policy.config.max_episode_steps:
            _tell_of_long_episode(longest)
    known = [success for success in successes if success is not None]
    success_rate, spent = float(np.mean(known)) if known else None, costs.ended if costs.is_given else []
    return Evaluation(returns, lengths, success_rate, *details.means(), failures / episodes, spent)
