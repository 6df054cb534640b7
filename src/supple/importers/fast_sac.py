"""FastSAC's checkpoints. UniLab and holosoma build the same networks, and store them under different keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from supple.config.tree import Tree, merge
from supple.errors import FileError
from supple.importers import layouts
from supple.importers.files import SUPPORTED
from supple.importers.layouts import Layout
from supple.importers.source import Moments, Net, Source, Statistics, Tensors


class Dialect(NamedTuple):
    library: str
    suffix: str  # of the keys of networks and optimisers
    normalizer_suffix: str
    mean_layer: str
    mean_limit: float | None
    actor_group: str
    critic_group: str


UNILAB = Dialect("UniLab", "", "", "fc_mu", 10.0, "obs", "critic")
HOLOSOMA = Dialect("holosoma", "_state_dict", "_state", "fc_mu.0", None, "actor_obs", "critic_obs")

_SETTINGS_OF_ARGUMENT = {
    "gamma": ["gamma"],
    "tau": ["tau"],
    "num_steps": ["n_step"],
    "batch_size": ["batch_size"],
    "policy_frequency": ["actor.delay"],
    "actor_learning_rate": ["actor.lr"],
    "critic_learning_rate": ["critic.lr"],
    "alpha_learning_rate": ["temperature.lr"],
    "use_autotune": ["temperature.learn"],
    "weight_decay": ["actor.weight_decay", "critic.weight_decay"],
}
_BUFFERS = {"action_scale", "action_bias", "q_support"}
_NO_MIRRORS = (
    "holosoma trained with symmetry, but its mirror maps are not in the checkpoint. To go on with them, set "
    "`symmetry`, and double `batch_size`, which counts the mirror images here."
)


def read_fast_sac(content: Any, path: Path, squash: bool | None) -> Source:
    """`squash` is the user's word on the tanh, which UniLab's files do not record."""
    dialect = _dialect(content, path)
    args = content.get("args") or {}
    if args.get("use_cnn_encoder"):
        raise FileError(f"{path} was trained with `use_cnn_encoder`. supple imports only holosoma's plain networks.")
    actor_state, critic_state, target_state = (
        content[key + dialect.suffix] for key in ("actor", "qnet", "qnet_target")
    )
    optimizers = {key: content.get(f"{key}_optimizer{dialect.suffix}") for key in ("actor", "q", "alpha")}
    actor_layout = Layout.of_actor(actor_state, "net", [dialect.mean_layer, "fc_logstd"])
    critic_layout = Layout.of_critics(critic_state, "qnets.{}.net")
    layouts.refuse_strangers({*actor_state, *critic_state} - _BUFFERS, [actor_layout, critic_layout], path)

    squash = bool(args.get("use_tanh", True)) if squash is None else squash
    scale, bias = actor_state["action_scale"].float(), actor_state["action_bias"].float()
    if not squash:  # then the source applies neither
        scale, bias = torch.ones_like(scale), torch.zeros_like(bias)
    actor = actor_layout.convert(actor_state)
    critic, target = (fold_weights(critic_layout.convert(state), scale, bias) for state in (critic_state, target_state))
    alpha = float(content["log_alpha"].detach().double().exp())
    support = critic_state["q_support"]

    actor_inputs, critic_inputs = layouts.input_size(actor), layouts.input_size(critic) - len(scale)
    statistics = [
        _statistics(content.get(f"{role}obs_normalizer{dialect.normalizer_suffix}")) for role in ("", "critic_")
    ]
    settings = {
        "recipe": "fast_sac",
        "normalize_observations": any(statistics),
        "actor": layouts.shape_settings(actor) | layouts.adam_settings(optimizers["actor"]),
        "actor.squash": squash,
        "actor.mean_limit": dialect.mean_limit,
        "critic": layouts.shape_settings(critic) | layouts.adam_settings(optimizers["q"]),
        "critic.count": len(critic["head.weight"]),
        "critic.atoms": len(support),
        "critic.support": support[[0, -1]].tolist(),
        "temperature": {name: x for name, x in layouts.adam_settings(optimizers["alpha"]).items() if name == "lr"},
        "temperature.initial": alpha,
        # The source measures entropy in the environment's units, with this same 1e-6.
        "temperature.entropy_ratio": args.get("target_entropy_ratio", 0) + float((scale + 1e-6).log().mean()),
    }
    moments = {
        "actor": actor_layout.moments(actor_state, optimizers["actor"]),
        "critic": fold_moments(critic_layout.moments(critic_state, optimizers["q"]), scale, bias),
        # The source's temperature loss is α·(...) where ours is log α·(...), so its gradient is α times ours.
        "temperature": layouts.scaled(layouts.temperature_moments(optimizers["alpha"]), 1 / alpha),
    }
    sizes = {"policy": actor_inputs, "critic": critic_inputs}
    return Source(
        library=dialect.library,
        settings=merge(merge({}, settings), _stored_settings(args)),
        actor=Net(actor, actor_inputs, tuple(args.get("actor_obs_keys", [dialect.actor_group])), statistics[0]),
        critic=Net(critic, critic_inputs, tuple(args.get("critic_obs_keys", [dialect.critic_group])), statistics[1]),
        target_critic=target,
        moments=moments,
        action_shape=(len(scale),),
        action_bounds=((bias.double() - scale).tolist(), (bias.double() + scale).tolist()),
        observation_space=spaces.Dict([(name, spaces.Box(-np.inf, np.inf, (size,))) for name, size in sizes.items()]),
        has_privileged_critic=True,
        acts_in_env_bounds=False,
        updates_per_vector_step=args.get("num_updates"),
        capacity_per_env=args.get("buffer_size"),
        learning_starts_per_env=args.get("learning_starts"),
        losses={"symmetry": _NO_MIRRORS} if args.get("use_symmetry") else {},
    )


def _dialect(content: Any, path: Path) -> Dialect:
    keys = list(content) if isinstance(content, Mapping) else []
    for dialect in (UNILAB, HOLOSOMA):
        if f"actor{dialect.suffix}" in keys and "fc_logstd.weight" in content[f"actor{dialect.suffix}"]:
            return dialect
    holds = f"the keys {keys!s:.200}" if keys else f"a {type(content).__name__}"
    raise FileError(f"{path} holds {holds}, and no FastSAC actor. {SUPPORTED}")


def _stored_settings(args: Mapping[str, Any]) -> Tree:
    """holosoma's `args`, under our names."""
    settings = {name: args[key] for key, names in _SETTINGS_OF_ARGUMENT.items() if key in args for name in names}
    if "log_std_min" in args:
        settings["actor.log_std_bounds"] = (args["log_std_min"], args["log_std_max"])
    if args.get("max_grad_norm", 0) > 0:
        settings |= {f"{role}.max_grad_norm": args["max_grad_norm"] for role in ("actor", "critic")}
    if not args.get("amp", True):
        settings["precision"] = "float32"
    return settings


