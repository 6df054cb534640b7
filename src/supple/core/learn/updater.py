"""Runs updates: what is due, with which noise and rates, eagerly or compiled."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from supple.accel import Accelerator
from supple.config import Config, Network
from supple.core.learn.networks import Learner
from supple.core.learn.objective import Objective
from supple.core.learn.optim import is_traceable
from supple.core.learn.update import Noise, Rates, Terms, update
from supple.core.record import Batch
from supple.errors import DivergenceError
from supple.nets.frozen import train_unless_frozen
from supple.nets.normalizers import Normalizer
from supple.nets.recurrent import recurrent_steps
from supple.spaces import Groups, Spaces
from supple.system.distributed import ALONE, Ranks
from supple.system.machine import CrowdWatch
from supple.system.seeds import Random, derive_seed
from supple.system.tensors import in_float32, to_device

MOST_SKIPS_IN_A_ROW = 100
MOST_UNROLLED_STEPS = 256  # of a GRU or LSTM. More would take minutes to build
FULL_RATE_FOR, RATE_HELD_FOR = 128_000, 1000  # updates, under `inverse_time`. Each new rate has to be sent to a GPU


class Updater:
    """Updates are compiled from the count `compile_from` on."""

    def __init__(
        self, learner: Learner, accelerator: Accelerator, compile_from: int | None, ranks: Ranks = ALONE
    ) -> None:
        self.learner, self.config, self.compile_from, self.ranks = learner, learner.config, compile_from, ranks
        for name in learner.steppers:
            learner.optimizer(name).ranks = ranks
        self.count = 0
        self.random = Random(self.config.seed, "update", learner.device)
        self.has_user_code = uses_user_code(self.config)
        self.eager = partial(_update, learner, ranks)
        self._compile = partial(accelerator.compile_anywhere, self.eager, "The update", learner, takes_gradients=True)
        self.compiled = self._compile()
        self.wait = accelerator.wait  # for the updates that were started
        adapts = self.config.threads == "auto" and learner.device.type == "cpu" and ranks.size == 1
        self.crowd = CrowdWatch() if adapts else None
        self._skips = [learner.optimizer(name).skipped_in_a_row for name in ("critic", "actor")]
        self._rates: tuple[tuple[float, ...], Tensor] | None = None

    @property
    def is_compiled(self) -> bool:
        return self.compile_from is not None and self.count >= self.compile_from and self.compiled.is_on

    def add_objective(self, make: Callable[[Learner], Objective]) -> None:
        """In the middle of a run, one that has no weights. Its terms come first, so it sees the plain losses."""
        with in_float32():
            self.learner.add_objective(make, is_first=True)
        self.recompile()

    def recompile(self) -> None:
        """The learner has changed in more than its tensors' values, which a GPU's graph would not notice."""
        self.compiled = self._compile()

    def __call__(self, batch: Batch, step: int, *, with_terms: bool = False) -> Terms:
        """One update. `step` sets the schedules; `with_terms` asks for its intermediate tensors."""
        return self._run(self.compiled if self.is_compiled else self.eager, batch, step, with_terms)

    def start(self, batch: Batch, step: int) -> None:
        """An update that may go on after this returns. Nothing may read or change the learner before `wait`."""
        self._run(self.compiled.start if self.is_compiled else self.eager, batch, step, False)

    def _run(self, function: Callable[..., Terms], batch: Batch, step: int, with_terms: bool) -> Terms:
        arguments = (batch, self.draw_noise(batch.weight.shape[0]), self.rates(step), *self.due(), with_terms)
        if self.crowd and torch.get_num_threads() > 1 and (not self.is_compiled or self.compiled.uses_pytorch):
            function = partial(self.crowd.run, function)
        if self.has_user_code:
            with self._seeding_user_code():
                terms = function(*arguments)
        else:
            terms = function(*arguments)
        self.count += 1
        return terms

    def build(self, batch: Batch, step: int, *, with_terms: bool) -> None:
        """Builds the native code of each kind of update. Nothing is learned, but random numbers are used up."""
        cycle = range(math.lcm(self.config.critic.delay, self.config.actor.delay))
        for due in set(map(self.due, cycle)) if self.is_compiled and self.learner.device.type == "cpu" else ():
            self.compiled.build(batch, self.draw_noise(batch.weight.shape[0]), self.rates(step), *due, with_terms)

    def due(self, later: int = 0) -> tuple[bool, bool]:
        """Whether the next update, or the one that many `later`, steps the critic, and the actor."""
        critic, actor, count = self.config.critic, self.config.actor, self.count + later
        return critic.learn and count % critic.delay == 0, actor.learn and count % actor.delay == 0

    def draw_noise(self, rows: int, random: Random | None = None) -> Noise:
        """Every rank draws that of the joined batch, and takes its own rows."""
        critic, joined, random = self.config.critic, rows * self.ranks.size, random or self.random
        normal = random.normal(2, joined, self.learner.actions.size)
        subset = random.uniform(critic.count) if critic.target_rule == "subset" else None
        dropout = random.uniform(3, critic.count, joined, sum(critic.hidden)) if critic.dropout else ()
        by_row = [*normal.unbind(), *dropout]
        own = {name: random.normal(joined, size) for name, size in self.learner.noise_sizes.items()}
        if joined > rows:
            by_row = [noise.narrow(-2, rows * self.ranks.index, rows) for noise in by_row]
            own = {name: noise.narrow(0, rows * self.ranks.index, rows) for name, noise in own.items()}
        return Noise(by_row[0], by_row[1], subset, *by_row[2:], own=own)  # type: ignore[misc, arg-type]

    def rates(self, step: int) -> Tensor:
        values = self.rate_values(step)
        if self._rates is None or self._rates[0] != values:
            self._rates = (values, to_device(torch.tensor(values, dtype=torch.float32), self.learner.device))
        return self._rates[1]

    def rate_values(self, step: int) -> tuple[float, ...]:
        """The fields of `Rates`."""
        config, critic, actor = self.config, self.config.critic, self.config.actor
        return (
            self.lr(critic, step),
            config.temperature.lr,
            self.lr(actor, step),
            self._tau(critic),
            self._tau(actor),
            self._average_tau(),
        )

    def _tau(self, settings: Network) -> float:
        return (self.config.tau if settings.tau is None else settings.tau) * (self.count % settings.target_period == 0)

    def _average_tau(self) -> float:
        actor = self.config.actor
        span = math.inf if actor.average_span is None else int(actor.average_span * self.count / actor.delay)
        return max(actor.average or 0, 1 / max(span, 1))

    def lr(self, settings: Network, step: int) -> float:
        if settings.schedule == "constant":
            return settings.lr
        if settings.schedule == "inverse_time":
            updates = max(self.count - self.count % RATE_HELD_FOR, FULL_RATE_FOR)
            return settings.lr * max(FULL_RATE_FOR / updates, min(settings.end_factor, 1))
        assert self.config.schedule_steps is not None
        done = min(step / self.config.schedule_steps, 1.0)
        if settings.schedule == "exponential":
            return settings.lr * settings.end_factor**done
        remaining = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return settings.lr * (settings.end_factor + (1 - settings.end_factor) * remaining)

    @contextmanager
    def _seeding_user_code(self) -> Iterator[None]:
        """Users' modules may draw from PyTorch's global stream, so it is seeded for them and then put back."""
        device = self.learner.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            seed = derive_seed(self.ranks.own_seed(self.config.seed), "user code", self.count)
            torch.default_generator.manual_seed(seed) if device.type == "cpu" else torch.manual_seed(seed)
            yield

    def skipped_in_a_row(self) -> int:
        return int(max(map(Tensor.item, self._skips)))

    def check_divergence(self) -> None:
        if self.skipped_in_a_row() >= MOST_SKIPS_IN_A_ROW:
            raise DivergenceError(
                f"Training diverged: {self.skipped_in_a_row()} updates in a row were not finite. The last good "
                "checkpoint, if there is one, is kept. Lower the learning rates, or set `normalize_observations`, "
                "`reward_scale` or `max_grad_norm`."
            )

    def sums(self) -> dict[str, Tensor]:
        return {name: self.learner.sums(name).sums for name in self.learner.metric_sums}

    def metrics(self, step: int, since: dict[str, Tensor] | None = None) -> dict[str, float]:
        """Means since the tallies were last cleared, or since an earlier copy of `sums()`."""
        if not self.count:
            return {}
        learner, config = self.learner, self.config
        metrics: dict[str, float] = {}
        for name in learner.metric_sums:
            metrics |= learner.sums(name).means(since[name] if since else 0)
        if learner.reward_scale.adaptive:
            metrics["train/reward_scale"] = float(learner.reward_scale.factor)
        for objective in learner.each_objective().values():
            metrics |= objective.metrics()
        return metrics | {
            "train/ent_coef": float(learner.temperature.alpha()),
            "train/learning_rate": self.lr(config.actor, step),
            "train/critic_learning_rate": self.lr(config.critic, step),
            "train/n_updates": self.count,
            "train/skipped_updates": sum(int(learner.optimizer(name).skipped) for name in ("critic", "actor")),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "random": self.random.state_dict(), "tallies": self.sums()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.random.load_state_dict(state["random"])
        for name, sums in state["tallies"].items():
            # Another release, or other objectives, may log other metrics.
            if name in self.learner.metric_sums and sums.shape == self.learner.sums(name).sums.shape:
                self.learner.sums(name).sums.copy_(sums)


def _update(
    learner: Learner,
    ranks: Ranks,
    batch: Batch,
    noise: Noise,
    rates: Tensor,
    critic_due: bool,
    actor_due: bool,
    with_terms: bool,
) -> Terms:
    """`update`, with what the networks need around it. This is what gets compiled."""
    # Users' modules may keep statistics, as BatchNorm does, which a skipped step has to leave as they were.
    nets = learner.trained_modules() if uses_user_code(learner.config) else ()
    statistics = [(buffer, buffer.clone()) for buffer in _batch_statistics(*nets)]
    with torch.enable_grad(), _in_training_mode(learner):
        terms = update(learner, batch, noise, Rates(*rates), critic_due, actor_due)
    for ok in (terms[name] for name in ("critic_ok", "actor_ok") if name in terms):
        for buffer, before in statistics:
            buffer.copy_(torch.where(ok, buffer, before))
    if ranks.size > 1 and (statistics or learner.critic.batch_norms):  # each rank's batches move them differently
        followers = (learner.target_actor, learner.target_critic, learner.average_actor)
        ranks.take_from_first(_batch_statistics(*learner.trained_modules(), *followers))
    return terms if with_terms else {}


@contextmanager
def _in_training_mode(learner: Learner) -> Iterator[None]:
    """Only users' modules, and cuDNN's recurrent cells, heed the mode. A frozen part stays in eval mode."""
    heeds = uses_user_code(learner.config) or learner.critic.encoder.readers or learner.actor.encoder.readers
    nets = learner.trained_modules() if heeds else []
    learns = {learner.actor: learner.config.actor.learn, learner.critic: learner.config.critic.learn}
    for net in nets:
        train_unless_frozen(net, learns=learns.get(net, True))
    try:
        yield
    finally:
        for net in nets:
            net.eval()


def _batch_statistics(*nets: nn.Module | None) -> list[Tensor]:
    modules = [module for net in nets if net is not None for module in net.modules()]
    return [buffer for module in modules if not isinstance(module, Normalizer) for buffer in module.buffers(False)]


def uses_user_code(config: Config) -> bool:
    parts = [part for net in (config.actor, config.critic) for part in (net.encoder, net.network, net.extra_loss)]
    parts += [config.actor.distribution, *config.objectives]
    return any(part is not None for part in parts) or config.critic.loss not in ("mse", "huber")


def why_eager(config: Config, spaces: Spaces, ranks: int, device: torch.device) -> str | None:
    """Why the update of these settings cannot be compiled, if that is known beforehand."""
    if ranks > 1:
        return "it exchanges gradients with other ranks"
    if not (is_traceable(config.actor) and is_traceable(config.critic)):
        return "it uses an optimiser other than plain Adam or AdamW"
    steps = recurrent_steps(config, Groups.stored(spaces.observation_space, config))
    if device.type == "cpu":
        return f"its GRU or LSTM takes {steps:,} steps, too many to unroll" if steps > MOST_UNROLLED_STEPS else None
    if uses_user_code(config):
        return "it calls your own modules or losses on a GPU"
    if steps:
        return "it holds a GRU or an LSTM, which cuDNN runs"
    return None
