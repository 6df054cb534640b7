"""A run's whole state to a checkpoint and back. The names here are the stored format."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from supple import storage
from supple.errors import SettingError
from supple.learn.learner import Learner
from supple.policy import KIND, load_weights, policy_file
from supple.runs.checkpoints import Checkpoint, Checkpoints
from supple.runs.folder import checkpoints_at
from supple.settings.tree import to_stored

if TYPE_CHECKING:
    from supple.train.loop import Loop


def save(loop: "Loop", checkpoints: Checkpoints, *, replay: bool, optimizers: bool) -> None:
    trainer, learner = loop.trainer, loop.trainer.learner
    header = {
        "settings": to_stored(loop.config),
        "machine": trainer.machine.to_stored(),
        "spaces": trainer.spaces.to_stored(),
        "may_copy": loop.may_copy,
        "counters": {"steps": trainer.step_count, "updates": trainer.updater.count},
    }
    state = {
        "trainer": trainer.state_dict(),
        "ring": trainer.ring.state_dict() if replay else None,
        "episodes": loop.episodes.state_dict(),
        "journal": loop.journal.state_dict(),
        "callbacks": loop.callbacks.state_dict(),
        "envs": loop.stored_envs or (loop.envs and {"state": loop.envs.state_dict(), "obs": loop.obs}),
        "expected": loop.expected,
        "surplus": loop.surplus,
        "checked_step": loop.checked_step,
    }
    parts: dict[str, Any] = {"weights": learner.state_dict(), "state": state}
    if optimizers:
        parts["optimizers"] = {name: learner.stepper(name).moments() for name in learner.steppers}
    checkpoints.commit(header, parts, trainer.ring.chunks() if replay else ())


def restore(loop: "Loop", checkpoint: Checkpoint) -> bool:
    """Returns whether replay now holds the checkpoint's chunks as they are."""
    trainer, learner = loop.trainer, loop.trainer.learner
    with storage.reading(checkpoint.path):
        state, settings = checkpoint.parts["state"], checkpoint.header["settings"]
        load_weights(learner, checkpoint.parts["weights"], checkpoint.path)
        for name, moments in checkpoint.parts.get("optimizers", {}).items():
            # Another kind of optimiser starts afresh.
            if name == "temperature" or settings[name]["optimizer"] == getattr(loop.config, name).optimizer:
                learner.stepper(name).load_moments(moments)
        trainer.load_state_dict(state["trainer"])
        loop.policy.step_count = trainer.step_count
        loop.episodes.load_state_dict(state["episodes"])
        loop.journal.load_state_dict(state["journal"])
        loop.stored_envs, loop.surplus, loop.checked_step = state["envs"], state["surplus"], state["checked_step"]
        if settings["num_envs"] == trainer.spaces.num_envs:
            loop.expected = state["expected"]
        elif loop.stored_envs is not None:
            loop.stored_envs["obs"] = None
        if state["ring"] is None:
            trainer.refill()
        is_same = state["ring"] is not None and trainer.ring.load(state["ring"], checkpoint.read_chunks())
    loop.callbacks.load_state_dict(state["callbacks"])
    return is_same


def start_from(learner: Learner, path: Path) -> None:
    """`init_from`: the networks, normalisers and α of a checkpoint, or the actor of a policy."""
    if path.is_dir() and checkpoints_at(path).manifests():
        stored = checkpoints_at(path).load().parts["weights"]
    else:
        actor = storage.load_file(policy_file(path, best=False), KIND)[0]
        stored = {f"actor.{name}": tensor for name, tensor in actor.items()}

    def part(name: str) -> dict[str, Any]:
        return {key.removeprefix(f"{name}."): tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}

    for name in ("critic", "target_critic", "actor", "target_actor", "average_actor"):
        weights = part(name) or part(name.rpartition("_")[2])
        if weights and getattr(learner, name) is not None:
            load_weights(getattr(learner, name), weights, path)
    if part("critic") and bool(part("reward_scale")) != learner.reward_scale.adaptive:
        raise SettingError(
            f"The critic in {path} and this run differ in whether `reward_scale` is auto. "
            "Set it alike, or start from the policy file alone."
        )
    if part("reward_scale"):
        load_weights(learner.reward_scale, part("reward_scale"), path)
    if learner.temperature.is_learned and part("temperature") and part("temperature")["log_alpha"].isfinite():
        load_weights(learner.temperature, part("temperature"), path)
