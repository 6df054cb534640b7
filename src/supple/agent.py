"""The face of supple. It wires the parts together, and turns the user's values into tensors and back."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch

from supple import storage
from supple.config import Config
from supple.config.tree import Tree, merge
from supple.config.yaml_file import dump_settings
from supple.data import Obs, Step, copy_as_tensor, derive_seed, to_device
from supple.distributed import Ranks
from supple.errors import FileError, SettingError, SpaceError, SuppleError
from supple.learn.networks import Learner
from supple.machine import using_threads
from supple.policy import Policy, read_flags
from supple.runs.checkpoints import Checkpoints
from supple.runs.folder import RunFolder, checkpoints_at, is_of_a_run, locked
from supple.runs.metrics import MetricFiles
from supple.runs.names import CONFIG
from supple.spaces import Groups, Spaces
from supple.train import demonstrations, own_loop, snapshots
from supple.train.asking import asked_settings
from supple.train.callbacks import Callback, Callbacks
from supple.train.evaluation import Evaluation, evaluate
from supple.train.joining import join_ranks
from supple.train.loop import Loop
from supple.train.setup import new_setup, open_for_evaluation, stored_setup

AnyPath = str | PathLike[str]


class Agent:
    """An off-policy learner for one environment.

    `env` is a Gymnasium id, a class or function that makes an environment, an instance, or `supple.Spaces` where you
    own the loop. `recipe` is a recipe's name (by default `sprint`), a YAML file's path or a `Config`, and keywords
    override it. With `resume`, a `run_dir` that holds a run is continued; without, it is refused.
    """

    def __init__(
        self,
        env: Any = None,
        recipe: str | PathLike[str] | Config | None = None,
        *,
        eval_env: Any = None,
        run_dir: AnyPath | None = None,
        resume: bool = False,
        callbacks: Iterable[Callback] = (),
        **overrides: Any,
    ) -> None:
        asked = asked_settings(env, recipe, overrides)
        folder = None if run_dir is None else RunFolder(Path(run_dir))
        if resume and folder is None:
            raise SettingError("`resume` needs a `run_dir` to resume from.")
        if folder and not resume:
            folder.refuse_if_used()
        source = folder.checkpoints if folder and folder.checkpoints.manifests() else None
        if folder and source is None:
            folder.refuse_if_not_resumable()
        self._open(env, asked, eval_env, folder, Callbacks(callbacks), source, trust_code=False)

    @classmethod
    def load(
        cls,
        path: AnyPath,
        env: Any = None,
        *,
        eval_env: Any = None,
        run_dir: AnyPath | None = None,
        callbacks: Iterable[Callback] = (),
        trust_code: bool = False,
        **overrides: Any,
    ) -> Self:
        """Loads a run folder, or what `save` wrote. It writes only to `run_dir`, which may be `path` itself.

        Code that the settings name is imported only with `trust_code`; otherwise pass it again as an override.
        """
        source = checkpoints_at(Path(path))
        folder = None if run_dir is None else RunFolder(Path(run_dir))
        if folder and folder.checkpoints.folder.resolve() == source.folder.resolve():
            source = folder.checkpoints
        elif folder:
            folder.refuse_if_used()
        agent = cls.__new__(cls)
        agent._open(env, merge({}, overrides), eval_env, folder, Callbacks(callbacks), source, trust_code=trust_code)
        return agent

    def _open(
        self,
        env: Any,
        asked: dict[str, Any],
        eval_env: Any,
        folder: RunFolder | None,
        callbacks: Callbacks,
        source: Checkpoints | None,
        *,
        trust_code: bool,
        fit: Callable[[Spaces], Tree] | None = None,
        fill: Callable[[Learner], None] | None = None,
    ) -> None:
        """The folder is written last, so that a refusal leaves nothing behind."""
        ranks = Ranks.join()
        with ExitStack() as undo:
            if folder is not None:
                undo.callback(folder.release)
                ranks.on_first(lambda: folder.claim() if folder.path.exists() else None)
            if len(set(ranks.gather(source is None))) > 1:
                raise FileError("Only some ranks see a run to resume. Choose a `run_dir` that all of them share.")
            checkpoint = source.load(ranks=ranks) if source else None
            with ranks.all_or_none():
                setup = (
                    stored_setup(checkpoint, env, asked, eval_env, ranks, trust_code)
                    if checkpoint
                    else new_setup(env, asked, eval_env, ranks, fit)
                )
                undo.callback(setup.close)
                with snapshots.within_its_size(checkpoint, setup.config):
                    self._loop = loop = Loop(setup, callbacks, folder)
                if source and checkpoint:
                    snapshots.restore(loop, source, checkpoint)
                elif fill is not None:  # another library's weights
                    fill(loop.trainer.learner)
                elif loop.config.init_from:
                    snapshots.start_from(loop.trainer.learner, setup.spaces, Path(loop.config.init_from))
            join_ranks(loop.trainer)
            if folder is not None:
                ranks.on_first(lambda: _take_up(folder, loop, resumes=source is folder.checkpoints))
                weakref.finalize(self, folder.release)
            undo.pop_all()
        self._saves: dict[Path, Checkpoints] = {}
        self._is_closed = False

    @property
    def config(self) -> Config:
        return self._loop.config

    @property
    def step_count(self) -> int:
        return self._loop.step_count

    @property
    def metrics(self) -> dict[str, list[float]]:
        """Each metric's logged values so far."""
        return self._loop.journal.history.columns()

    @property
    def policy(self) -> Policy:
        """Only what acts. It shares the agent's weights, so it changes as the agent learns."""
        return self._loop.policy

    @property
    def learner(self) -> Learner:
        """Provisional: the networks, their targets and their optimisers."""
        return self._loop.trainer.learner

    def learn(self, steps: int | None = None) -> Self:
        """Takes that many more steps; without `steps`, runs to the `steps` setting, or to `stop_at_return`."""
        self._refuse_if_closed()
        if steps is None and self.config.steps is None:
            raise SettingError("`learn` needs a number of steps: pass one, or set `steps`.")
        more = Config(steps=steps).steps
        goal = self.config.steps if more is None else self.step_count - self._loop.surplus + more
        assert goal is not None
        score, enough = self.policy.score, self.config.stop_at_return
        if more is None and score is not None and enough is not None and score >= enough:
            goal = min(goal, self.step_count)  # so that a requeued job does not take up a finished run
        with self._threads():
            self._loop.learn(goal)
        return self

    def predict(
        self, obs: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Any, Any]:
        """The action for one observation or a batch, and the state to pass with the next. See `Policy.predict`."""
        return self.policy.predict(obs, state, episode_start, deterministic)

    def value(self, obs: Any, action: Any) -> Any:
        """Each critic's soft value, as [critics, batch], in the environment's reward units."""
        trainer = self._loop.trainer
        tensors, is_batch, device = trainer.learner.critic.encoder.groups.read(obs)
        taken = trainer.actions.read(action, len(next(iter(tensors.values()))), is_batch).to(trainer.device)
        values = trainer.learner.value(to_device(tensors, trainer.device), trainer.actions.from_env(taken))
        return values.cpu().numpy() if device is None else values.to(device)

    def evaluate(
        self, episodes: int = 10, env: Any = None, *, seed: int | None = None, deterministic: bool = True
    ) -> Evaluation:
        """Scores the policy in `env`, or in the evaluation environment.

        Where there is no second environment, it borrows the training one, whose unfinished episodes are cut.
        """
        loop = self._loop
        seed = derive_seed(self.config.seed, "evaluate", self.step_count) if seed is None else Config(seed=seed).seed
        with self._threads(), ExitStack() as stack:
            if env is None:
                self._refuse_if_closed()
                return loop.envs.evaluate(self.policy, episodes, seed, deterministic)
            if getattr(env, "unwrapped", env) is getattr(loop.env, "unwrapped", loop.env):
                loop.envs.lend()
            envs = open_for_evaluation(env, loop.trainer.spaces, self.config)
            stack.callback(envs.close)
            return evaluate(self.policy, envs, episodes, seed, deterministic)

    def act(self, obs: Any, *, episode_start: Any = None) -> Any:
        """An exploring action, for your own loop. An episode that `observe` saw end starts anew by itself."""
        trainer = self._loop.trainer
        tensors, is_batch, device = self._read(self.policy.groups, obs)
        starts = None if episode_start is None else read_flags(episode_start, trainer.spaces.num_envs, trainer.device)
        with self._threads():
            return trainer.actions.answer(
                trainer.actions.to_env(own_loop.act(self._loop, tensors, starts)), is_batch, device
            )

    def observe(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any, *, demo: Any = False
    ) -> None:
        """Stores one step of each environment. `action` is the one really executed, and `next_obs` where it led.

        An `obs` that is not the previous `next_obs` cuts the trajectory. With `demo`, one flag or one for each
        environment, the step is also kept as a demonstration.
        """
        self._refuse_if_closed()
        trainer, rows = self._loop.trainer, self._loop.trainer.spaces.num_envs
        before, is_batch, _ = self._read(trainer.groups, obs)
        device = next(iter(before.values())).device
        after = to_device(self._read(trainer.groups, next_obs)[0], device)
        taken = trainer.actions.from_env(trainer.actions.read(action, rows, is_batch).to(trainer.device))
        rewards = copy_as_tensor(reward, torch.float32).reshape(-1).to(device)
        if len(rewards) != rows:
            raise SpaceError(f"Expected a reward for each of {rows} environments, but got {len(rewards)}.")
        if taken.is_cpu and not taken.isfinite().all():
            raise SpaceError(f"The action {action} is not finite. Pass the one that was really executed.")
        flags = [read_flags(flag, rows, device) for flag in (terminated, truncated, True)]
        step = Step(after, after, rewards, flags[0], flags[1], flags[2], rows, {})
        with self._threads():
            if demo is not False:
                demonstrations.add_steps(trainer, before, taken, step, read_flags(demo, rows, device))
            own_loop.observe(self._loop, before, taken, step)

    def add_demonstrations(self, source: str | Iterable[Any]) -> None:
        """Keeps episodes for good, and takes `replay.demo_fraction` of each batch from them.

        `source` is a local Minari dataset or its id, or episodes that each have T + 1 `observations` and T `actions`,
        `rewards` and `terminations`, as keys or attributes.
        """
        self._refuse_if_closed()
        with self._loop.ranks.all_or_none():
            demonstrations.add_episodes(self._loop.trainer, source)
        self._loop.trainer.take_first_ranks_weights()  # the normalisers, where the ranks were given other episodes
        self._loop.has_unsaved_observations = True

    def update(self, *, max_updates: int | None = None) -> dict[str, float]:
        """Runs the updates that are due, then any logging, evaluation and saving. Returns those updates' metrics."""
        self._refuse_if_closed()
        loop, updater = self._loop, self._loop.trainer.updater
        count = loop.trainer.updates_due()
        count = count if max_updates is None else max(min(count, max_updates), 0)
        before = {name: sums.clone() for name, sums in updater.sums().items()}
        with self._threads():
            loop.update(count)
            metrics = updater.metrics(self.step_count, before) if count else {}
            loop.is_stopping = False  # there is no loop of supple's to stop
            loop.do_what_is_due()
            loop.ranks.agree()
        return metrics

    def save(self, path: AnyPath, *, replay: bool = True, optimizers: bool = True) -> None:
        """Writes, into the folder `path`, everything needed to go on. Saving there again writes only what is new."""
        target, folder = Path(path).resolve(), self._loop.folder
        if folder and not self._is_closed and target in (folder.path.resolve(), folder.checkpoints.folder.resolve()):
            return self._loop.save(replay=replay, optimizers=optimizers)
        if is_of_a_run(target):
            raise FileError(f"{target} belongs to a run that this agent does not hold. Choose another folder.")
        with ExitStack() as stack:
            self._loop.ranks.on_first(lambda: stack.enter_context(locked(target)))
            self._loop.save(self._saves.setdefault(target, Checkpoints(target)), replay=replay, optimizers=optimizers)

    def close(self) -> None:
        """Saves what the run folder lacks, frees it, and closes the environments that supple made."""
        loop = self._loop
        if self._is_closed:
            return
        self._is_closed = True
        with ExitStack() as stack:
            stack.callback(loop.envs.close)
            if loop.folder is not None:
                stack.callback(loop.folder.release)
                if loop.has_unsaved_observations:
                    loop.log_remainder()
                    loop.save_at_the_end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # Saving takes all ranks, and the others know nothing of this error.
        self._loop.has_unsaved_observations &= self._loop.ranks.is_in_step(error)
        self.close()

    def _threads(self) -> Any:
        return using_threads(self._loop.trainer.machine.threads)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise SuppleError("This agent is closed. It can still predict; to go on training, load it again.")

    def _read(self, groups: Groups, obs: Any) -> tuple[Obs, bool, torch.device | None]:
        tensors, is_batch, device = groups.read(obs)
        rows, expected = len(tensors[groups[0].name]), self._loop.trainer.spaces.num_envs
        if rows != expected:
            raise SpaceError(f"The observation is for {rows} environments, but the agent has num_envs={expected}.")
        return tensors, is_batch, device


def _take_up(folder: RunFolder, loop: Loop, *, resumes: bool) -> None:
    folder.claim()
    if not resumes and folder.checkpoints.manifests():
        folder.refuse_if_used()  # by a run that came and went while the environments were opened
    loop.journal.best = folder.best_score() if resumes else None
    storage.write_atomically(folder.path / CONFIG, dump_settings(loop.config, loop.trainer.machine.to_stored()))
    loop.journal.history.files = MetricFiles(folder.path, loop.journal.history)
