"""The one loop: act, step, record, update, and then what is due at that step. Users who own theirs call its parts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from supple.data import Obs, Step, derive_seed
from supple.envs.adapter import Adapter
from supple.errors import DivergenceError, EnvError, FileError, warn
from supple.policy import LATEST, Policy
from supple.runs.checkpoints import Checkpoints
from supple.runs.folder import RunFolder
from supple.train import snapshots
from supple.train.callbacks import Callbacks, LearnEvent, StepEvent, UpdateEvent
from supple.train.environments import Environments
from supple.train.episodes import Episodes
from supple.train.journal import Journal, pooled
from supple.train.progress import ProgressBar
from supple.train.setup import Setup
from supple.train.signals import StopSignals
from supple.train.trainer import Trainer
from supple.train.workers.pool import Pool

ROUTINE_FP16_SKIPS = 8  # in a row: that is how the loss scale finds its level
Taken = tuple[Obs, Tensor, Step, slice | None]  # the slice names a worker's environments


class Loop:
    """It is also the `run` that callbacks get. Several ranks go through it in step, and decide everything alike."""

    def __init__(self, setup: Setup, callbacks: Callbacks, folder: RunFolder | None) -> None:
        self.config, self.callbacks, self.folder, self.ranks = setup.config, callbacks, folder, setup.ranks
        self.envs = Environments(setup)
        self.trainer = Trainer(setup.spaces, setup.config, setup.machine, setup.ranks)
        if self.trainer.sampler.hindsight is not None:
            self.envs.lend_goals(self.trainer.sampler.hindsight)
        self.episodes = Episodes(setup.spaces.num_envs, self.config.log_info, self.config.eval_episodes)
        self.journal = Journal(self.trainer.policy, folder if self.ranks.is_first else None)
        # Workers overlap by themselves, and ranks have to meet for each update.
        self.overlaps = self.config.overlap and not self.config.workers and self.ranks.size == 1
        self.expected: Obs | None = None  # in the user's own loop, the last `next_obs`
        self.surplus = 0  # steps taken beyond the last `learn`'s goal
        self.checked_step = 0  # what was due up to this step has been done
        self.awaits_action = True  # whether `expected` is still the observation to act on
        self.owes_checkpoint = self.asks_to_stop = self.is_stopping = self.has_unsaved_observations = False

    @property
    def step_count(self) -> int:
        return self.trainer.step_count

    @property
    def env(self) -> Any:
        return self.envs.own and self.envs.own.env

    @property
    def policy(self) -> Policy:
        return self.trainer.policy

    def stop(self) -> None:
        self.asks_to_stop = True
        self.is_stopping |= self.ranks.size == 1  # several ranks first agree on it

    def learn(self, goal: int) -> None:
        if not self.envs.can_train:
            raise EnvError(
                "This agent has no environment to learn from. Pass `env` when you make or load it, "
                "or drive it with `act`, `observe` and `update`."
            )
        self.asks_to_stop, self.is_stopping, self.surplus = False, False, 0
        self.journal.restart_clock()
        with (
            StopSignals(self.folder is not None, self.ranks.size > 1) as signals,
            ProgressBar(self.config.progress if self.ranks.is_first else False, self.step_count, goal) as bar,
        ):
            with self.ranks.all_or_none():
                self._begin(goal)
            if self.folder is not None and not self.ranks.on_first(self.folder.checkpoints.manifests):
                self.save()
            with self._saving_on_error():
                if self.checked_step < self.step_count:  # a callback saved, or raised, in the middle of a step
                    self._complete_step(goal, bar)
                while not self._is_ending(signals) and self.step_count < goal:
                    self._take_step(goal, signals)
                    self._complete_step(goal, bar)
            if self.step_count >= goal or self.is_stopping:
                self._finish(goal)
            self._show(bar)
            self.journal.read_clock()
            if self.folder is not None:
                self.save_at_the_end()

    def _begin(self, goal: int) -> None:
        self.envs.restore()
        if self.envs.pool is not None and self.step_count < goal:
            self.envs.pool.start(self.step_count)
        for name, _ in self.callbacks.unclaimed:
            warn(f"The run was saved with a callback {name}, and goes on without it. Pass it in `callbacks`.")
        self.callbacks.emit("on_start", self, LearnEvent(goal))

    def _is_ending(self, signals: StopSignals) -> bool:
        if self.ranks.size == 1:
            return self.is_stopping or signals.received is not None
        stops, signal = self.ranks.agree(self.asks_to_stop, signals.received or 0)
        self.is_stopping = bool(stops)
        if signal:
            signals.received = signal
        return bool(stops or signal)

    def _emit(self, name: str, event: Any) -> None:
        if self.callbacks.wants(name):
            self.trainer.put_back_batches()
        with self.ranks.holding():
            self.callbacks.emit(name, self, event)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """For the user's environments and callbacks, whose own error is the one to report."""
        try:
            yield
        except Exception as error:
            if self.folder is not None and self.ranks.is_in_step(error) and not self._is_skipping():
                try:
                    self.save()
                except Exception as second:
                    error.add_note(f"supple could not save the run either, so its last checkpoint stays: {second!r}")
            raise
        finally:
            self.trainer.put_back_batches()  # the user has the agent again

    def _take_step(self, goal: int, signals: StopSignals) -> None:
        watches_updates = self.callbacks.wants("on_update_start") or self.callbacks.wants("on_update_end")
        if self.overlaps and self.envs.own is not None and not watches_updates:
            self._take_step_while_updating(self.envs.own)
            return
        taken = None
        with self.ranks.holding():
            if self.envs.own is not None:
                taken = self._collect(self.envs.own)
            elif self.envs.pool is not None:
                taken = self._receive(self.envs.pool, goal, signals)
        if taken is not None:
            self.record(*taken)
        elif self.ranks.size > 1:
            self.trainer.record_nothing()

    def _receive(self, pool: Pool, goal: int, signals: StopSignals) -> Taken | None:
        wanted = math.ceil((goal - self.step_count) / self.ranks.size)
        while (arrival := pool.take(self.trainer, wanted, self.callbacks.wants("on_step"))) is None:
            if signals.received is not None:
                return None
        if arrival.after_reset:
            where = torch.zeros(self.trainer.spaces.num_envs, dtype=torch.bool)
            where[arrival.envs] = True
            self.cut(where)
        return arrival.obs, arrival.action, arrival.step, arrival.envs

    def _collect(self, envs: Adapter) -> Taken:
        obs, action, executed = self._act(envs)
        if self.overlaps:
            self.update(self.trainer.updates_due())
        step = envs.step(executed)
        self.envs.obs = step.obs
        return obs, action, step, None

    def _take_step_while_updating(self, envs: Adapter) -> None:
        obs, action, executed = self._act(envs)
        is_watched = self.callbacks.wants("on_step") or self.callbacks.wants("on_episode")  # which may read the weights
        with self.trainer.updating():
            step = envs.step(executed)
            self.envs.obs = step.obs
            sound = self.trainer.record(obs, action, step)
            if not is_watched:
                self._account(obs, action, step, None, sound)
        self._check_divergence()
        if is_watched:
            self._account(obs, action, step, None, sound)

    def _act(self, envs: Adapter) -> tuple[Obs, Tensor, Tensor]:
        """The observation, and its action in the learner's units and in the environment's."""
        obs, self.envs.obs = self.envs.obs, None  # if the environment raises, it is reset before it is stepped again
        if obs is None:
            self.cut(torch.ones(envs.spaces.num_envs, dtype=torch.bool))
            seed = derive_seed(self.ranks.own_seed(self.config.seed), "environment", self.step_count)
            obs, self.expected = envs.reset(seed), None
        action = self.trainer.act(obs)
        # Moved first, or the copy to the host would wait for the updates that `overlap` queues on a GPU.
        return obs, action, self.trainer.actions.to_env(action).to(envs.device or "cpu")

    def _complete_step(self, goal: int, bar: ProgressBar) -> None:
        due, is_last = self.trainer.updates_due(), self.step_count >= goal
        if due and self.trainer.updater.is_about_to_compile(due):
            bar.note("Preparing the compiled update. The first run with these settings takes about a minute.")
        if self.overlaps and is_last and self.envs.obs is not None:
            self.trainer.act_ahead(self.envs.obs)
        if is_last or not self.overlaps:
            self.update(due)
        self.do_what_is_due(is_last=is_last)
        if bar.is_due():
            self._show(bar)

    def record(self, obs: Obs, action: Tensor, step: Step, envs: slice | None = None) -> None:
        more_follow = self.envs.pool is not None and envs is not None and bool(self.envs.pool.arrivals)
        self._account(obs, action, step, envs, self.trainer.record(obs, action, step, envs, more_follow=more_follow))

    def _account(self, obs: Obs, action: Tensor, step: Step, envs: slice | None, sound: dict[str, Tensor]) -> None:
        self.policy.step_count = self.step_count
        may_settle = self.episodes.add(step, sound, self.step_count, envs.start if envs else 0)
        if self.callbacks.wants("on_step"):
            executed = self.trainer.actions.to_env(action.to(self.trainer.device))
            event = StepEvent(obs, executed, step.reward, step.successor, step.terminated, step.truncated, step.info)
            self._emit("on_step", event)
        if may_settle or self.callbacks.wants("on_episode"):
            self.settle_episodes()

    def settle_episodes(self) -> None:
        ended = self.episodes.settle()
        for episode in ended:
            self._emit("on_episode", episode)
        # Several ranks go by the episodes of all, when they log.
        if ended and self.config.stop_at_return is not None and not self.config.eval_every and self.ranks.size == 1:
            self._stop_if_enough(self._recent_return())

    def _stop_if_enough(self, score: float | None) -> None:
        if score is not None and self.config.stop_at_return is not None and score >= self.config.stop_at_return:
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
                self._emit("on_update_start", UpdateEvent(index, learner, batch, {}))
            terms = updater(batch, self.step_count, with_terms=callbacks.wants("on_update_end"))
            if callbacks.wants("on_update_end"):
                self._emit("on_update_end", UpdateEvent(index, learner, batch, terms))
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
        seed = derive_seed(self.config.seed, "periodic", self.step_count)
        result = self.ranks.on_first(lambda: self.envs.evaluate_periodically(self.policy, seed))
        self.journal.waiting |= result.metrics()
        self.journal.score(result.mean_return)
        self._emit("on_evaluation", result)
        self._stop_if_enough(result.mean_return)

    def _log(self) -> None:
        updater, pool = self.trainer.updater, self.envs.pool
        self.settle_episodes()
        updater.check_divergence()
        metrics = self.callbacks.take_metrics() | self.episodes.take_metrics() | updater.metrics(self.step_count)
        metrics |= pool.take_metrics() if pool else {}
        rows, returns = zip(*self.ranks.gather((metrics, self._recent_return())), strict=True)
        if not self.config.eval_every and None not in returns:
            self.journal.score(fmean(returns))
            if self.ranks.size > 1:
                self._stop_if_enough(fmean(returns))
        self.journal.log(self.step_count, pooled(rows))
        for sums in updater.sums().values():
            sums.zero_()

    def _finish(self, goal: int) -> None:
        self.surplus = max(self.step_count - goal, 0)
        with self.ranks.all_or_none():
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

    def save(self, checkpoints: Checkpoints | None = None, *, replay: bool = True, optimizers: bool = True) -> None:
        """To `checkpoints`, or else to the run's own folder."""
        own = self.folder.checkpoints if self.folder else None
        target = checkpoints or own
        assert target is not None
        if self._is_skipping() and self.ranks.on_first(target.manifests):
            raise DivergenceError(
                f"The last updates were not finite, so the checkpoint in {target.folder} is kept as it is. "
                "To save this state all the same, choose a new folder."
            )
        self.settle_episodes()
        self.trainer.update_normalizers()
        snapshots.save(self, target, replay=replay, optimizers=optimizers)
        if (folder := self.folder) is not None and target is own:
            self.ranks.on_first(lambda: self.policy.save(folder.path / LATEST))
            self.has_unsaved_observations = False
