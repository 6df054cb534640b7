"""The one loop: act, step, record, update, and then what is due at that step. Users who own theirs call its parts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from supple.data import Obs, Step, derive_seed, map_tensors
from supple.envs.adapter import Adapter
from supple.envs.goals import goal_method
from supple.errors import DivergenceError, EnvError, FileError, warn
from supple.policy import LATEST, Policy
from supple.replay.hindsight import NO_COMPUTE_REWARD
from supple.runs.checkpoints import Checkpoints
from supple.runs.folder import RunFolder
from supple.train import snapshots
from supple.train.callbacks import Callbacks, LearnEvent, StepEvent, UpdateEvent
from supple.train.episodes import Episodes
from supple.train.evaluation import Evaluation, evaluate
from supple.train.journal import Journal
from supple.train.progress import ProgressBar
from supple.train.setup import Setup, open_for_evaluation
from supple.train.signals import StopSignals
from supple.train.trainer import Trainer

ROUTINE_FP16_SKIPS = 8  # in a row: that is how the loss scale finds its level


class Loop:
    """It is also the `run` that callbacks get."""

    def __init__(self, setup: Setup, callbacks: Callbacks, folder: RunFolder | None) -> None:
        self.config, self.callbacks, self.folder = setup.config, callbacks, folder
        self.envs, self.eval_envs, self.may_copy = setup.envs, setup.eval_envs, setup.may_copy
        self.trainer = Trainer(setup.spaces, setup.config, setup.machine)
        if (hindsight := self.trainer.sampler.hindsight) is not None:
            for envs in filter(None, (self.eval_envs, self.envs)):
                if compute_reward := goal_method(envs.env, "compute_reward"):
                    hindsight.compute_reward = compute_reward
                    hindsight.compute_terminated = goal_method(envs.env, "compute_terminated")
            if hindsight.compute_reward is None and self.envs is not None:
                raise EnvError(NO_COMPUTE_REWARD)
        self.episodes = Episodes(setup.spaces.num_envs, self.config.log_info, self.config.eval_episodes)
        self.journal = Journal(self.trainer.policy, folder)
        self.obs: Obs | None = None  # what the environments show; None until they are reset
        self.expected: Obs | None = None  # in the user's own loop, the last `next_obs`
        self.stored_envs: dict[str, Any] | None = None  # a checkpoint's, until the environments are first needed
        self.surplus = 0  # steps taken beyond the last `learn`'s goal
        self.checked_step = 0  # what was due up to this step has been done
        self.awaits_action = True  # whether `expected` is still the observation to act on
        self.owes_checkpoint = self.is_stopping = self.has_unsaved_observations = False

    @property
    def step_count(self) -> int:
        return self.trainer.step_count

    @property
    def env(self) -> Any:
        return self.envs and self.envs.env

    @property
    def policy(self) -> Policy:
        return self.trainer.policy

    def stop(self) -> None:
        self.is_stopping = True

    def learn(self, goal: int) -> None:
        if self.envs is None:
            raise EnvError(
                "This agent has no environment to learn from. Pass `env` when you make or load it, "
                "or drive it with `act`, `observe` and `update`."
            )
        self.is_stopping, self.surplus = False, 0
        self.journal.restart_clock()
        with (
            StopSignals(self.folder is not None) as signals,
            ProgressBar(self.config.progress, self.step_count, goal) as bar,
        ):
            self.restore_envs()
            for name, _ in self.callbacks.unclaimed:
                warn(f"The run was saved with a callback {name}, and goes on without it. Pass it in `callbacks`.")
            self.callbacks.emit("on_start", self, LearnEvent(goal))
            if self.folder is not None and not self.folder.checkpoints.manifests():
                self.save()
            with self._saving_on_error():
                if self.checked_step < self.step_count:  # a callback saved, or raised, in the middle of a step
                    self._complete_step(goal, bar)
                while self.step_count < goal and not self.is_stopping and signals.received is None:
                    self._collect(self.envs)
                    self._complete_step(goal, bar)
            if self.step_count >= goal or self.is_stopping:
                self._finish(goal)
            self._show(bar)
            self.journal.read_clock()
            if self.folder is not None:
                self.save_at_the_end()

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """For the user's environments and callbacks, whose own error is the one to report."""
        try:
            yield
        except Exception as error:
            if self.folder is not None and not self._is_skipping():
                try:
                    self.save()
                except Exception as second:
                    error.add_note(f"supple could not save the run either, so its last checkpoint stays: {second!r}")
            raise

    def _collect(self, envs: Adapter) -> None:
        obs, self.obs = self.obs, None  # if the environment raises, it is reset before it is stepped again
        if obs is None:
            self.cut(torch.ones(envs.spaces.num_envs, dtype=torch.bool))
            obs, self.expected = envs.reset(derive_seed(self.config.seed, "environment", self.step_count)), None
        action = self.trainer.act(obs)
        # Moved first, or the copy to the host would wait for the updates that `overlap` queues on a GPU.
        executed = self.trainer.actions.to_env(action).to(envs.device or "cpu")
        if not self.config.overlap:
            step = envs.step(executed)
        elif self.callbacks.wants("on_update_start") or self.callbacks.wants("on_update_end"):
            self.update(self.trainer.updates_due())
            step = envs.step(executed)
        else:
            with self.trainer.updating():
                step = envs.step(executed)
            self._check_divergence()
        self.obs = step.obs
        self._record(obs, action, step)

    def _complete_step(self, goal: int, bar: ProgressBar) -> None:
        due, is_last = self.trainer.updates_due(), self.step_count >= goal
        if due and self.trainer.updater.is_about_to_compile(due):
            bar.note("Preparing the compiled update. The first run with these settings takes about a minute.")
        if self.config.overlap and is_last and self.obs is not None:
            self.trainer.act_ahead(self.obs)
        if is_last or not self.config.overlap:
            self.update(due)
        self.do_what_is_due(is_last=is_last)
        if bar.is_due():
            self._show(bar)

    def act(self, obs: Obs, starts: Tensor | None) -> Tensor:
        """An action for the user's own loop."""
        self.trainer.action_ahead = None  # that one was for the environment's observation, not for this
        if starts is not None:
            self.cut(starts)
        if self.awaits_action and self.expected is not None:
            self.trainer.explorer.restart(~_same_rows(obs, self.expected))
        self.awaits_action = False
        return self.trainer.act(obs)

    def observe(self, obs: Obs, action: Tensor, step: Step) -> None:
        """A step from the user's own loop."""
        follows = torch.zeros_like(step.real) if self.expected is None else _same_rows(obs, self.expected)
        self.awaits_action = True
        self.trainer.ring.cut(~follows)
        if (cut := (~follows).cpu().numpy()).any():
            self.settle_episodes()
            self.episodes.forget(cut)
        self.obs, self.expected, self.has_unsaved_observations = None, step.successor, True
        self.trainer.explorer.took(action.to(self.trainer.device))
        self._record(obs, action, step)

    def _record(self, obs: Obs, action: Tensor, step: Step) -> None:
        sound = self.trainer.record(obs, action, step)
        self.policy.step_count = self.step_count
        may_settle = self.episodes.add(step, sound, self.step_count)
        if self.callbacks.wants("on_step"):
            executed = self.trainer.actions.to_env(action.to(self.trainer.device))
            event = StepEvent(obs, executed, step.reward, step.successor, step.terminated, step.truncated, step.info)
            self.callbacks.emit("on_step", self, event)
        if may_settle or self.callbacks.wants("on_episode"):
            self.settle_episodes()

    def settle_episodes(self) -> None:
        ended = self.episodes.settle()
        for episode in ended:
            self.callbacks.emit("on_episode", self, episode)
        if ended and self.config.stop_at_return is not None and not self.config.eval_every:
            recent = self._recent_return()
            if recent is not None and recent >= self.config.stop_at_return:
                self.stop()

    def _recent_return(self) -> float | None:
        enough = self.episodes.count >= self.config.eval_episodes
        return self.episodes.mean_return(self.config.eval_episodes) if enough else None

    def cut(self, where: Tensor) -> None:
        self.settle_episodes()
        self.trainer.cut(where)
        self.episodes.forget(where.cpu().numpy())

    def update(self, count: int) -> None:
        updater, learner, callbacks = self.trainer.updater, self.trainer.learner, self.callbacks
        for batch in self.trainer.batches(count):
            index = updater.count
            if callbacks.wants("on_update_start"):
                callbacks.emit("on_update_start", self, UpdateEvent(index, learner, batch, {}))
            terms = updater(batch, self.step_count, with_terms=callbacks.wants("on_update_end"))
            if callbacks.wants("on_update_end"):
                callbacks.emit("on_update_end", self, UpdateEvent(index, learner, batch, terms))
        if count:
            self._check_divergence()

    def _check_divergence(self) -> None:
        if self.trainer.device.type == "cpu":  # elsewhere, reading the counter waits until a row is logged
            self.trainer.updater.check_divergence()

    def _is_skipping(self) -> bool:
        """Whether the latest updates were not finite. Such a state may not replace a good checkpoint."""
        routine = ROUTINE_FP16_SKIPS if self.config.precision == "fp16" else 0
        return self.trainer.updater.skipped_in_a_row() > routine

    def do_what_is_due(self, *, is_last: bool = False) -> None:
        config, before = self.config, self.checked_step
        self.checked_step = self.step_count

        def is_due(every: int | None) -> bool:
            return bool(every and self.step_count // every > before // every)

        ends_run = config.steps is not None and before < config.steps <= self.step_count
        evaluates = is_due(config.eval_every) or bool(ends_run and config.eval_every)
        if evaluates:
            self._evaluate_periodically()
        if is_last or self.is_stopping:
            return  # `_finish` logs and saves, after `on_end`
        if evaluates or is_due(config.log_every):
            self._log()
        self.owes_checkpoint |= self.folder is not None and is_due(config.checkpoint_every)
        if self.owes_checkpoint and not self._is_skipping():
            self.owes_checkpoint = False
            try:
                self.save()
            except FileError as error:
                warn(f"{error} The last checkpoint stays, and the next one is tried as usual.")

    def _evaluate_periodically(self) -> None:
        result = self.evaluate(self.config.eval_episodes, derive_seed(self.config.seed, "periodic", self.step_count))
        self.journal.waiting |= result.metrics()
        self.journal.score(result.mean_return)
        self.callbacks.emit("on_evaluation", self, result)
        if self.config.stop_at_return is not None and result.mean_return >= self.config.stop_at_return:
            self.stop()

    def evaluate(self, episodes: int, seed: int, deterministic: bool = True) -> Evaluation:
        if self.eval_envs is None and self.may_copy:
            self.eval_envs = open_for_evaluation(self.config.env, self.trainer.spaces, self.config)
        if self.eval_envs is not None:
            return evaluate(self.policy, self.eval_envs, episodes, seed, deterministic)
        if self.envs is None:
            raise EnvError("This agent has no environment to evaluate in. Pass `env`.")
        self.lend_envs()
        return evaluate(self.policy, self.envs, episodes, seed, deterministic)

    def lend_envs(self) -> None:
        """Someone else will step the training environments, so their episodes are cut."""
        self.restore_envs()
        self.obs = None

    def _log(self) -> None:
        updater = self.trainer.updater
        self.settle_episodes()
        updater.check_divergence()
        if not self.config.eval_every and (recent := self._recent_return()) is not None:
            self.journal.score(recent)
        metrics = self.callbacks.take_metrics() | self.episodes.take_metrics() | updater.metrics(self.step_count)
        self.journal.log(self.step_count, metrics)
        for sums in updater.sums().values():
            sums.zero_()

    def _finish(self, goal: int) -> None:
        self.surplus = max(self.step_count - goal, 0)
        self.callbacks.emit("on_end", self, LearnEvent(goal))
        self.log_remainder()

    def log_remainder(self) -> None:
        if self.step_count > self.journal.logged_step:
            self._log()

    def _show(self, bar: ProgressBar) -> None:
        latest = self.policy.score if self.config.eval_every else None
        bar.show(self.step_count, self.episodes.mean_return(self.config.eval_episodes), latest)

    def save_at_the_end(self) -> None:
        if self._is_skipping():
            warn("The last updates were not finite, so the checkpoint from before them is the one kept.")
        else:
            self.save()

    def restore_envs(self) -> None:
        """Takes up a checkpoint's episodes. Not at loading, which should step no environment."""
        if self.stored_envs is None or self.envs is None:
            return
        stored = self.stored_envs
        is_in_place = self.envs.resume(stored["state"], stored["obs"])
        self.stored_envs = None
        if is_in_place:
            self.obs = stored["obs"]
        elif stored["obs"] is not None:
            reason = "did not repeat the same steps" if self.config.resume_episodes else "cannot be put back as it was"
            warn(f"The environment {reason}, so its unfinished episodes are cut and it is reset. Nothing else is lost.")

    def save(self, checkpoints: Checkpoints | None = None, *, replay: bool = True, optimizers: bool = True) -> None:
        """To `checkpoints`, or else to the run's own folder."""
        own = self.folder.checkpoints if self.folder else None
        target = checkpoints or own
        assert target is not None
        if self._is_skipping() and target.manifests():
            raise DivergenceError(
                f"The last updates were not finite, so the checkpoint in {target.folder} is kept as it is. "
                "To save this state all the same, choose a new folder."
            )
        self.settle_episodes()
        snapshots.save(self, target, replay=replay, optimizers=optimizers)
        if self.folder is not None and target is own:
            self.policy.save(self.folder.path / LATEST)
            self.has_unsaved_observations = False

    def envs_state(self) -> dict[str, Any] | None:
        if self.stored_envs is not None or self.envs is None:
            return self.stored_envs
        return {"state": self.envs.state_dict(), "obs": self.obs}

    def close(self) -> None:
        with suppress(Exception):  # it is kept for a later `save`, but a dead simulator must still be closed
            self.stored_envs = self.envs_state()
        for envs in (self.envs, self.eval_envs):
            if envs is not None:
                envs.close()
        self.envs = self.eval_envs = None
        self.may_copy = False


def _same_rows(obs: Obs, other: Obs) -> Tensor:
    """For each environment, whether `other` agrees in all the groups of `obs`."""
    same = map_tensors(lambda x, y: (x == y.to(x.device)).reshape(len(x), -1).all(1), obs, other)
    return torch.stack(list(same.values())).all(0)
