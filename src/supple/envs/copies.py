"""One or more `gymnasium.Env`s as an adapter. They reset in the step that ends an episode."""

from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from supple.config import Config
from supple.envs.adapter import Adapter
from supple.envs.info import StackedInfo
from supple.envs.masks import not_always_given
from supple.envs.parallel.spread import Spread
from supple.envs.records import Records
from supple.envs.step import Step
from supple.envs.stepper import Rules, Start, Stepped, Stepper
from supple.errors import EnvError
from supple.spaces import Groups, Spaces
from supple.spaces.fields import FORBIDDEN
from supple.system.conventions import MASK_KEY
from supple.system.seeds import derive_seed
from supple.system.tensors import Obs

_FLAG_TYPES = frozenset((bool, np.bool_))


class Copies(Adapter):
    """A simulator's state cannot be stored, but it can be reached again from its reset and the actions since.

    Args:
        envs: The copies that are in this process.
        spread: Where copies are in other processes too, or may move there. Its home holds `envs`.
    """

    can_limit_episodes = True

    def __init__(self, envs: list[gymnasium.Env], spread: Spread | None = None) -> None:
        for name in ("observation_space", "action_space"):
            if not hasattr(envs[0], name):
                raise EnvError(f"{type(envs[0].unwrapped).__name__} has no `{name}`. Set one from `gymnasium.spaces`.")
        count = len(envs) if spread is None else sum(spread.counts)
        spaces = Spaces(envs[0].observation_space, envs[0].action_space, count)
        super().__init__(envs[0] if count == 1 else envs, spaces)
        self.envs, self.spread, self.stepper = envs, spread, spread or Stepper(envs)
        self.all_real, self.all_false = torch.ones(count, dtype=torch.bool), torch.zeros(count, dtype=torch.bool)
        self.records = Records(count)
        self.resting: set[int] = set()
        self.forbidden: list[Tensor] = []  # for each copy's latest observation, if they have masks
        self.begun: Any = None  # the actions that the helpers have already got

    def bind(self, groups: Groups, config: Config) -> None:
        super().bind(groups, config)
        self.keeps_records = bool(config.resume_episodes)
        self.is_flat, self.has_choices = self.actions.is_flat, self.actions.masks.size > 0
        self.stepper.bind(Rules(config.max_episode_steps, self.keeps_records, self.has_choices))

    def hand_out(self) -> Any:
        return self.env if self.spread is None else self.spread.hand_out()

    def reset(self, seed: int) -> Obs:
        self.resting, self.begun = set(), None
        starts = self.stepper.reset([derive_seed(seed, "copy", number) for number in range(self.spaces.num_envs)])
        return self._after_resets([None] * len(starts), dict(enumerate(starts)))

    def _after_resets(self, rows: Sequence[Any], starts: Mapping[int, Start]) -> Obs:
        for number, start in starts.items():
            self.records.begin(number, start.record)
            if self.forbidden or start.mask is not None:
                self._note_mask(number, start.mask)
        obs = self.groups.from_rows(
            [starts[number].obs if number in starts else row for number, row in enumerate(rows)]
        )
        if self.forbidden:
            obs[FORBIDDEN] = torch.cat(self.forbidden)
            self.actions.masks.refuse_dead_ends(obs[FORBIDDEN])
        return obs

    def _note_mask(self, number: int, mask: Any, has_ended: bool = False) -> None:
        masks = self.actions.masks
        if mask is None and not has_ended:
            raise not_always_given()
        forbidden = masks.forbidden(np.ones(masks.size) if mask is None else [mask], 1)
        self.forbidden = self.forbidden or [forbidden] * self.spaces.num_envs
        self.forbidden[number] = forbidden

    def rest(self, index: int) -> None:
        if index not in self.resting:
            self.resting.add(index)
            self.records.begin(index, None)
            self.stepper.rest(index)

    def narrow_info(self, keys: Set[str] | None) -> None:
        if self.spread is not None:
            self.spread.info_keys = None if keys is None else tuple(keys)

    def begin(self, action: Tensor) -> None:
        if self.spread is not None and self.spread.remotes:
            self.begun = self._as_given(action)
            self.spread.begin(self.begun)

    def _as_given(self, action: Tensor) -> Any:
        """Each copy's action. An environment may keep it, or change it."""
        if self.is_flat:
            return [self.actions.in_own_type(row) for row in action.cpu().numpy().copy()]
        return self.actions.to_numpy(action).copy()

    def step(self, action: Tensor) -> Step:
        begun, self.begun = self.begun, None
        actions = self._as_given(action) if begun is None else begun
        if self.keeps_records:
            self.records.add(action.cpu().numpy() if self.is_flat else actions)
        stepped = self.stepper.step(actions)
        self.seconds += stepped.seconds
        self.processor_seconds += stepped.processor_seconds
        obs = successor = self.groups.from_rows(stepped.rows)
        if self.has_choices:
            self._add_masks(successor, stepped)
        if stepped.starts:
            obs = self._after_resets(stepped.rows, stepped.starts)
        elif self.forbidden:
            self.actions.masks.refuse_dead_ends(obs[FORBIDDEN])
        step = Step(
            obs,
            successor,
            self.per_env(stepped.rewards, torch.float32, "reward"),
            self._flags(stepped.terminated, "terminated"),
            self._flags(stepped.truncated, "truncated"),
            self.all_real,
            len(stepped.rows) - len(stepped.lost),
            StackedInfo(stepped.infos),
        )
        if not stepped.lost:
            return step
        idle = torch.zeros_like(step.real).index_fill_(0, torch.tensor(stepped.lost), True)
        return step._replace(real=~idle, idle=idle)

    def _flags(self, values: Sequence[Any], what: str) -> Tensor:
        is_plain = _FLAG_TYPES.issuperset(map(type, values))
        return self.all_false if is_plain and not any(values) else self.per_env(values, torch.bool, what)

    def _add_masks(self, successor: Obs, stepped: Stepped) -> None:
        if self.forbidden:
            for number, mask in enumerate(stepped.masks):
                self._note_mask(number, mask, stepped.terminated[number])
            successor[FORBIDDEN] = torch.cat(self.forbidden)
        elif stepped.infos[0].get(MASK_KEY) is not None:
            raise not_always_given()

    def send(self, action: Tensor) -> None:
        """To every copy, even if one of them fails."""
        with ExitStack() as stack:
            for env, own in zip(self.envs, self._as_given(action), strict=True):
                stack.callback(env.step, own)

    def close(self) -> None:
        if self.owned:
            self.stepper.close()

    def state_dict(self) -> dict[str, Any]:
        return {"copies": self.stepper.own_states(), "records": self.records.stored()}

    def resume(self, state: dict[str, Any], obs: Obs | None) -> bool:
        own, records = state.get("copies", []), state.get("records", [])
        self.stepper.load_own_states(own)
        if obs is None or not self.keeps_records or len(records) != self.spaces.num_envs or None in records:
            return False
        in_own_type = self.actions.in_own_type if self.is_flat else lambda action: action
        ends = self.stepper.repeat([(record, [*map(in_own_type, record["actions"].copy())]) for record in records])
        reached = self.groups.from_rows([end.obs for end in ends])
        if any(end.mask is not None for end in ends):
            for number, end in enumerate(ends):
                self._note_mask(number, end.mask, has_ended=True)
            reached[FORBIDDEN] = torch.cat(self.forbidden)
        for number, record in enumerate(records):
            self.records.begin(number, record, record["actions"])
        self.stepper.load_own_states(own)  # again, because repeating the steps has moved any counters
        return all(name in obs and torch.equal(reached[name], obs[name]) for name in reached)


def spread_of(envs: Adapter | None) -> Spread | None:
    return envs.innermost.spread if envs is not None and isinstance(envs.innermost, Copies) else None
