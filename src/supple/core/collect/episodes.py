"""Returns, lengths and `info` of the training episodes, and warnings about steps that were not stored."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from supple.config import Config
from supple.core.collect.rounds import Rounds
from supple.core.record import Record
from supple.envs.info import find_success, look_up
from supple.errors import SettingError, warn

WINDOW = 100  # episodes in `rollout/` means, as in Stable-Baselines3
EARLIEST = 16  # episodes that later ones are compared with
MOST_PENDING = 256
MOST_WARNINGS = 5


@dataclass(frozen=True)
class Episode:
    """The event of `Callback.on_episode`: a training episode that has ended.

    Attributes:
        env_index: Which of the parallel environments it ran in.
        episode_return: The sum of its rewards.
        length: Its number of steps.
        success: `info["is_success"]` or `info["success"]` at its last step, or `None` if there is neither.
    """

    env_index: int
    episode_return: float
    length: int
    success: float | None


def step_table(record: Record, sound: Tensor) -> Tensor:
    """All that `Episodes` reads of a step: [reward, notable, terminated, truncated, real, idle, *sound; env]."""
    reward, terminated, truncated, real = record.reward, record.terminated, record.truncated, record.real
    idle = torch.zeros_like(real) if record.idle is None else record.idle
    notable = terminated | truncated | idle | ~(real & sound.all(0))
    flags = torch.cat([torch.stack([notable, terminated, truncated, real, idle]), sound])
    return torch.cat([reward[None], flags.float()])


class _Pending(NamedTuple):
    step_count: int
    table: Tensor
    success: Any
    searching: Any
    logged: dict[str, Any]
    first_env: int  # a worker's step covers only its own environments


class Episodes:
    """Steps on a GPU wait in a list and are read back together, so that the loop need not wait at each."""

    def __init__(
        self, envs: int, fields: tuple[str, ...], config: Config, ranks: int, is_searching: Callable[[], Tensor] | None
    ) -> None:
        self.is_searching = is_searching  # says whose episode has had a noise that fades
        self.fields, self.log_info = fields, config.log_info  # the fields are those whose soundness a table holds
        self.returns, self.lengths = np.zeros(envs), np.zeros(envs, np.int64)
        self.ones, self.nothing_notable = np.ones(envs, np.int64), np.zeros(envs, np.float32).tobytes()
        self.recent: deque[tuple[float, int, float | None]] = deque(maxlen=WINDOW)
        self.rounds = Rounds(envs)
        self.warm_up, self.stride = max(config.learning_starts, config.random_steps or 0), envs * ranks
        self.earliest: list[float] = []
        self.latest: deque[float] = deque(maxlen=EARLIEST)  # of those that did not search
        self.endings: deque[tuple[int, bool]] = deque(maxlen=WINDOW)  # each one's length, and whether it terminated
        self.count = self.dropped = 0
        self.info_sums: dict[str, list[float]] = {}
        self.pending: list[_Pending] = []
        self.ended: list[Episode] = []  # until `settle` hands them out
        self.warned: set[str] = set()

    def add(self, table: Tensor, info: Mapping[str, Any], step_count: int, envs: slice | None = None) -> None:
        if table.is_cpu and envs is None and not self.log_info and not self.pending:
            rows = table.numpy()
            if rows[1].tobytes() == self.nothing_notable:  # as most steps are. These are NumPy's quickest forms
                self.returns += rows[0].astype(np.float64)
                self.lengths += self.ones
                return
        logged = {key: _kept(look_up(info, key)) for key in self.log_info}
        may_have_ended = not table.is_cpu or table.numpy()[2:4].any()
        success = _kept(find_success(info)) if may_have_ended else None
        kept = table if table.is_cpu else table.clone()
        searching = self.is_searching() if may_have_ended and self.is_searching else None
        self.pending.append(_Pending(step_count, kept, success, searching, logged, envs.start if envs else 0))
        if table.is_cpu or len(self.pending) >= MOST_PENDING:
            self._read_pending()

    def settle(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        self._read_pending()
        ended, self.ended = self.ended, []
        return ended

    def _read_pending(self) -> None:
        pending, self.pending = self.pending, []
        for step in pending:
            self._account(step)

    def _account(self, step: _Pending) -> None:
        table = step.table.cpu().numpy()
        flags = table[2:] != 0
        (terminated, truncated, real, idle), sound = flags[:4], flags[4:]
        if not (real | idle).all():
            self._warn_once("time-outs", _NO_FINAL_OBSERVATION)
        if not sound.all():
            self._report_unsound(step, ~sound & ~idle)
        envs = slice(step.first_env, step.first_env + len(idle))
        returns, lengths = self.returns[envs], self.lengths[envs]
        returns[idle], lengths[idle] = 0, 0  # an environment whose process was lost resets in the middle of an episode
        # In place of a reward that is not finite, 0 would flatter an episode in which every step has a cost.
        rewards = np.where(sound[self.fields.index("reward")], table[0], returns / np.maximum(lengths, 1))
        returns += np.where(idle, 0, rewards)
        lengths += ~idle
        for key, value in step.logged.items():
            if value is not None:
                numbers = as_numbers(value, key)
                numbers = numbers[~idle] if len(numbers) == len(idle) else numbers
                sums = self.info_sums.setdefault(key, [0.0, 0.0])
                sums[0] += float(numbers[np.isfinite(numbers)].sum())
                sums[1] += float(np.isfinite(numbers).sum())
        ended = np.flatnonzero(terminated | truncated).tolist()
        success = on_host(step.success) if ended else None
        for env in ended:
            episode = Episode(envs.start + env, float(returns[env]), int(lengths[env]), success_of(success, env))
            self.ended.append(episode)
            self.recent.append((episode.episode_return, episode.length, episode.success))
            self.endings.append((episode.length, bool(terminated[env])))
            if len(self.earliest) < EARLIEST and self.count <= len(self.earliest):  # an older run's are lost
                self.earliest.append(episode.episode_return)
        if ended:
            indices = envs.start + np.array(ended)
            searched = np.zeros(len(ended), bool) if step.searching is None else step.searching.cpu().numpy()[indices]
            self.latest.extend(returns[ended][~searched].tolist())
            may_count = step.step_count - lengths[ended] * self.stride >= self.warm_up
            # A round of several environments would have to wait for another episode, and the score would lag.
            self.rounds.add(indices, returns[ended], may_count & ~(searched & (len(self.returns) == 1)), self.lengths)
        self.count += len(ended)
        returns[ended], lengths[ended] = 0, 0

    def _report_unsound(self, step: _Pending, unsound: np.ndarray) -> None:
        self.dropped += int(unsound.any(0).sum())
        for field, env in (np.argwhere(unsound) + np.array([0, step.first_env])).tolist():
            if len(self.warned) < MOST_WARNINGS:
                self._warn_once(
                    f"{env} {field}",
                    f"Environment {env} gave a NaN, infinite or huge {self.fields[field]} at step {step.step_count}. "
                    "Such steps are left out of replay and the normalisers, and counted in `rollout/dropped_steps`.",
                )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)

    def forget(self, envs: Any) -> None:
        self.returns[envs], self.lengths[envs] = 0, 0
        self.rounds.forget(envs)

    def take_metrics(self) -> dict[str, float]:
        metrics = {f"info/{key}": total / count for key, (total, count) in self.info_sums.items() if count}
        self.info_sums = {}
        if self.recent:
            returns, lengths, successes = zip(*self.recent, strict=True)
            metrics |= {"rollout/ep_rew_mean": float(np.mean(returns)), "rollout/ep_len_mean": float(np.mean(lengths))}
            if known := [success for success in successes if success is not None]:
                metrics["rollout/success_rate"] = float(np.mean(known))
        return (
            metrics | {"time/episodes": self.count} | ({"rollout/dropped_steps": self.dropped} if self.dropped else {})
        )

    def state_dict(self) -> dict[str, Any]:
        names = ("recent", "earliest", "latest", "endings", "count", "dropped", "info_sums", "returns", "lengths")
        return {name: getattr(self, name) for name in names} | {"rounds": self.rounds.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.recent.extend(state["recent"])
        self.rounds.load_state_dict(state["rounds"])
        self.earliest.extend(state["earliest"])
        self.latest.extend(state["latest"])
        self.endings.extend(state["endings"])
        self.count, self.dropped, self.info_sums = state["count"], state["dropped"], state["info_sums"]
        if state["returns"].shape == self.returns.shape:
            self.returns, self.lengths = state["returns"].copy(), state["lengths"].copy()


_NO_FINAL_OBSERVATION = (
    "The simulator resets in the same step and gives no final observation, so its time-outs are not learned from. "
    "To learn from them, have it give one (in Isaac Lab, `cfg.compute_final_obs`; in mjlab, `cfg.auto_reset=False`). "
    "Under action masks that observation needs its mask too: in `observe`, pass `next_action_masks`."
)


def _kept(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def as_numbers(value: Any, key: str) -> np.ndarray:
    try:
        return np.asarray(on_host(value), np.float64).reshape(-1)
    except (TypeError, ValueError):
        raise SettingError(f"info[{key!r}] is not a number for each environment, so it cannot be logged.") from None


def success_of(successes: Any, env: int) -> float | None:
    """None where `info` says nothing of success, or something that is no flag for each environment."""
    try:
        success = float(successes[env].item() if hasattr(successes[env], "item") else successes[env])
    except (TypeError, ValueError, LookupError, RuntimeError):
        return None
    return None if np.isnan(success) else success
