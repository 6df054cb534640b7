"""Stable-Baselines3's SAC, TD3 and DDPG, and sb3-contrib's TQC.

The zip's `data` is JSON. An object in it is a pickle, which is never decoded, beside its attributes as plain values
or text, which are all that is read here.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from supple.config.tree import Tree, merge
from supple.errors import FileError
from supple.importers import layouts
from supple.importers.files import SUPPORTED, load_tensors
from supple.importers.layouts import Layout
from supple.importers.source import Net, Source

_ACTIVATIONS = {name: name.lower() for name in ("ReLU", "SiLU", "ELU", "Tanh", "GELU", "Mish")} | {
    "LeakyReLU": "leaky_relu"
}
_PLAIN_EXTRACTORS = ("FlattenExtractor", "CombinedExtractor")
_RECIPES = {
    "stable_baselines3.sac.policies": "sac",
    "stable_baselines3.td3.policies": "td3",  # and DDPG, which there is TD3 with one critic
    "sb3_contrib.tqc.policies": "tqc",
}


def read_stable_baselines3(members: Mapping[str, bytes], path: Path) -> Source:
    data = json.loads(members["data"])
    options = data["policy_kwargs"]
    _refuse_unsupported(data, path)
    recipe = _RECIPES[data["policy_class"]["__module__"]]
    files = {name.removesuffix(".pth"): load_tensors(x, path) for name, x in members.items() if name.endswith(".pth")}
    state = files["policy"]
    if recipe == "td3":
        actor_layouts = [Layout.of_sequential(state, f"{name}.mu") for name in ("actor", "actor_target")]
    else:
        actor_layouts = [Layout.of_actor(state, "actor.latent_pi", ["actor.mu", "actor.log_std"])]
    critic_layout, target_layout = (Layout.of_critics(state, f"{name}.qf{{}}") for name in ("critic", "critic_target"))
    layouts.refuse_strangers(state, [*actor_layouts, critic_layout, target_layout], path)
    (actor, *target_actor), critic = (layout.convert(state) for layout in actor_layouts), critic_layout.convert(state)
    actions, critics = len(actor["head.bias"]) // (1 if recipe == "td3" else 2), len(critic["head.weight"])

    activation = _activation(options, path)
    settings = {
        "recipe": "ddpg" if recipe == "td3" and critics == 1 else recipe,
        **{name: data[name] for name in ("gamma", "tau", "batch_size", "learning_starts")},
        "n_step": data.get("n_steps", 1),
        "replay.capacity": data["buffer_size"],
        "updates_per_step": _updates_per_step(data),
        "actor": layouts.shape_settings(actor) | {"activation": activation},
        "critic": layouts.shape_settings(critic) | {"activation": activation, "count": critics},
        **(_deterministic_settings(data) if recipe == "td3" else _soft_settings(data, files, actions)),
    }
    if recipe == "tqc":
        settings |= {
            "critic.atoms": critic["head.bias"].shape[-1],
            "critic.drop": data["top_quantiles_to_drop_per_net"],
        }
    # We sum the loss over critics, as their TD3 does. Their SAC halves that sum, and their TQC takes the mean.
    loss_factor = {"td3": 1, "sac": 2, "tqc": critics}[recipe]
    moments = {"temperature": layouts.temperature_moments(files.get("ent_coef_optimizer"))}
    optimizer = _adam(options)
    if optimizer:
        settings |= _adam_settings(optimizer, files, loss_factor)
        moments["actor"] = actor_layouts[0].moments(state, files["actor.optimizer"])
        moments["critic"] = layouts.scaled(critic_layout.moments(state, files["critic.optimizer"]), loss_factor)
    if isinstance(data["learning_rate"], int | float):
        settings |= {f"{name}.lr": data["learning_rate"] for name in ("actor", "critic", "temperature")}

    groups = _group_names(data["observation_space"])
    return Source(
        library="Stable-Baselines3",
        settings=merge({}, settings),
        actor=Net(actor, layouts.input_size(actor), groups),
        critic=Net(critic, layouts.input_size(critic) - actions, groups),
        target_critic=target_layout.convert(state),
        target_actor=next(iter(target_actor), None),
        moments=moments,
        action_shape=_shape(data["action_space"]) or (actions,),
        action_bounds=_bounds(data["action_space"], actions),
        observation_space=_plain_box(data["observation_space"]),
        has_privileged_critic=False,
        acts_in_env_bounds=True,
        losses=_losses(data),
    )


def _soft_settings(data: Mapping[str, Any], files: Mapping[str, Any], actions: int) -> Tree:
    variables, target = files["pytorch_variables"], data["target_entropy"]
    learns_alpha = "log_ent_coef" in variables
    alpha = variables["log_ent_coef"].detach().double().exp() if learns_alpha else variables["ent_coef_tensor"]
    return {
        # The source counts the interval within one call of `train`, so it is never longer than that call.
        "critic.target_period": min(data["target_update_interval"], max(data["gradient_steps"], 1)),
        "temperature.initial": float(alpha),
        "temperature.learn": learns_alpha,
        # Version 1 pickles it where it was "auto", which is −actions. A number that the user gave is plain.
        "temperature.entropy_ratio": 1.0 if isinstance(target, dict) else -float(target) / actions,
    }


def _deterministic_settings(data: Mapping[str, Any]) -> Tree:
    periods = dict.fromkeys(("actor.delay", "actor.target_period", "critic.target_period"), data["policy_delay"])
    clip = data["target_noise_clip"]
    noise = {"actor.target_noise": data["target_policy_noise"] if clip else 0, "actor.target_noise_clip": clip}
    return periods | noise | {"actor.reduction": "first"}


def _refuse_unsupported(data: Mapping[str, Any], path: Path) -> None:
    module = str(data["policy_class"].get("__module__"))
    if module not in _RECIPES:
        raise FileError(f"{path} holds a policy of {module!r:.100}, which is not SAC's, TD3's or TQC's. {SUPPORTED}")
    if data.get("use_sde"):
        raise FileError(f"{path} was trained with `use_sde`, and supple has no gSDE. Import a model without it.")
    extractor = data["policy_kwargs"].get("features_extractor_class")
    if extractor and _class_name(extractor, "stable_baselines3.") not in _PLAIN_EXTRACTORS:
        raise FileError(
            f"{path} uses the features extractor {extractor!s:.100}, whose code is not in the file. "
            "supple imports MlpPolicy, and MultiInputPolicy without images."
        )


def _class_name(text: Any, package: str) -> str | None:
    """From "<class 'package.module.Name'>". A class of that name from elsewhere may do anything."""
    found = re.fullmatch(rf"<class '{re.escape(package)}[\w.]*?(\w+)'>", str(text))
    return found[1] if found else None


def _activation(options: Mapping[str, Any], path: Path) -> str:
    name = _class_name(options["activation_fn"], "torch.nn.") if "activation_fn" in options else "ReLU"
    if name not in _ACTIVATIONS:
        raise FileError(
            f"{path} uses the activation {options['activation_fn']!s:.100}, which supple lacks. "
            f"It imports {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def _adam(options: Mapping[str, Any]) -> str | None:
    """Adam or AdamW, if the optimiser was one of them in its plain form."""
    name = _class_name(options["optimizer_class"], "torch.optim.") if "optimizer_class" in options else "Adam"
    keywords = options.get("optimizer_kwargs") or {}
    is_plain = isinstance(keywords, dict) and not (keywords.get("amsgrad") or keywords.get("decoupled_weight_decay"))
    return name if name in ("Adam", "AdamW") and is_plain else None


def _adam_settings(optimizer: str, files: Mapping[str, Any], loss_factor: int) -> Tree:
    """Without the rate, which is where a schedule ended, often at 0."""
    settings = {
        f"{role}.{name}": value
        for role in ("actor", "critic")
        for name, value in (layouts.adam_settings(files[f"{role}.optimizer"]) | {"optimizer": optimizer}).items()
        if name != "lr"
    }
    if optimizer == "Adam":  # whose decay is a part of the gradient
        settings["critic.weight_decay"] *= loss_factor
    return settings


def _updates_per_step(data: Mapping[str, Any]) -> float:
    """`train_freq` is a pickle, so it is worked out from the counters."""
    updates, envs = data["gradient_steps"], data.get("n_envs", 1)
    if updates < 0:
        return 1.0
    vector_steps = (data["num_timesteps"] - data["learning_starts"]) / envs
    period = max(round(vector_steps * updates / data["_n_updates"]), 1) if data["_n_updates"] else 1
    return updates / (period * envs)


def _losses(data: Mapping[str, Any]) -> dict[str, str]:
    losses = {}
    if not isinstance(data["learning_rate"], int | float):
        losses["actor.lr"] = (
            "The model's learning rate was a schedule, which is code, so training goes on at the recipe's rates. "
            "Set `actor.lr`, `critic.lr` and `temperature.lr`."
        )
    if not _adam(data["policy_kwargs"]):
        losses["actor.optimizer"] = (
            "The model's optimiser was not plain Adam or AdamW, so training goes on with a fresh Adam. "
            "Set `actor.optimizer` and `critic.optimizer`."
        )
    if data.get("action_noise"):
        losses["exploration.noise"] = "The model's `action_noise` is not imported. Set `exploration.noise`."
    if ".her." in str((data.get("replay_buffer_class") or {}).get("__module__")):
        losses["replay.hindsight"] = "The model was trained with hindsight replay, and training goes on without it."
    return losses


def _shape(space: Mapping[str, Any]) -> tuple[int, ...] | None:
    shape = space.get("_shape", space.get("shape"))
    return None if shape is None else tuple(shape)


def _plain_box(space: Mapping[str, Any]) -> spaces.Box | None:
    shape = _shape(space)
    return spaces.Box(-np.inf, np.inf, shape) if shape and space[":type:"].endswith(".Box'>") else None


def _group_names(space: Mapping[str, Any]) -> tuple[str, ...]:
    """A Dict's keys in the order in which they were joined, from "{'a': Box(...), ...}" or an OrderedDict's pairs."""
    return tuple(re.findall(r"'([^']+)'[:,] [A-Z]\w*\(", str(space.get("spaces"))))


def _bounds(space: Mapping[str, Any], size: int) -> tuple[list[float], list[float]] | None:
    """From NumPy's print of the arrays. It leaves out the middle of a long one."""
    low, high = ([float(x) for x in re.findall(r"-?\d[\d.e+-]*", str(space.get(end)))] for end in ("low", "high"))
    return (low, high) if len(low) == len(high) == size and all(map(math.isfinite, low + high)) else None
