"""Steps some `gymnasium.Env`s in turn, and resets those that end. A helper process runs this without PyTorch."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import gymnasium

from supple.envs.finders import find_masks
from supple.envs.info import COST
from supple.envs.layers import load_own_state, own_state
from supple.errors import EnvError

QUICK_SECONDS = 1e-4  # of a step that is not worth reading the processor's clock for


class Rules(NamedTuple):
    limit: int | None = None  # steps of an episode
    keeps_records: bool = False  # of how each episode began
    has_choices: bool = False  # so that there may be masks


class Start(NamedTuple):
    """The beginning of an episode."""

    obs: Any
    mask: Any
    record: dict[str, Any] | None  # what it takes to begin it again


class Stepped(NamedTuple):
    """A step of each copy, as the environments gave it."""

    rows: Sequence[Any]  # the observations, before any reset
    rewards: Sequence[Any]
    terminated: Sequence[Any]
    truncated: Sequence[Any]
    infos: Sequence[Mapping[str, Any]]
    masks: Sequence[Any]  # empty where there are none
    starts: dict[int, Start]  # by the number of the copy that was reset
    seconds: float
    processor_seconds: float
    lost: Sequence[int] = ()  # copies that took no step, and were only reset


@dataclass
class Copy:
    """What is known of an environment beside itself."""

    number: int
    length: int = 0  # of the running episode, under a `limit`
    find_mask: Callable[[Any, Any], Any] | None = None
    start: Start | None = None  # of the running episode
    is_resting: bool = False


class Stepper:
    """Arguments and results have an entry for each of its copies, in the order of their numbers."""

    def __init__(self, envs: list[gymnasium.Env], first: int = 0) -> None:
        self.envs, self.copies = envs, [Copy(first + place) for place in range(len(envs))]
        self.rules = Rules()
        self.has_masks = self.has_resting = self.is_quick = False

    def bind(self, rules: Rules) -> None:
        self.rules = rules

    def reset(self, seeds: Sequence[int]) -> list[Start]:
        self.has_resting = False
        return [self._reset(place, seed) for place, seed in enumerate(seeds)]

    def rest(self, number: int) -> None:
        self.copies[number - self.copies[0].number].is_resting = self.has_resting = True

    def step(self, actions: Sequence[Any]) -> Stepped:
        started, worked = perf_counter(), None if self.is_quick else thread_time()
        if self.has_resting:
            results = [self._step_or_rest(place, action) for place, action in enumerate(actions)]
        else:
            results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        try:
            if len(results[0]) == 6 or self.has_resting:
                results = list(map(_with_cost_in_info, results))
            rows, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except (TypeError, ValueError):
            raise _not_five(results) from None
        if type(infos[0]) is not dict or None in infos:
            infos = tuple(map(_checked_info, infos))
        if self.rules.limit:
            truncated = self._with_time_limit(truncated, self.rules.limit)
        masks = list(map(_mask_of, self.copies, rows, infos)) if self.has_masks else []
        starts = {}
        if any(terminated) or any(truncated):  # an environment may write over what it gave when it resets
            ends = [bool(one or other) for one, other in zip(terminated, truncated, strict=True)]
            rows = tuple(_kept(row) if end else row for row, end in zip(rows, ends, strict=True))
            infos, masks = tuple(map(dict, infos)), _kept(masks)
            starts = {self.copies[place].number: self._reset(place, None) for place, end in enumerate(ends) if end}
        seconds = perf_counter() - started
        on_core, self.is_quick = seconds if worked is None else thread_time() - worked, seconds < QUICK_SECONDS
        return Stepped(rows, rewards, terminated, truncated, infos, masks, starts, seconds, on_core)

    def _step_or_rest(self, place: int, action: Any) -> Any:
        copy = self.copies[place]
        if copy.is_resting and copy.start:
            return copy.start.obs, 0.0, False, False, {}
        return self.envs[place].step(action)

    def _with_time_limit(self, truncated: Sequence[Any], limit: int) -> tuple[bool, ...]:
        for copy in self.copies:
            copy.length += not copy.is_resting
        return tuple(bool(own) or copy.length >= limit for own, copy in zip(truncated, self.copies, strict=True))

    def _reset(self, place: int, seed: int | None) -> Start:
        env, copy, record = self.envs[place], self.copies[place], None
        if self.rules.keeps_records:
            random = None if seed is not None else env.unwrapped.np_random.bit_generator.state
            record = {"seed": seed, "random": random, "own": deepcopy(own_state(env))}
        (obs, info), copy.length, copy.is_resting = _checked_reset(env, seed), 0, False
        if self.rules.has_choices and copy.find_mask is None:
            copy.find_mask = find_masks(env, obs, info)
            self.has_masks |= copy.find_mask is not None
        mask = _kept(_mask_of(copy, obs, info))
        if "torch" in sys.modules:
            from supple.envs.host import OnHost, is_off_host, to_host

            if is_off_host(obs):
                self.envs[place], obs = env if isinstance(env, OnHost) else OnHost(env), to_host(obs)
        copy.start = Start(obs, mask, record)
        return copy.start

    def repeat(self, episodes: Sequence[tuple[dict[str, Any], Sequence[Any]]]) -> list[Start]:
        """Begins each episode again from its record, takes its actions, and gives where they lead."""
        return [self._repeat(place, *episode) for place, episode in enumerate(episodes)]

    def _repeat(self, place: int, record: dict[str, Any], actions: Sequence[Any]) -> Start:
        env, copy = self.envs[place], self.copies[place]
        load_own_state(env, deepcopy(record.get("own", [])))  # a curriculum may advance in `reset`
        if record["random"] is not None:
            env.unwrapped.np_random.bit_generator.state = record["random"]
        obs, mask, _ = self._reset(place, record["seed"])
        for action in actions:
            obs, _, terminated, truncated, info = _with_cost_in_info(self.envs[place].step(action))
            mask = _kept(_mask_of(copy, obs, info))
            if terminated or truncated:
                break
        copy.length = len(actions)
        return Start(obs, mask, None)

    def own_states(self) -> list[Any]:
        return [own_state(env) for env in self.envs]

    def load_own_states(self, states: Sequence[Any]) -> None:
        for env, own in zip(self.envs, states, strict=False):
            load_own_state(env, deepcopy(own))  # the environment may keep it, and change it

    def take(self, numbers: Sequence[int]) -> list[tuple[Copy, gymnasium.Env]]:
        """Gives these copies away."""
        pairs = list(zip(self.copies, self.envs, strict=True))
        self._hold([pair for pair in pairs if pair[0].number not in numbers])
        return [pair for pair in pairs if pair[0].number in numbers]

    def put(self, pairs: Sequence[tuple[Copy, gymnasium.Env]]) -> None:
        """Takes over what another's `take` gave."""
        self._hold(sorted([*zip(self.copies, self.envs, strict=True), *pairs], key=lambda pair: pair[0].number))

    def _hold(self, pairs: Sequence[tuple[Copy, gymnasium.Env]]) -> None:
        self.copies[:], self.envs[:] = [copy for copy, _ in pairs], [env for _, env in pairs]
        self.has_resting = any(copy.is_resting for copy in self.copies)
        self.has_masks = any(copy.find_mask for copy in self.copies)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _mask_of(copy: Copy, obs: Any, info: Any) -> Any:
    if copy.is_resting and copy.start:
        return copy.start.mask
    return None if copy.find_mask is None else copy.find_mask(obs, info)


