"""The three kinds of base as action stages. Each one's record begins with the base's action, in the learner's units."""

import gymnasium
import torch
from torch import Tensor

from supple.config import Config
from supple.config.controllers import PI
from supple.config.values import as_listed
from supple.errors import SettingError
from supple.features.tracking import places_of
from supple.nets.actors import Actor
from supple.nets.carry import MemoryCarry
from supple.nets.stages import Last, Stage
from supple.spaces import ActionMap, Groups
from supple.spaces.fields import BASE_ACTION
from supple.system.tensors import Obs

ROUNDING = 1e-3  # in the learner's units
NEAR = 0.85  # of the largest correction: where the proportional term is that small, half of the correction is left


class Residual(Stage):
    """The networks read the first `feature_size` entries of the record."""

    def __init__(self, actions: ActionMap, config: Config) -> None:
        super().__init__()
        self.actions = ActionMap(actions.space, config.action_bounds)
        self.entries, self.reach = actions.size, 2 * config.residual_limit
        self.size = self.feature_size = actions.size

    def features(self, own: Tensor, last: Last, usual_error: Tensor | None) -> list[Tensor]:
        return [own[:, : self.feature_size]]

    def map(self, own: Tensor, last: Last, action: Tensor) -> Tensor:
        return (own[:, : self.entries] + self.reach * action.clamp(-1, 1)).clamp(-1, 1)

    def enforce(self, own: Tensor, last: Last, action: Tensor) -> Tensor:
        base = own[:, : self.entries]
        return action.clamp(base - self.reach, base + self.reach).clamp(-1, 1)


class OnOwnCode(Residual):
    """The user's code runs outside the networks, and its action comes beside the observation."""

    given_actions = (BASE_ACTION,)

    def see(self, own: Tensor, last: Last, obs: Obs) -> Tensor:
        return self.actions.from_env(obs[BASE_ACTION]).clamp(-1, 1)

    def along(self, last: Last, obs: Obs) -> Tensor:
        return self.see(last.action, last, obs)


class OnPolicy(Residual):
    """After its action, the record holds the state that the policy carries."""

    def __init__(self, actions: ActionMap, config: Config, actor: Actor, its_actions: ActionMap) -> None:
        super().__init__(actions, config)
        self.actor, self.its_actions = actor.requires_grad_(False).eval(), its_actions
        self.names, self.size = tuple(actor.encoder.groups.layout()), actions.size + actor.encoder.carry.size
        # A history of raw observations has no scale that a network could read, and a recurrent state has.
        last = getattr(actor.encoder.carry, "inner", actor.encoder.carry)
        self.reads_from = self.size - (last.size if isinstance(last, MemoryCarry) else 0)
        self.feature_size += self.size - self.reads_from

    def train(self, mode: bool = True) -> "OnPolicy":
        return self

    def see(self, own: Tensor, last: Last, obs: Obs) -> Tensor:
        action, state = self.actor({name: obs[name] for name in self.names}, own[:, self.entries :])
        return torch.cat([self.actions.from_env(self.its_actions.to_env(action)).clamp(-1, 1), state], 1)

    def features(self, own: Tensor, last: Last, usual_error: Tensor | None) -> list[Tensor]:
        return [own[:, : self.entries], *[own[:, self.reads_from :]] * (self.reads_from < self.size)]


class OnPI(Residual):
    """The correction fades out near the set point, where an integral is more exact than any network.

    The integral also follows the correction, at the loop's own rate (external reset feedback). Otherwise a quicker
    approach would leave it short of the value that holds the set point, and the loop would creep there.

    The record is [action, integral, what the integral gains in this step, the correction's share, has begun].
    """

    follows_actuator = True
    places: Tensor  # [measurement or set point, loop], in the `read` groups laid side by side
    kp: Tensor  # these four are [loop], in the learner's units
    ki: Tensor
    reset_rate: Tensor  # a step over the integral time
    start: Tensor

    def __init__(self, space: gymnasium.Space, actions: ActionMap, config: Config, loop: PI) -> None:
        super().__init__(actions, config)
        self.size, self.feature_size = 4 * self.entries + 1, 2 * self.entries
        self.read, places = places_of(Groups.read_by("actor", space, config), loop.pairs, "The PI")
        if len(places[0]) != self.entries:
            raise SettingError(
                f"The PI has {len(places[0])} loops, and the action has {self.entries} entries. Give a `measurement` "
                "and a `set_point` for each entry, in the action's order."
            )
        self.register_buffer("places", torch.tensor(places).long(), persistent=False)
        half_range = self.actions.half_range
        for name in ("kp", "ki"):
            gain = torch.where(half_range > 0, self._per_loop(loop, name) / half_range, 0)
            self.register_buffer(name, gain, persistent=False)
        rate = torch.where(self.kp * self.ki > 0, self.ki / self.kp, 0).clamp(max=1)
        self.register_buffer("reset_rate", rate, persistent=False)
        start = self.actions.from_env(self._per_loop(loop, "start")[None])[0]
        self.register_buffer("start", start.clamp(-1, 1) if loop.start is None else start, persistent=False)

    def _per_loop(self, loop: PI, name: str) -> Tensor:
        values = torch.tensor(as_listed(getattr(loop, name)) or [0], dtype=torch.float32)
        if len(values) not in (1, self.entries):
            raise SettingError(f"`{name}` of the PI has {len(values)} numbers. Give one, or {self.entries}.")
        return values.expand(self.entries)

    def see(self, own: Tensor, last: Last, obs: Obs) -> Tensor:
        """A loop that begins where the actuator's value is known takes over from it without a bump."""
        before, integral, gain, _, has_begun = own.split([self.entries] * 4 + [1], 1)
        flat = torch.cat([obs[name].reshape(obs[name].shape[0], -1).float() for name in self.read], 1)
        measured, set_point = (flat.index_select(1, places) for places in self.places)
        error = set_point - measured
        correction = last.action - before
        gain = gain + self.reset_rate * correction * (before.abs() < 1)
        was_obeyed = correction.abs() <= self.reach + ROUNDING  # or it would wind up during a takeover
        first = torch.where((last.exists > 0) & (self.ki != 0), last.action - self.kp * error, self.start)
        integral = torch.where(has_begun > 0, integral + gain * was_obeyed, first)
        wanted, gain = integral + self.kp * error, self.ki * error
        winds_up = (wanted.abs() >= 1) & (wanted * gain > 0)
        far = (self.kp * error / (NEAR * self.reach)).clamp(-1e3, 1e3).square()
        share = torch.where(self.kp * self.ki != 0, far / (1 + far), 1)
        parts = wanted.clamp(-1, 1), integral, torch.where(winds_up, 0, gain), share, torch.ones_like(has_begun)
        return torch.cat(parts, 1)

    def map(self, own: Tensor, last: Last, action: Tensor) -> Tensor:
        return super().map(own, last, action.clamp(-1, 1) * own[:, 3 * self.entries : -1])
