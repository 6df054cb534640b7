"""Scoring a policy by whole episodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from supple.collect.episodes import on_host, success_of
from supple.data import Random, where_rows
from supple.envs.adapter import Adapter
from supple.envs.info import find_success
from supple.errors import EnvError, SettingError, warn
from supple.policy import Policy

LONG_EPISODE, LONGEST_EPISODE = 10_000, 1_000_000


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`, and the event of `Callback.on_evaluation`.

    `success_rate` is the mean of `info["is_success"]` (or `"success"`) at the episodes' ends; None without it.
    """

    returns: list[float]
    lengths: list[int]
    success_rate: float | None

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    def metrics(self) -> dict[str, float]:
        metrics = {"eval/mean_reward": self.mean_return, "eval/mean_ep_length": float(np.mean(self.lengths))}
        return metrics if self.success_rate is None else metrics | {"eval/success_rate": self.success_rate}


class Cancelled(Exception):
    """An evaluation was given up."""


def _tell_of_long_episode(steps: int) -> None:
    message = f"An episode of the evaluation has not ended after {steps:,} steps. Set `max_episode_steps`."
    if steps >= LONGEST_EPISODE:
        raise EnvError(message)
    if steps == LONG_EPISODE:
        warn(message)


@torch.no_grad()
def evaluate(
    policy: Policy,
    envs: Adapter,
    episodes: int,
    seed: int,
    deterministic: bool = True,
    is_cancelled: Callable[[], bool] = bool,
) -> Evaluation:
    """Each environment owes a fixed share of the episodes. Taking the first to end would favour the short ones."""
    if not isinstance(episodes, int | np.integer) or episodes < 1:
        raise SettingError(f"`episodes` should be a whole number from 1, not {episodes!r}.")
    count, random = envs.spaces.num_envs, Random(seed, "evaluation", policy.device)
    owed = (episodes + np.arange(count)) // count
    totals, steps = np.zeros(count), np.zeros(count, np.int64)
    returns, lengths, successes = [], [], []
    obs, state = envs.reset(seed), torch.zeros(count, policy.state_size, dtype=torch.float32, device=policy.device)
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
            state = where_rows((ended if step.idle is None else ended | step.idle).to(policy.device), 0, state)
        moved = True if step.idle is None else ~step.idle.cpu().numpy()
        totals += np.where(moved, step.reward.cpu().numpy(), 0)
        steps += moved & (owed > 0)
        for env in np.flatnonzero(ended.cpu().numpy()).tolist():
            if owed[env]:
                owed[env] -= 1
                returns.append(float(totals[env]))
                lengths.append(int(steps[env]))
                successes.append(success_of(on_host(find_success(step.info)), env))
            totals[env] = steps[env] = 0
        if (longest := steps.max()) >= LONG_EPISODE and not policy.config.max_episode_steps:
            _tell_of_long_episode(longest)
    known = [success for success in successes if success is not None]
    return Evaluation(returns, lengths, float(np.mean(known)) if known else None)