def _statistics(state: Mapping[str, Tensor] | None) -> Statistics | None:
    return Statistics(state["_mean"].flatten(), state["_std"].flatten(), state["count"]) if state else None


def fold_weights(critic: Tensors, scale: Tensor, bias: Tensor) -> Tensors:
    """The source's critic reads scale·a + bias where ours reads a, and W(scale·a + bias) = (W·scale)a + W·bias."""
    layer = layouts.first_layer(critic)
    for_obs, for_action = _split(critic[f"{layer}.weight"], len(scale))
    return critic | {
        f"{layer}.weight": torch.cat([for_obs, for_action * scale[:, None]], 1),
        f"{layer}.bias": critic[f"{layer}.bias"] + bias[None] @ for_action,
    }


def fold_moments(moments: Moments, scale: Tensor, bias: Tensor) -> Moments:
    """The gradient of a folded weight is (g − bias·g_b) / scale, where g_b is that of the layer's bias.

    Its mean square needs E[g·g_b], which Adam does not keep. So with a bias this takes the largest value that it can
    have, and errs towards small steps.
    """
    if not moments:
        return {}
    weight, offset = moments["body.linears.0.weight"], moments["body.linears.0.bias"]
    inverse, bias = torch.where(scale > 0, 1 / scale, 0)[:, None], bias[:, None]
    (first_obs, first), (second_obs, second) = (_split(weight[key], len(scale)) for key in ("exp_avg", "exp_avg_sq"))
    first = (first - bias * offset["exp_avg"]) * inverse
    second = ((second.sqrt() + bias.abs() * offset["exp_avg_sq"].sqrt()) * inverse).square()
    folded = {"exp_avg": torch.cat([first_obs, first], 1), "exp_avg_sq": torch.cat([second_obs, second], 1)}
    return moments | {"body.linears.0.weight": weight | folded}


def _split(weight: Tensor, actions: int) -> tuple[Tensor, Tensor]:
    """[critic, input, unit], into the rows that read the observation and those that read the action."""
    return weight[:, :-actions], weight[:, -actions:]
