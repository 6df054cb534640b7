"""Everything that an update reads and changes: the networks, their targets and their optimisers."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from supple.config import Config, Network
from supple.core.learn import target_rules
from supple.core.learn.metrics import MetricSums
from supple.core.learn.objective import Objective, Role, Terms
from supple.core.learn.optim import Optimizer, Weights, make_optimizer
from supple.core.learn.temperature import Temperature
from supple.core.record import Batch
from supple.errors import CodeError
from supple.nets.actors import Actor
from supple.nets.choices import OpenChoices
from supple.nets.critics import Critics
from supple.nets.heads import HEADS, CategoricalHead
from supple.nets.layers import MLP
from supple.nets.normalizers import RewardScale
from supple.nets.patches import outline
from supple.nets.recurrent import ListReader, Memory
from supple.nets.stages import Chain, actions_behind
from supple.spaces import Spaces
from supple.system.seeds import derive_seed
from supple.system.tensors import Obs, in_float32

Net = TypeVar("Net", Actor, Critics)
SATURATED = 0.99  # an action beyond this counts as stuck at its bound


class Learner(nn.Module):
    """Provisional. `update.py` holds the losses; this holds what they act on."""

    def __init__(self, spaces: Spaces, config: Config, device: torch.device, chain: Chain | None = None) -> None:
        super().__init__()
        self.spaces, self.config, self.device = spaces, config, device
        self.actions = actions_behind(chain, spaces, config)
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(derive_seed(config.seed, "weights"))
            self.head = HEADS[config.critic.head](config.critic)
            self.actor = Actor(spaces.observation_space, self.actions, config, chain)
            self.critic = Critics(spaces.observation_space, self.actions, self.head.size, config, chain)
        if config.critic.learn:
            self.actor.encoder.borrow_pixels(self.critic.encoder)
        self.target_critic = target_copy(self.critic)
        self.target_actor = target_copy(self.actor) if config.actor.target else None
        self.average_actor = target_copy(self.actor) if config.actor.average else None
        self.temperature = Temperature(config.temperature, self.actions)
        self.reward_scale = RewardScale(config)
        self.open_choices = OpenChoices(self.actions)
        self.objectives = nn.ModuleDict()
        self.noise_sizes: dict[str, int] = {}  # of the objectives that want noise
        self.choose_rules(auto="min")
        self.to(device)

        has_recurrence = any(isinstance(module, nn.RNNBase) for module in self.modules())
        automatic = torch.bfloat16 if _computes_in_bf16(device) and not has_recurrence else None
        self.half_type = {"bf16": torch.bfloat16, "fp16": torch.float16, "auto": automatic}.get(config.precision)
        plain_adam = Network(betas=config.critic.betas, eps=config.critic.eps)
        # The optimisers. Checkpoints hold their counters under this name.
        self.steppers = nn.ModuleDict(
            {
                "critic": self._optimizer(self.critic, config.critic),
                "temperature": make_optimizer(dict(self.temperature.named_parameters()), plain_adam, {}, False),
                "actor": self._optimizer(self.actor, config.actor),
            }
        )
        edge_mass = ["edge_mass"] if isinstance(self.head, CategoricalHead) else []
        self.metric_sums = nn.ModuleDict(
            {
                "critic": MetricSums(
                    ["critic_loss", "critic_grad_norm", "q_mean", "target_min", "target_max", *edge_mass]
                ),
                "temperature": MetricSums(["ent_coef_loss"]),
                "actor": MetricSums(["actor_loss", "actor_grad_norm", "entropy", "std", "action_saturation"]),
            }
        )
        self._built = self._outline()
        self.to(device).eval()

    def add_objective(self, make: Callable[["Learner"], Objective], *, is_first: bool = False) -> None:
        """It is known, also in checkpoints, by the name of its class."""
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(derive_seed(self.config.seed, "objective", len(self.objectives)))
            objective = make(self)
        name, weights = type(objective).__name__, trained_weights(objective)
        if name in self.objectives:
            raise CodeError(f"`objectives` has two classes named {name}. Give one of them another name.")
        if set(objective.modules()) & set(self.modules()):
            raise CodeError(
                f"The objective {name} keeps the learner, or a network of it, as an attribute. Use the `learner` that "
                "its methods are given, or keep a `copy.deepcopy`."
            )
        others, own = self.each_objective(), {name: objective.to(self.device).eval()}
        self.objectives = nn.ModuleDict(own | others if is_first else others | own)
        if weights:
            settings = getattr(self.config, objective.learns_with)
            factors = dict.fromkeys(weights, objective.lr / settings.lr) if objective.lr and settings.lr else {}
            optimizer = make_optimizer(weights, settings, factors, self.half_type == torch.float16)
            self.steppers[name] = optimizer.to(self.device)
        for metric in objective.logs:
            self.metric_sums[f"{name} {metric}".replace(".", " ")] = MetricSums([metric]).to(self.device)
        if objective.noise_size:
            self.noise_sizes[name] = objective.noise_size

    def each_objective(self) -> dict[str, Objective]:
        return dict(self.objectives)  # type: ignore[arg-type]

    def trained_modules(self) -> list[nn.Module]:
        return [self.actor, self.critic, *(own for name, own in self.objectives.items() if name in self.steppers)]

    def _outline(self) -> dict[str, str]:
        return outline(nn.ModuleDict({"actor": self.actor, "critic": self.critic}))

    def replaced_parts(self) -> dict[str, str]:
        """Those that the user has put into the networks since they were built."""
        return dict(self._outline().items() - self._built.items())

    @torch.no_grad()
    def reset(self, seed: int, networks: tuple[Role, ...] = ("actor", "critic")) -> None:
        """Gives these networks, their targets and their optimisers a new start. The normalisers and replay stay."""
        config = self.config.model_copy(update={"seed": derive_seed(self.config.seed, "reset", seed)})
        with in_float32():
            fresh = Learner(self.spaces, config, self.device, self.actor.encoder.chain)
        for role in networks:
            weights, trained = dict(getattr(fresh, role).named_parameters()), trained_weights(getattr(self, role))
            for name in (role, f"target_{role}", f"average_{role}"):
                for key in trained if (net := getattr(self, name, None)) is not None else ():
                    net.get_parameter(key).copy_(weights[key])  # type: ignore[union-attr]
            self.optimizer(role).load_moments(fresh.optimizer(role).moments())

    def _optimizer(self, net: Actor | Critics, settings: Network) -> Optimizer:
        lr = self.config.recurrent.lr
        lr_factors = {
            name: lr / settings.lr
            for prefix, module in net.named_modules()
            if lr is not None and settings.lr and isinstance(module, ListReader | Memory)
            for name, _ in module.named_parameters(prefix)
        }
        hidden = net.body.matrices("body") if isinstance(net.body, MLP) else ()
        return make_optimizer(trained_weights(net), settings, lr_factors, self.half_type == torch.float16, hidden)

    def choose_rules(self, auto: str) -> None:
        """With `auto` in the place of that word."""
        reduction = self.config.actor.reduction
        self.target_rule = target_rules.target_rule(self.config.critic, auto)
        self.actor_reduction = target_rules.ACTOR_REDUCTIONS[auto if reduction == "auto" else reduction]

    def autocast(self) -> AbstractContextManager[Any]:
        """Only the networks' products are cast: they return float32, and so targets and losses are float32."""
        if self.half_type is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.half_type, cache_enabled=False)

    def backup_actor(self) -> Actor:
        return self.actor if self.target_actor is None else self.target_actor

    def deployed_actor(self) -> Actor:
        return self.actor if self.average_actor is None else self.average_actor

    def prepared(self, batch: Batch) -> Batch:
        for objective in self.each_objective().values():
            batch = objective.prepare(self, batch)
        return batch

    def step_critic(self, loss: Tensor, batch: Batch, terms: Terms, noise: Terms, lr: Tensor) -> dict[str, Tensor]:
        loss, ok, norm = self._step("critic", loss, batch, terms, noise, lr)
        for batch_norm in self.critic.batch_norms:
            batch_norm.keep_latest(ok)
        used = batch.weight[:, None] > 0
        metrics = {
            "critic_loss": loss / self.critic.count,
            "critic_grad_norm": norm,
            "q_mean": (terms["q"] * batch.weight[:, None]).mean() / self.reward_scale.factor,
            "target_min": torch.where(used, terms["backup"], torch.inf).min() / self.reward_scale.factor,
            "target_max": torch.where(used, terms["backup"], -torch.inf).max() / self.reward_scale.factor,
        }
        self.sums("critic").add({**terms, **metrics}, ok & used.any())
        return {"critic_loss": loss, "critic_ok": ok, "alpha": self.temperature.alpha()}

    def step_temperature(self, loss: Tensor, terms: Terms, lr: Tensor) -> dict[str, Tensor]:
        # A batch that the critic could not learn from says nothing about α either.
        guarded = torch.where(terms["critic_ok"], loss, torch.nan)
        ok, _ = self.steppers["temperature"](guarded, dict(self.temperature.named_parameters()), lr)
        self.sums("temperature").add({"ent_coef_loss": loss}, ok)
        return {"temperature_loss": loss, "alpha": self.temperature.alpha()}

    def step_actor(self, loss: Tensor, batch: Batch, terms: Terms, noise: Terms, lr: Tensor) -> dict[str, Tensor]:
        loss, ok, norm = self._step("actor", loss, batch, terms, noise, lr)
        amounts = self.actions.continuous
        saturated = (terms["policy_action"][..., : amounts or 1].abs() > SATURATED) & (amounts > 0)
        metrics = {
            "actor_loss": loss,
            "actor_grad_norm": norm,
            "entropy": -(terms["log_prob"] * batch.weight).mean(),
            "std": terms["std"],
            "action_saturation": saturated.float().mean(),
        }
        self.sums("actor").add(metrics, ok)
        return {"actor_loss": loss, "actor_ok": ok, "alpha": self.temperature.alpha()}

    def _step(
        self, role: Role, loss: Tensor, batch: Batch, terms: Terms, noise: Terms, lr: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Adds the objectives' terms, and moves the network and the objectives that learn with it.

        Returns the whole loss, whether the network's step was taken, and its gradient's norm.
        """
        logged, owners = [], {}
        for name, objective in self.each_objective().items():
            given = {**terms, "loss": loss} | ({"noise": noise[name]} if name in noise else {})
            result = getattr(objective, f"{role}_loss")(self, batch, given)
            term, metrics = result if isinstance(result, tuple) else (result, {})
            if unknown := metrics.keys() - set(objective.logs):
                raise CodeError(f"The objective {name} returns the metrics {sorted(unknown)}. Name them in its `logs`.")
            loss = loss if term is None else loss + term
            logged += [(f"{name} {metric}".replace(".", " "), {metric: x.mean()}) for metric, x in metrics.items()]
            if name in self.steppers and objective.learns_with == role:
                owners[name] = self._optimized(name, objective)
        gradients = {name: self.optimizer(name).gradients(loss, own, is_shared=True) for name, own in owners.items()}
        ok, norm = self.optimizer(role)(loss, self._optimized(role, getattr(self, role)), lr)
        for name, own in owners.items():
            self.optimizer(name).step_with(gradients[name], loss, own, lr)
        for name, values in logged:
            self.sums(name).add(values, ok)
        return loss, ok, norm

    def _optimized(self, name: str, net: Actor | Critics | Objective) -> Weights:
        """The weights that the optimiser `name` was made for. Some may have been frozen since."""
        known, weights = self.optimizer(name).shapes, dict(net.named_parameters())
        for unknown in (trained_weights(net).keys() - known.keys()) | (known.keys() - weights.keys()):
            raise CodeError(
                f"The weight `{unknown}` of the {name} has been unfrozen, added or removed since the agent was made, "
                "so the optimiser does not fit. Make it trainable in your module's `__init__`: it can then be frozen "
                "and unfrozen at any time."
            )
        return {key: weights[key] for key in known}

    @torch.no_grad()
    def move_targets(self, terms: Terms, critic_tau: Tensor, actor_tau: Tensor, average_tau: Tensor) -> None:
        """θ′ ← θ′ + τ(θ − θ′), except after a skipped step."""
        polyak_average(self.target_critic, self.critic, critic_tau * terms.get("critic_ok", 1))
        if self.target_actor is not None:
            polyak_average(self.target_actor, self.actor, actor_tau * terms.get("actor_ok", 1))
        if self.average_actor is not None and "actor_ok" in terms:
            polyak_average(self.average_actor, self.actor, average_tau * terms["actor_ok"])
        for objective in self.each_objective().values():
            objective.after_update(self, terms)

    def observe(self, obs: Obs, real: Tensor) -> None:
        """A frozen network keeps its normaliser too."""
        for net, settings in ((self.actor, self.config.actor), (self.critic, self.config.critic)):
            if settings.learn:
                net.encoder.inputs.observe(obs, real)

    @torch.no_grad()
    def value(self, obs: Obs, action: Tensor) -> Tensor:
        """[critic, batch] at `gamma`, in the environment's reward units. Each row counts as an episode's start."""
        carry = self.critic.encoder.carry
        obs, _ = carry.open(obs, action.new_zeros(len(action), carry.size))
        return self.head.mean(self.head.decode(self.critic(obs, action[None])))[0, ..., -1] / self.reward_scale.factor

    def optimizer(self, name: str) -> Optimizer:
        return self.steppers[name]  # type: ignore[return-value]

    def sums(self, name: str) -> MetricSums:
        return self.metric_sums[name]  # type: ignore[return-value]


def trained_weights(net: Actor | Critics | Objective) -> Weights:
    borrowed = () if isinstance(net, Objective) else tuple(f"encoder.pixels.{key}." for key in net.encoder.borrowed)
    return {
        name: weight
        for name, weight in net.named_parameters()
        if weight.requires_grad and not name.startswith(borrowed)
    }


def _computes_in_bf16(device: torch.device) -> bool:
    """Cards before Ampere only emulate it."""
    if device.type != "cuda":
        return device.type == "xpu"
    return torch.cuda.is_bf16_supported(including_emulation=False)


def target_copy(net: Net) -> Net:
    """A copy with no gradient that shares the normalisers."""
    inputs = net.encoder.inputs
    return copy.deepcopy(net, {id(inputs): inputs}).requires_grad_(False)


def polyak_average(target: nn.Module, net: nn.Module, tau: Tensor) -> None:
    for old, new in zip(target.parameters(), net.parameters(), strict=True):
        if old is not new:
            old.addcmul_(new - old, tau)
    for kept, current in zip(target.buffers(), net.buffers(), strict=True):
        if kept is not current:  # BatchNorm's statistics, or those of a user's module
            kept.copy_(torch.where(tau > 0, current, kept))
