"""Runs updates: what is due, with which noise and rates, eagerly or compiled."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from supple.config import Config, Network
from supple.config.tree import to_stored
from supple.data import Batch, Random, derive_seed, to_device
from supple.distributed import ALONE, Ranks
from supple.errors import DivergenceError, FileError, warn
from supple.learn.graphs import Graph
from supple.learn.native import Call
from supple.learn.networks import Learner
from supple.learn.optim import is_traceable
from supple.learn.update import Noise, Rates, Terms, update
from supple.nets.normalizers import Normalizer
from supple.spaces import Groups, Spaces

MOST_SKIPS_IN_A_ROW = 100
TERMS = (
    *("q", "backup", "next_entropy", "critic_loss", "critic_ok", "edge_mass", "temperature_loss"),
    *("policy_action", "log_prob", "std", "actor_loss", "actor_ok", "alpha"),
)
# Settings that the update never reads, or gets as tensors or their shapes. Runs that differ only here share a graph.
_NOT_TRACED = {
    *("recipe", "env", "env_kwargs", "wrappers", "num_envs", "steps", "schedule_steps", "stop_at_return", "seed"),
    *("label", "init_from", "device", "threads", "compile", "eval_every", "eval_episodes", "checkpoint_every"),
    *("resume_episodes", "log_every", "log_info", "progress", "gamma", "n_step", "learning_starts", "random_steps"),
    *(
        "updates_per_step",
        "overlap",
        "reward_scale",
        "symmetry",
        "replay",
        "exploration",
        "workers",
        "cluster",
        "worker_timeout",
        "rank_timeout",
    ),
    *("lr", "tau", "schedule", "end_factor", "delay", "target_period", "initial"),
}


class Updater:
    def __init__(self, learner: Learner, spaces: Spaces, compile_from: int | None, ranks: Ranks = ALONE) -> None:
        self.learner, self.config, self.compile_from, self.ranks = learner, learner.config, compile_from, ranks
        for name in learner.steppers:
            learner.stepper(name).ranks = ranks
        self.count = 0
        self.random = Random(self.config.seed, "update", learner.device)
        self.identity = graph_identity(learner, spaces)
        self.graphs: dict[tuple[bool, bool, bool], Graph] = {}
        self.has_user_code = uses_user_code(self.config)
        self._rates: tuple[tuple[float, ...], Rates] | None = None

    @property
    def is_compiled(self) -> bool:
        return self.compile_from is not None and self.count >= self.compile_from

    def is_about_to_compile(self, updates: int) -> bool:
        return not self.graphs and self.compile_from is not None and self.compile_from < self.count + updates

    def is_warm(self, updates: int) -> bool:
        """Whether the next `updates` all run graphs that are already built."""
        kinds = {(*self._due(self.count + index), False) for index in range(updates)}
        return self.is_compiled and kinds <= self.graphs.keys()

    def _due(self, count: int) -> tuple[bool, bool]:
        critic, actor = self.config.critic, self.config.actor
        return critic.learn and count % critic.delay == 0, actor.learn and count % actor.delay == 0

    def __call__(self, batch: Batch, step: int, *, with_terms: bool = False) -> Terms:
        """One update. `step` sets the schedules; `with_terms` asks for its intermediate tensors."""
        due = self._due(self.count)
        inputs = (batch, self.draw_noise(len(batch.weight)), self.rates(step))
        terms = self._run_compiled(inputs, *due, with_terms) if self.is_compiled and any(due) else None
        if terms is None:
            terms = self._run_eagerly(inputs, *due)
        self.count += 1
        return terms

    def start(self, batch: Batch, step: int) -> None:
        """An update that may go on after this returns. Nothing may read or change the learner before `wait`."""
        self(batch, step)

    def wait(self) -> None:
        """Returns once the updates that were started are done."""

    def prepare(self, batch: Batch, step: int) -> Call:
        """An update that `is_warm`, for another thread to make. It goes by the normalisers as they are now."""
        graph = self.graph(*self._due(self.count))
        call = graph.prepare(batch, self.draw_noise(len(batch.weight)), self.rates(step))
        self.count += 1
        return call

    def graph(self, critic_due: bool, actor_due: bool, with_terms: bool = False) -> Graph:
        kind = (critic_due, actor_due, with_terms)
        if kind not in self.graphs:
            volatile = self.learner.statistics() if self.config.overlap and self.learner.device.type == "cpu" else []
            function = partial(_flat_update, kind=kind)
            self.graphs[kind] = Graph(self.learner, function, f"{self.identity} {kind}", volatile)
        return self.graphs[kind]

    def _run_eagerly(self, inputs: tuple[Batch, Noise, Rates], critic_due: bool, actor_due: bool) -> Terms:
        # Users' modules may keep statistics, as BatchNorm does, which a skipped step has to leave as they were.
        nets = (self.learner.actor, self.learner.critic) if self.has_user_code else ()
        statistics = [(buffer, buffer.clone()) for net in nets for buffer in net.buffers()]
        with torch.enable_grad(), self._training_mode():
            terms = update(self.learner, *inputs, critic_due, actor_due)
        if statistics and not all(terms.get(name, True) for name in ("critic_ok", "actor_ok")):
            for buffer, before in statistics:
                buffer.copy_(before)
        if self.ranks.size > 1 and (statistics or self.learner.critic.batch_norms):
            self.ranks.take_from_first(_batch_statistics(self.learner))
        return terms

    def _run_compiled(self, inputs: Any, critic_due: bool, actor_due: bool, with_terms: bool) -> Terms | None:
        graph = self.graph(critic_due, actor_due, with_terms)
        try:
            outputs = graph(*inputs)
        except (RuntimeError, FileError) as error:
            if graph.runner is not None:
                raise
            warn(f"Compiling the update failed, so it runs eagerly; compile=False skips the attempt. {error!s:.500}")
            self.compile_from = None
            return None
        return (
            {name: term.clone() for name, term in zip(TERMS, outputs, strict=True) if term.numel()}
            if with_terms
            else {}
        )

    def draw_noise(self, rows: int) -> Noise:
        """Every rank draws that of the joined batch, and takes its own rows."""
        critic, joined = self.config.critic, rows * self.ranks.size
        normal = self.random.normal(2, joined, self.learner.actions.size)
        subset = self.random.uniform(critic.count) if critic.target_rule == "subset" else None
        dropout = self.random.uniform(3, critic.count, joined, sum(critic.hidden)) if critic.dropout else ()
        by_row = [*normal.unbind(), *dropout]
        if joined > rows:
            by_row = [noise.narrow(-2, rows * self.ranks.index, rows) for noise in by_row]
        return Noise(by_row[0], by_row[1], subset, *by_row[2:])

    def rates(self, step: int) -> Rates:
        config = self.config
        lrs = (self.lr(config.critic, step), config.temperature.lr, self.lr(config.actor, step))
        taus = tuple(
            (config.tau if net.tau is None else net.tau) * (self.count % net.target_period == 0)
            for net in (config.critic, config.actor)
        )
        if self._rates is None or self._rates[0] != lrs + taus:
            self._rates = (lrs + taus, Rates(*to_device(torch.tensor(lrs + taus), self.learner.device)))
        return self._rates[1]

    def lr(self, settings: Network, step: int) -> float:
        if settings.schedule == "constant":
            return settings.lr
        assert self.config.schedule_steps is not None
        done = min(step / self.config.schedule_steps, 1.0)
        if settings.schedule == "exponential":
            return settings.lr * settings.end_factor**done
        remaining = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return settings.lr * (settings.end_factor + (1 - settings.end_factor) * remaining)

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        """Users' modules may draw from PyTorch's global stream, so it is seeded for them and then put back."""
        learner = self.learner
        if not self.has_user_code and not learner.critic.encoder.readers and not learner.actor.encoder.readers:
            yield
            return
        on_cpu = learner.device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else [learner.device], device_type=learner.device.type):
            seed = derive_seed(self.ranks.own_seed(self.config.seed), "user code", self.count)
            torch.default_generator.manual_seed(seed) if on_cpu else torch.manual_seed(seed)
            learner.actor.train()
            learner.critic.train()
            try:
                yield
            finally:
                learner.actor.eval()
                learner.critic.eval()

    def skipped_in_a_row(self) -> int:
        return max(int(self.learner.stepper(name).skipped_in_a_row) for name in ("critic", "actor"))

    def check_divergence(self) -> None:
        if self.skipped_in_a_row() >= MOST_SKIPS_IN_A_ROW:
            raise DivergenceError(
                f"Training diverged: {self.skipped_in_a_row()} updates in a row were not finite. The last good "
                "checkpoint, if there is one, is kept. Lower the learning rates, or set `normalize_observations`, "
                "`reward_scale` or `max_grad_norm`."
            )

    def sums(self) -> dict[str, Tensor]:
        return {name: self.learner.tally(name).sums for name in self.learner.tallies}

    def metrics(self, step: int, since: dict[str, Tensor] | None = None) -> dict[str, float]:
        """Means since the tallies were last cleared, or since an earlier copy of `sums()`."""
        if not self.count:
            return {}
        learner, config = self.learner, self.config
        metrics: dict[str, float] = {}
        for name in learner.tallies:
            metrics |= learner.tally(name).means(since[name] if since else 0)
        if learner.reward_scale.adaptive:
            metrics["train/reward_scale"] = float(learner.reward_scale.factor)
        return metrics | {
            "train/ent_coef": float(learner.temperature.alpha()),
            "train/learning_rate": self.lr(config.actor, step),
            "train/critic_learning_rate": self.lr(config.critic, step),
            "train/n_updates": self.count,
            "train/skipped_updates": sum(int(learner.stepper(name).skipped) for name in ("critic", "actor")),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "random": self.random.state_dict(), "tallies": self.sums()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.random.load_state_dict(state["random"])
        for name, sums in state["tallies"].items():
            if sums.shape == self.learner.tally(name).sums.shape:  # another release may log other metrics
                self.learner.tally(name).sums.copy_(sums)


def _batch_statistics(learner: Learner) -> list[Tensor]:
    """Each rank's batches move them differently. The normalisers are shared already."""
    nets = (learner.actor, learner.critic, learner.target_actor, learner.target_critic, learner.average_actor)
    modules = [module for net in nets if net is not None for module in net.modules()]
    return [buffer for module in modules if not isinstance(module, Normalizer) for buffer in module.buffers(False)]