def _kept(value: Any) -> Any:
    """A copy of an observation or a mask. `deepcopy` would refuse a tensor that has a gradient."""
    if isinstance(value, Mapping):
        return {key: _kept(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_kept, value))
    return value.detach().clone() if hasattr(value, "detach") else deepcopy(value)


def _checked_reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, Any]:
    try:
        result = env.reset() if seed is None else env.reset(seed=seed)
    except TypeError as error:
        if not re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise
        raise EnvError(
            f"{error}. Write it as Gymnasium's API asks: `def reset(self, *, seed=None, options=None)`, with "
            "`super().reset(seed=seed)` as its first line."
        ) from None
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping | None):
        raise EnvError("The environment's `reset` should return (obs, info), as Gymnasium's API asks.")
    return result


def _with_cost_in_info(result: Any) -> Any:
    """Safety-Gymnasium's `step` gives the cost as the third of six values."""
    if len(result) != 6:
        return result
    obs, reward, cost, terminated, truncated, info = result
    return obs, reward, terminated, truncated, {**_checked_info(info), COST: cost}


def _checked_info(info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping | None):
        raise EnvError(f"The environment's `step` gave {info!r:.80} as its `info`. Give a dict, such as {{}}.")
    return {} if info is None else info


def _not_five(results: list[Any]) -> EnvError:
    wrong = next(result for result in results if not isinstance(result, tuple | list) or len(result) != 5)
    what = f"{len(wrong)} values" if isinstance(wrong, tuple | list) else f"{wrong!r:.80}"
    return EnvError(
        f"The environment's `step` returned {what}. Gymnasium's API asks for five: "
        "obs, reward, terminated, truncated, info."
    )
