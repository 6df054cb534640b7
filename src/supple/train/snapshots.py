"""A run's whole state to a checkpoint and back. The names here are the stored format.

Every release opens what an earlier one wrote. So state may gain keys, which an old checkpoint takes from a fresh run,
but a key never changes its name or meaning without a new `storage.FORMAT` and code that reads the old one.
"""

from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from supple import __version__, storage
from supple.config import Config
from supple.config.tree import to_stored
from supple.errors import FileError, SettingError
from supple.learn.networks import Learner
from supple.nets.budget import no_larger_than
from supple.policy import KIND, load_weights, policy_file
from supple.replay.demonstrations import FIRST_SLOT
from supple.runs.checkpoints import Checkpoint, Checkpoints
from supple.runs.folder import checkpoints_at
from supple.spaces import Spaces
from supple.train.fit import check_same_order

if TYPE_CHECKING:
    from supple.train.loop import Loop


def save(loop: "Loop", checkpoints: Checkpoints, *, replay: bool, optimizers: bool) -> None:
    trainer, learner = loop.trainer, loop.trainer.learner
    demonstrations = trainer.sampler.demonstrations
    header = {
        "supple": __version__,
        "settings": to_stored(loop.config),
        "machine": trainer.machine.to_stored(),
        "spaces": trainer.spaces.to_stored(),
        "may_copy": loop.envs.may_copy,
        "counters": {"steps": trainer.step_count, "updates": trainer.updater.count},
    }
    with loop.ranks.all_or_none():  # it calls the user's `state_dict`s
        state = _own_state(loop) | {
            "ring": trainer.ring.state_dict() if replay else None,
            "demonstrations": demonstrations.state_dict() if replay and demonstrations.used else None,
            "callbacks": loop.callbacks.state_dict(),
            "envs": loop.envs.state_dict(),
        }
    parts: dict[str, Any] = {"weights": learner.state_dict(), "state": state}
    if optimizers:
        parts["optimizers"] = {name: learner.stepper(name).moments() for name in learner.steppers}
    chunks = chain(trainer.ring.chunks(), demonstrations.chunks()) if replay else ()
    # All else is the same on every rank.
    checkpoints.commit(header, parts if loop.ranks.is_first else {"state": state}, chunks, loop.ranks)


def _own_state(loop: "Loop") -> dict[str, Any]:
    return {
        "trainer": loop.trainer.state_dict(),
        "episodes": loop.episodes.state_dict(),
        "journal": loop.journal.state_dict(),
        "expected": loop.expected,
        "surplus": loop.surplus,
        "checked_step": loop.checked_step,
    }


def within_its_size(checkpoint: Checkpoint | None, config: Config) -> AbstractContextManager[Any]:
    if checkpoint is None:
        return nullcontext()
    with storage.reading(checkpoint.path):
        return no_larger_than(checkpoint.parts["weights"], config, checkpoint.path)


def restore(loop: "Loop", source: Checkpoints, checkpoint: Checkpoint) -> None:
    trainer, learner = loop.trainer, loop.trainer.learner
    with storage.reading(checkpoint.path):
        counters = {name: value for name, value in learner.state_dict().items() if name.startswith("steppers.")}
        weights = counters | checkpoint.parts["weights"]
        if checkpoint.header["settings"]["temperature"]["initial"] != loop.config.temperature.initial:
            weights["temperature.log_alpha"] = learner.temperature.log_alpha.detach()
        load_weights(learner, weights, checkpoint.path)
        ring, has_same_ranks = checkpoint.parts["state"]["ring"], checkpoint.ranks == loop.ranks.size
        try:
            for share in checkpoint.shares or [checkpoint]:
                if demonstrations := share.parts["state"].get("demonstrations"):
                    trainer.sampler.demonstrations.load(demonstrations, share.read_chunks(FIRST_SLOT, 2 * FIRST_SLOT))
            if ring is not None and not has_same_ranks:
                rings = [(s.parts["state"]["ring"], s.read_chunks(0, FIRST_SLOT)) for s in checkpoint.shares]
                trainer.ring.load_several(rings, loop.ranks.index, loop.ranks.size)
            elif ring is not None and trainer.ring.load(ring, checkpoint.read_chunks(0, FIRST_SLOT)):
                source.adopt(checkpoint)
        except FileError:
            if checkpoint.path.exists() or loop.ranks.size > 1:
                raise
            return restore(loop, source, source.load())  # a live run has pruned it meanwhile

        settings = checkpoint.header["settings"]
        for name, moments in checkpoint.parts.get("optimizers", {}).items():
            # Another kind of optimiser starts afresh.
            if name == "temperature" or settings[name]["optimizer"] == getattr(loop.config, name).optimizer:
                learner.stepper(name).load_moments(moments)
        state = _filled(checkpoint.parts["state"], _own_state(loop))
        trainer.load_state_dict(state["trainer"])
        loop.policy.step_count = trainer.step_count
        loop.episodes.load_state_dict(state["episodes"])
        loop.journal.load_state_dict(state["journal"])
        loop.envs.stored, loop.surplus, loop.checked_step = state["envs"], state["surplus"], state["checked_step"]
        if has_same_ranks and checkpoint.header["spaces"]["num_envs"] == trainer.spaces.num_envs:
            loop.expected = state["expected"]
        elif loop.envs.stored is not None:
            loop.envs.stored["obs"] = None
        if ring is None:
            trainer.refill()
        callbacks = {"sums": dict(state["callbacks"]["sums"]), "own": [[n, s] for n, s in state["callbacks"]["own"]]}
    loop.callbacks.load_state_dict(callbacks)  # the user's code, whose errors are not the file's


def _filled(stored: Any, fresh: Any) -> Any:
    """`stored`, with the keys that it lacks taken from `fresh`."""
    if not isinstance(fresh, dict) or not isinstance(stored, dict):
        return stored
    return fresh | {key: _filled(value, fresh.get(key)) for key, value in stored.items()}


def start_from(learner: Learner, spaces: Spaces, path: Path) -> None:
    """`init_from`: the networks, normalisers and α of a checkpoint, or the actor of a policy."""
    if path.is_dir() and checkpoints_at(path).manifests():
        checkpoint = checkpoints_at(path).load(only_weights=True)
        stored, header = checkpoint.parts["weights"], checkpoint.header
    else:
        actor, header = storage.load_file(policy_file(path, best=False), KIND)
        stored = {f"actor.{name}": tensor for name, tensor in actor.items()}
    with storage.reading(path):
        check_same_order(spaces, learner.config, header)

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