def _flat_update(learner: Learner, batch: Batch, noise: Noise, rates: Rates, kind: tuple[bool, ...]) -> list[Tensor]:
    critic_due, actor_due, with_terms = kind
    with torch.enable_grad():
        terms = update(learner, batch, noise, rates, critic_due, actor_due)
    return [terms.get(name, batch.weight.new_zeros(0)) for name in TERMS] if with_terms else [terms["alpha"]]


def graph_identity(learner: Learner, spaces: Spaces) -> str:
    stored = to_stored(learner.config)
    traced = {name: value for name, value in stored.items() if name not in _NOT_TRACED}
    for section in ("actor", "critic", "temperature"):
        traced[section] = {name: value for name, value in stored[section].items() if name not in _NOT_TRACED}
    return json.dumps([traced, learner.temperature.is_learned, spaces.to_stored() | {"num_envs": None}])


def uses_user_code(config: Config) -> bool:
    parts = [part for net in (config.actor, config.critic) for part in (net.encoder, net.network, net.extra_loss)]
    return any(part is not None for part in parts) or config.critic.loss not in ("mse", "huber")


def why_eager(config: Config, spaces: Spaces, ranks: int = 1) -> str | None:
    """Why these settings cannot be compiled, if they cannot."""
    if ranks > 1:
        return "it exchanges gradients with other ranks"
    if uses_user_code(config):
        return "it calls your own modules or losses"
    if not (is_traceable(config.actor) and is_traceable(config.critic)):
        return "it uses an optimiser other than plain Adam or AdamW"
    has_lists = any(group.kind == "sequence" for group in Groups.stored(spaces.observation_space, config))
    if has_lists or config.recurrent.memory or config.recurrent.read_history:
        return "it holds a GRU or an LSTM"
    return None
