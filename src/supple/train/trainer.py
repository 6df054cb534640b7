"""The training state, and the three things done to it: act, record, update. It knows no environment."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from supple.config import Config
from supple.data import Batch, Obs, Step, Transition, map_tensors, to_device
from supple.distributed import ALONE, Ranks
from supple.learn.graphs import Graph
from supple.learn.networks import Learner
from supple.learn.updater import Updater
from supple.machine import Machine, find_device
from supple.policy import Policy
from supple.replay.ring import Ring
from supple.replay.sampler import Sampler
from supple.replay.symmetry import Symmetry
from supple.spaces import ActionMap, Groups, Spaces
from supple.tape import Tape
from supple.train.exploration import Explorer
from supple.train.soundness import check_step, tamed

BYTES_SAMPLED_AT_ONCE = 2**27


class Stored(NamedTuple):
    """What a step comes to, for each environment, on the learner's device."""

    real: Tensor
    restarts: Tensor
    running_return: Tensor | None


class Trainer:
    def __init__(self, spaces: Spaces, config: Config, machine: Machine, ranks: Ranks = ALONE) -> None:
        self.spaces, self.config, self.machine, self.ranks = spaces, config, machine, ranks
        own = _share_of(config, ranks)
        self.device = find_device(machine.device)
        self.groups = Groups.stored(spaces.observation_space, config)
        self.learner = Learner(spaces, config, self.device)
        self.updater = Updater(self.learner, spaces, machine.compile_from, ranks)
        self.policy = Policy(self.learner.deployed_actor(), spaces, config)
        self.actions = self.learner.actions
        self.explorer = Explorer(self.learner.actor, self.actions, spaces.num_envs, own, self.device)

        replay_device = find_device(config.replay.device) if config.replay.device else self.device
        self.ring = Ring(self.groups.layout(), self.actions.size, own.replay.capacity, spaces.num_envs, replay_device)
        own_actions = ActionMap(spaces.action_space, config.action_bounds)
        symmetry = Symmetry(self.groups, own_actions, config, replay_device) if config.symmetry else None
        self.sampler = Sampler(self.ring, self.groups, symmetry, own)
        batch_bytes = 2 * config.batch_size * config.history * self.ring.bytes_per_step
        self.batches_at_once = max(BYTES_SAMPLED_AT_ONCE // batch_bytes, 1)

        self.step_count = 0
        # Updates are owed from this step on, beyond this many. It moves when the rate changes or replay is refilled.
        self.origin = (config.learning_starts, 0)
        self.running_return = torch.zeros(spaces.num_envs, device=self.device)
        self.action_ahead: Tensor | None = None
        self.drawn_ahead: list[Batch] = []  # for the updates that are due, while the last ones ran
        self.before_drawing: dict[str, Any] = {}  # the state of replay's random stream
        self.unobserved: list[tuple[Obs, Tensor, Tensor | None]] = []  # stored, but not yet in the normalisers
        on_cpu = self.device.type == replay_device.type == "cpu"
        self.storing, self.observing = Tape(enabled=on_cpu), Tape(enabled=on_cpu and ranks.size == 1)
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
        seen = {name: tamed(obs[name]) for name in self.policy.layout}
        return self.explorer.act(to_device(seen, self.device), self.step_count < (self.config.random_steps or 0))

    def act_ahead(self, obs: Obs) -> None:
        """Under `overlap`, an action comes before the updates that are due. This lets a pause catch up on them."""
        self.action_ahead = self.act(obs)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Runs the updates that are due while the caller's block steps and records.

        The result is the same with and without a second thread. Only the compiled update gains by one, because it
        lets go of Python's lock for its whole length; a GPU works meanwhile by itself.
        """
        batches, self.drawn_ahead = self.drawn_ahead or list(self.batches(self.updates_due())), []
        if not (batches and self.updater.is_warm(len(batches)) and self.machine.has_spare_core()):
            for batch in batches:
                self.updater(batch, self.step_count)
            yield
            return
        # The calls hold their tensors, which are so freed here. The worker would give up the lock for each of them.
        calls, running = [], []
        try:
            for batch in batches:
                calls.append(self.updater.prepare(batch, self.step_count))
                running.append(self.worker.submit(calls[-1]))
            yield
            self.before_drawing = self.sampler.random.state_dict()
            self.drawn_ahead = list(self.batches(self.updates_due()))
        finally:
            for update in reversed(running):  # the last one first, so as to wake only once
                update.result()

    def put_back_batches(self) -> None:
        """Batches drawn ahead only save time. Once anything else may read or change replay, they are drawn anew."""
        if self.drawn_ahead:
            self.sampler.random.load_state_dict(self.before_drawing)
            self.drawn_ahead = []

    @torch.no_grad()
    def record(
        self, obs: Obs, action: Tensor, step: Step, envs: slice | None = None, *, more_follow: bool = False
    ) -> dict[str, Tensor]:
        """Stores a vector step, or with `envs` a worker's. Returns, for each field, whose values were sound.

        The normalisers take a worker's chunk at once, which costs what one of its steps would.
        """
        given = (obs, action, step._replace(obs={}, moved=0, info={}, idle=None))
        stored, sound = self.storing.run(self._store, *given) if envs is None else self._store(*given, envs)
        if self.config.normalize_observations or self._scales_rewards:
            self.unobserved.append((to_device(obs, self.device), stored.real, stored.running_return))
        if not more_follow or self.ranks.size > 1:  # ranks have to meet at every step
            self.update_normalizers()
        if envs is None:
            self.explorer.restart(stored.restarts)
        self.step_count, self.action_ahead = self.step_count + self.ranks.total(step.moved), None
        return sound

    def _store(
        self, obs: Obs, action: Tensor, step: Step, envs: slice | None = None
    ) -> tuple[Stored, dict[str, Tensor]]:
        real, sound = check_step(obs, step)
        ended = step.terminated | step.truncated
        transition = Transition(obs, action, step.reward, step.successor, step.terminated, ended, real)
        self.ring.add(to_device(transition, self.ring.device), envs)
        reward, terminated, ended, real = to_device((step.reward, step.terminated, ended, real), self.device)
        running_return = self._add_to_return(reward, terminated, real, envs) if self._scales_rewards else None
        return Stored(real, ended | ~real, running_return), sound

    @torch.no_grad()
    def update_normalizers(self) -> None:
        steps, self.unobserved = self.unobserved, []
        if len(steps) == 1:
            self.observing.run(self._observe, *steps[0])
        elif steps:
            self._observe(*map_tensors(lambda *parts: torch.cat(parts), *steps))

    @torch.no_grad()
    def record_nothing(self) -> None:
        """The other ranks record a step, and this one has none."""
        nothing = torch.zeros(self.config.num_envs or 1, device=self.device)
        obs = to_device(self.groups.zeros(len(nothing)), self.device)
        self._observe(obs, nothing.bool(), nothing if self._scales_rewards else None)
        self.step_count += self.ranks.total(0)

    @property
    def _scales_rewards(self) -> bool:
        return self.config.reward_scale == "auto" and self.config.critic.learn

    def _add_to_return(self, reward: Tensor, terminated: Tensor, real: Tensor, envs: slice | None) -> Tensor:
        before = self.running_return if envs is None else self.running_return[envs]
        running = torch.where(real, torch.add(reward, before, alpha=self.config.gamma), before)
        before.copy_(running * ~terminated)  # a time limit does not end the return that the critic has to hold
        return running

    def _observe(self, obs: Obs, real: Tensor, running_return: Tensor | None) -> None:
        """Every rank's normalisers see the rows of all ranks, and so stay the same."""
        if self.ranks.size > 1 and (self.config.normalize_observations or running_return is not None):
            names = [name for name, x in obs.items() if x.dtype in (torch.float32, torch.bool)]
            names = names if self.config.normalize_observations else []
            returns = [] if running_return is None else [running_return]
            real, *joined = self.ranks.join_rows([real, *(obs[name] for name in names), *returns])
            obs, running_return = obs | dict(zip(names, joined, strict=False)), joined[-1] if returns else None
        self.learner.observe(obs, real)
        if running_return is not None:
            self.learner.reward_scale.observe(running_return, real)

    def take_first_ranks_weights(self) -> None:
        self.ranks.take_from_first(list(self.learner.state_dict().values()) if self.ranks.size > 1 else ())

    def cut(self, where: Tensor) -> None:
        self.action_ahead = None
        self.ring.cut(where)
        self.explorer.restart(where)

    def updates_due(self) -> int:
        step, updates = self.origin
        owed = updates + math.floor((self.step_count - step) * self.config.updates_per_step + 1e-6)
        return max(owed - self.updater.count, 0)

    def batches(self, count: int) -> Iterator[Batch]:
        self.put_back_batches()
        for done in range(0, count, self.batches_at_once):
            for batch in self.sampler.sample(min(count - done, self.batches_at_once)):
                yield batch if self.ring.device == self.device else to_device(batch, self.device)

    def refill(self) -> None:
        """Replay is empty, so learning waits as it does at the start."""
        self.origin = (self.step_count + self.config.learning_starts, self.updater.count)

    def state_dict(self) -> dict[str, Any]:
        self.put_back_batches()
        return {
            "step_count": self.step_count,
            "origin": self.origin,
            "pace": (self.config.learning_starts, self.config.updates_per_step),
            "running_return": self.running_return.clone(),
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
            self.running_return.copy_(state["running_return"])
            self.action_ahead = to_device(state["action_ahead"], self.device)
        if state["pace"] != (self.config.learning_starts, self.config.updates_per_step):
            start = self.origin[0] - state["pace"][0] + self.config.learning_starts
            self.origin = (max(self.step_count, start), self.updater.count)


def _act(actor: Any, obs: Obs, state: Tensor, noise: Tensor) -> list[Tensor]:
    return list(actor(obs, state, noise))


def _share_of(config: Config, ranks: Ranks) -> Config:
    """The settings for what each rank does by itself: exploring, storing and sampling."""
    replay = config.replay.model_copy(update={"capacity": config.replay.capacity // ranks.size})
    own = {"seed": ranks.own_seed(config.seed), "batch_size": config.batch_size // ranks.size, "replay": replay}
    return config.model_copy(update=own)
