"""The training state, and the three things done to it: act, record, update. It knows no environment."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from supple.config import Config
from supple.data import Batch, Obs, Step, Transition, to_device
from supple.learn.graphs import Graph
from supple.learn.learner import Learner
from supple.learn.updater import Updater
from supple.machine import Machine, find_device
from supple.policy import Policy
from supple.replay.ring import Ring
from supple.replay.sampler import Sampler
from supple.replay.symmetry import Symmetry
from supple.spaces import ActionMap, Groups, Spaces
from supple.train.exploration import Explorer

LARGEST_VALUE = 1e15  # anything larger comes from a simulator that blew up, and its square would overflow
BYTES_SAMPLED_AT_ONCE = 2**27


class Trainer:
    def __init__(self, spaces: Spaces, config: Config, machine: Machine) -> None:
        self.spaces, self.config, self.machine = spaces, config, machine
        self.device = find_device(machine.device)
        self.groups = Groups.stored(spaces.observation_space, config)
        self.learner = Learner(spaces, config, self.device)
        self.updater = Updater(self.learner, spaces, machine.compile_from)
        self.policy = Policy(self.learner.deployed_actor(), spaces, config)
        self.actions = self.learner.actions
        self.explorer = Explorer(self.learner.actor, self.actions, spaces.num_envs, config, self.device)

        replay_device = find_device(config.replay.device) if config.replay.device else self.device
        self.ring = Ring(
            self.groups.layout(), self.actions.size, config.replay.capacity, spaces.num_envs, replay_device
        )
        own_actions = ActionMap(spaces.action_space, config.action_bounds)
        symmetry = Symmetry(self.groups, own_actions, config, replay_device) if config.symmetry else None
        self.sampler = Sampler(self.ring, self.groups, symmetry, config)
        batch_bytes = 2 * config.batch_size * config.history * self.ring.bytes_per_step
        self.batches_at_once = max(BYTES_SAMPLED_AT_ONCE // batch_bytes, 1)

        self.step_count = 0
        # Updates are owed from this step on, beyond this many. It moves when the rate changes or replay is refilled.
        self.origin = (config.learning_starts, 0)
        self.running_return = torch.zeros(spaces.num_envs, device=self.device)
        self.action_ahead: Tensor | None = None
        # It starts its thread only when first used.
        self.worker = ThreadPoolExecutor(1, "supple-update", torch.set_num_threads, (machine.threads,))

    @torch.no_grad()
    def act(self, obs: Obs) -> Tensor:
        """An exploring action in the learner's units. Whatever the observation holds, it is finite."""
        if self.action_ahead is not None:
            action, self.action_ahead = self.action_ahead, None
            return action
        # Acting is compiled on an accelerator, once the update has shown that compiling works there.
        if self.device.type != "cpu" and self.explorer.actor is self.learner.actor and self.updater.is_warm(1):
            graph = Graph(self.learner.actor, _act, "act")
            self.explorer.actor = lambda *inputs: [output.clone() for output in graph(*inputs)]
        seen = {name: _tamed(obs[name]) for name in self.policy.layout}
        return self.explorer.act(to_device(seen, self.device), self.step_count < (self.config.random_steps or 0))

    def act_ahead(self, obs: Obs) -> None:
        """Under `overlap`, an action comes before the updates that are due. This lets a pause catch up on them."""
        self.action_ahead = self.act(obs)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Runs the updates that are due while the caller's block runs, which must not touch this trainer.

        The result is the same with and without a second thread. Only the compiled update gains by one, because it
        lets go of Python's lock for its whole length; a GPU works meanwhile by itself.
        """
        batches, step = list(self.batches(self.updates_due())), self.step_count

        def run() -> None:
            for batch in batches:
                self.updater(batch, step)

        if not (batches and self.updater.is_warm(len(batches)) and self.machine.has_spare_core()):
            run()
            yield
            return
        running = self.worker.submit(run)
        try:
            yield
        finally:
            running.result()

    @torch.no_grad()
    def record(self, obs: Obs, action: Tensor, step: Step) -> dict[str, Tensor]:
        """Stores a vector step. Returns, for each field, which environments' values were sound."""
        fields = {
            "reward": [step.reward],
            **{f"observation {name!r}": [x, step.successor[name]] for name, x in obs.items()},
        }
        sound = {name: _is_sound(parts) for name, parts in fields.items() if parts[0].is_floating_point()}
        real = torch.stack([step.real, *sound.values()]).all(0)
        transition = Transition(
            obs, action, step.reward, step.successor, step.terminated, step.terminated | step.truncated, real
        )
        stored = to_device(transition, self.ring.device)
        self.ring.add(stored)
        local = stored if self.ring.device == self.device else to_device(transition, self.device)
        self.learner.observe(local.obs, local.real)
        if self.learner.reward_scale.adaptive and self.config.critic.learn:
            # A time limit does not end the return that the critic has to hold.
            updated = torch.add(local.reward, self.running_return, alpha=self.config.gamma)
            self.running_return = torch.where(local.real, updated, self.running_return)
            self.learner.reward_scale.observe(self.running_return, local.real)
            self.running_return = self.running_return * ~local.terminated
        self.explorer.restart(local.ended | ~local.real)
        self.step_count, self.action_ahead = self.step_count + step.moved, None
        return sound

    def cut(self, where: Tensor) -> None:
        self.action_ahead = None
        self.ring.cut(where)
        self.explorer.restart(where)

    def updates_due(self) -> int:
        step, updates = self.origin
        owed = math.floor((self.step_count - step) * self.config.updates_per_step + 1e-6)
        return max(updates + owed - self.updater.count, 0)

    def batches(self, count: int) -> Iterator[Batch]:
        for done in range(0, count, self.batches_at_once):
            for batch in self.sampler.sample(min(count - done, self.batches_at_once)):
                yield batch if self.ring.device == self.device else to_device(batch, self.device)

    def refill(self) -> None:
        """Replay is empty, so learning waits as it does at the start."""
        self.origin = (self.step_count + self.config.learning_starts, self.updater.count)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step_count": self.step_count,
            "origin": self.origin,
            "pace": (self.config.learning_starts, self.config.updates_per_step),
            "running_return": self.running_return,
            "action_ahead": self.action_ahead,
            "updater": self.updater.state_dict(),
            "explorer": self.explorer.state_dict(),
            "sampler": self.sampler.random.state_dict(),
            "predict": self.policy.random.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_count, self.origin = state["step_count"], state["origin"]
        self.updater.load_state_dict(state["updater"])
        self.explorer.load_state_dict(state["explorer"])
        self.sampler.random.load_state_dict(state["sampler"])
        self.policy.random.load_state_dict(state["predict"])
        if state["running_return"].shape == self.running_return.shape:
            self.running_return = state["running_return"].to(self.device)
            self.action_ahead = to_device(state["action_ahead"], self.device)
        if state["pace"] != (self.config.learning_starts, self.config.updates_per_step):
            start = self.origin[0] - state["pace"][0] + self.config.learning_starts
            self.origin = (max(self.step_count, start), self.updater.count)


def _act(actor: Any, obs: Obs, state: Tensor, noise: Tensor) -> list[Tensor]:
    return list(actor(obs, state, noise))


def _tamed(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0).clamp(-LARGEST_VALUE, LARGEST_VALUE) if x.is_floating_point() else x


def _is_sound(parts: list[Tensor]) -> Tensor:
    """False for NaN too."""
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1).abs().amax(1) < LARGEST_VALUE
