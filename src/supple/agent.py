"""The face of supple. It wires the parts together, and turns the user's values into tensors and back."""

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from supple.config import Config
from supple.config.tree import Tree, merge
from supple.config.yaml_file import dump_settings
from supple.core.learn.networks import Learner
from supple.core.schedule import Serial
from supple.datasets.log import Log
from supple.diagnose.findings import Finding
from supple.envs.info import COST
from supple.envs.sources import refuse_keywords_for_an_instance
from supple.envs.step import Step
from supple.errors import FileError, SettingError, SpaceError, SuppleError, warn
from supple.evaluation.rollouts import Evaluation
from supple.features.demonstrations import adding as demonstrations
from supple.features.masks import in_own_loop
from supple.plant.verdict import Verdict
from supple.policy import Policy, read_flags
from supple.run import saving
from supple.run.callbacks import Callback, Callbacks
from supple.run.joining import join_ranks
from supple.run.own_loop import OwnLoop
from supple.run.pretraining import PretrainingSupervisor
from supple.run.setup.asked import asked_settings
from supple.run.setup.new import new_setup
from supple.run.setup.stored import stored_setup
from supple.run.state import TrainingState
from supple.run.status import Status
from supple.run.supervisor import Supervisor
from supple.spaces import Groups, Spaces
from supple.store.checkpoints import Checkpoints
from supple.store.folder import RunFolder, checkpoints_at, is_of_a_run, locked
from supple.store.metrics import MetricFiles
from supple.store.names import CONFIG
from supple.system.distributed import Ranks
from supple.system.machine import using_threads
from supple.system.paths import user_path
from supple.system.seeds import derive_seed
from supple.system.tensors import Obs, all_finite, copy_as_vector, to_device

AnyPath = str | PathLike[str]
_MAKERS: "weakref.WeakKeyDictionary[Agent, threading.Thread]" = weakref.WeakKeyDictionary()  # of those with a folder


class Agent:
    """Trains a policy in one environment, with Soft Actor-Critic or another off-policy algorithm.

    A step is one transition of one environment, in every argument and setting. Use an agent in a `with` block, or call
    `close`, to free its run folder and its environments.

    Args:
        env: What to train in: a Gymnasium id such as `"Hopper-v5"`, a class or function that makes an environment (also
            as `"file.py:name"` or `"module:name"`), an environment, or a batched simulator. Pass `supple.Spaces` to
            step the environment in a loop of your own. It may be left out if `recipe` names it.
        recipe: The algorithm and its default settings: a name such as `"sac"`, the path of a YAML file, or a `Config`.
            The default is `"sprint"`.
        eval_env: A second environment for periodic evaluation, in any form that `env` takes. supple makes one by itself
            only for ids that Gymnasium or EnvPool ship, or if you set `eval_every`.
        run_dir: The folder for checkpoints, metrics and policies. Without it, nothing is written.
        resume: Whether to continue the run in `run_dir`, if it holds one. Otherwise a used folder is refused.
        callbacks: Instances of `supple.Callback`, which are called at the events of training.
        **overrides: Settings that override the recipe's, such as `gamma=0.98`. A dict is merged into its section, as in
            `actor={"lr": 1e-4}`.

    Example:
        ```python
        with supple.Agent("Pendulum-v1", run_dir="runs/pendulum") as agent:
            agent.learn(20_000)
            print(agent.evaluate().mean_return)
        ```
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
        elif folder:
            _take_over(folder, asked)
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
        """Loads an agent from its newest checkpoint, to evaluate it or to go on training.

        Args:
            path: A run folder, or a folder that `save` wrote.
            env: The environment to go on in. By default the stored one is made again, if it was given by its name.
            eval_env: A second environment for periodic evaluation.
            run_dir: Where to write from now on: `path` itself to continue that run, or a new folder to branch off.
                Without it nothing is written, so you may load a run that is still training.
            callbacks: Instances of `supple.Callback`. One with `load_state_dict` gets its saved state back.
            trust_code: Whether to import the classes and functions that the stored settings name. Without it, pass them
                again as `env` or as overrides.
            **overrides: Settings to change. One that would change the meaning of the weights is refused.

        Returns:
            A new agent.
        """
        source = checkpoints_at(Path(path))
        folder = None if run_dir is None else RunFolder(Path(run_dir))
        if folder and folder.checkpoints.folder.resolve() == source.folder.resolve():
            source = folder.checkpoints
            _take_over(folder, merge({}, overrides))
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
        if source is None and asked.get("env") is None:  # stored settings may have been written for another one
            refuse_keywords_for_an_instance(env, asked.get("env_kwargs"))
        ranks, resumes = Ranks.join(), folder is not None and source is folder.checkpoints
        with ExitStack() as undo:
            if folder is not None:
                undo.callback(folder.release)
                ranks.on_first(lambda: folder.claim() if folder.path.exists() else None)
            if len(set(ranks.gather(source is None))) > 1:
                raise FileError("Only some ranks see a run to resume. Choose a `run_dir` that all of them share.")
            checkpoint = source.load(ranks=ranks) if source else None
            with ranks.all_or_none():
                setup = (
                    stored_setup(
                        checkpoint,
                        env,
                        asked,
                        eval_env,
                        ranks,
                        trust_code,
                        folder.path / CONFIG if folder and resumes else None,
                    )
                    if checkpoint
                    else new_setup(env, asked, eval_env, ranks, fit)
                )
                undo.callback(setup.close)
                with saving.within_its_size(checkpoint, setup.config):
                    state = TrainingState(setup, callbacks, folder)
                state.policy.wrapping = setup.wrapping
                if source and checkpoint:
                    saving.restore(state, source, checkpoint)
                elif fill is not None:  # another library's weights
                    fill(state.trainer.learner)
                elif state.config.init_from:
                    saving.start_from(state.trainer.learner, setup.spaces, user_path(state.config.init_from))
            join_ranks(state.trainer)
            if folder is not None:
                ranks.on_first(lambda: _take_up(folder, state, resumes=resumes))
            undo.pop_all()
        self._state, self._trainer = state, state.trainer
        self._saver = saving.Saver(state, folder, self.step_count if resumes else None)
        self._supervisor = Supervisor(state, self._saver, state.schedule)
        self._own_loop = OwnLoop(self._supervisor)
        self._saves: dict[Path, Checkpoints] = {}
        self._is_closed = False
        if folder is not None:
            _MAKERS[self] = threading.current_thread()
            weakref.finalize(self, self._saver.let_go, folder)
        vars(self)["load"] = partial(_load_beside_an_agent, type(self))

    @property
    def config(self) -> Config:
        """Every setting of this run, after the recipe and your overrides were combined."""
        return self._state.config

    @property
    def step_count(self) -> int:
        """The number of steps that the run has taken, summed over its parallel environments."""
        return self._trainer.clock.now

    @property
    def metrics(self) -> dict[str, list[float]]:
        """The logged values so far, as a list for each metric. To line them up by step, use `history`."""
        return self._state.logger.history.columns()

    def history(self) -> list[dict[str, float]]:
        """Returns the rows of `metrics.csv` so far, with or without a run folder. A row omits the metrics it lacks."""
        return list(self._state.logger.history.rows())

    @property
    def findings(self) -> list[Finding]:
        """The likely mistakes that training has shown, the gravest first. `supple.check` finds more, and sooner."""
        return list(self._state.logger.watch.findings)

    @property
    def status(self) -> Status:
        """Provisional. How the run stands: its score and success rate, where it lies, and what is saved."""
        return Status.of(self._saver)

    @property
    def verdict(self) -> Verdict | None:
        """How the policy that the last `pretrain` kept does in a model of the log's plant. None without a model."""
        return self._state.judging.verdict

    @property
    def policy(self) -> Policy:
        """The part that acts, to save or export. It shares the agent's weights, so it changes as the agent learns."""
        return self._state.policy

    @property
    def learner(self) -> Learner:
        """Provisional: the networks, their targets and their optimisers."""
        return self._trainer.learner

    def learn(self, steps: int | None = None) -> Self:
        """Trains, starting from where the run stands.

        Training ends early once `stop_at_return` is reached. With a `run_dir`, the run is saved however it ends,
        including on Ctrl-C or an error.

        Args:
            steps: How many more steps to take. Without it, training runs until the run's total reaches the setting
                `steps`. Parallel environments may overshoot a little, which counts towards the next call.

        Returns:
            This agent, so that calls can be chained.
        """
        self._take_over_learner()
        if steps is None and self.config.steps is None:
            raise SettingError("`learn` needs a number of steps: pass one, or set `steps`.")
        more = Config(steps=steps).steps
        goal = self.config.steps if more is None else self.step_count - self._trainer.clock.surplus + more
        assert goal is not None
        if more is None and self._state.selector.has_reached:
            goal = min(goal, self.step_count)  # so that a requeued job does not take up a finished run
        with self._threads():
            self._supervisor.learn(goal)
        return self

    def pretrain(self, updates: int | None = None) -> Self:
        """Trains offline on what `add_demonstrations` was given, with no step in an environment.

        It adds behaviour cloning to the actor's loss. Later calls of `learn` take no random actions, explore only as
        much as the data did, and reduce the behaviour-cloning weight gradually.

        With a log from `read_log`, it also fits a model of the plant, judges the policy in it now and then, and ends
        with the best policy that is trusted. `verdict` then says whether that beats the logged controller.

        Args:
            updates: How many more gradient updates to make. Without it, a `pretrain` that was interrupted is finished,
                or else the total is brought to the setting `pretraining.updates`.

        Returns:
            This agent, so that calls can be chained.
        """
        self._take_over_learner()
        own = self._state.pretraining
        if updates is None:
            goal = own.goal if own.is_unfinished else max(self.config.pretraining.updates, own.done)
        else:
            goal = own.done + Config(pretraining={"updates": updates}).pretraining.updates
        if goal > own.done:
            self._state.judging.prepare()
            with self._threads(), own.running(goal) as source:
                schedule = Serial(source, self._trainer, self._state.callbacks)
                PretrainingSupervisor(self._state, self._saver, schedule).learn(goal)
        return self

    def predict(
        self,
        obs: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Returns the policy's action and its next state, as `Policy.predict` does.

        Args:
            obs: One raw observation, or a batch of them.
            state: What the previous call returned. `None` starts an episode.
            episode_start: For a batch, a flag for each environment whose episode starts anew.
            deterministic: Whether to take the most likely action. If false, the action is sampled.
            action_masks: True for each discrete action that is allowed, if the observation does not hold the mask.
        """
        return self.policy.predict(obs, state, episode_start, deterministic, action_masks)

    def value(self, obs: Any, action: Any) -> Any:
        """Asks the critics what an action is worth.

        Args:
            obs: One raw observation or a batch, with the groups that the critics read.
            action: One action or a batch, in the environment's units.

        Returns:
            Each critic's Q-value, shaped [critics, batch], in the units of the environment's reward. It includes the
            entropy bonus under `temperature.in_backup`.
        """
        trainer = self._trainer
        reads_all = self.config.tracking or self.config.base is not None
        tensors, is_batch, device = (trainer.groups if reads_all else trainer.learner.critic.encoder.groups).read(obs)
        tensors, _ = self.policy.with_base(tensors)
        taken = trainer.actions.read(action, len(next(iter(tensors.values()))), is_batch).to(trainer.device)
        values = trainer.learner.value(to_device(tensors, trainer.device), trainer.actions.from_env(taken))
        return values.cpu().numpy() if device is None else values.to(device)

    def evaluate(
        self, episodes: int = 10, env: Any = None, *, seed: int | None = None, deterministic: bool = True
    ) -> Evaluation:
        """Runs the policy for whole episodes, without learning from them.

        Args:
            episodes: How many episodes to run.
            env: Where to run them. The default is the evaluation environment. If there is none, the training
                environment is borrowed, and its unfinished episodes are cut short.
            seed: Seeds the episodes, so that equal seeds give equal starts. By default it is derived from the run's
                seed and step.
            deterministic: Whether to take the most likely actions. If false, they are sampled.

        Returns:
            The episodes' returns and lengths, with `mean_return` and other summaries.
        """
        self._state.halt_learner()
        seed = derive_seed(self.config.seed, "evaluate", self.step_count) if seed is None else Config(seed=seed).seed
        with self._threads():
            if env is not None:
                return self._state.evaluator.evaluate_in(env, episodes, seed, deterministic)
            self._refuse_if_closed()
            return self._state.evaluator.evaluate(episodes, seed, deterministic)

    def act(self, obs: Any, *, episode_start: Any = None, action_masks: Any = None) -> Any:
        """Chooses an action with exploration, in a training loop of your own. To deploy a policy, use `predict`.

        Args:
            obs: The raw observation. With `num_envs` above 1, a batch with a row for each environment.
            episode_start: A flag for each environment that you have reset early. It is not needed after a step that
                `observe` saw end.
            action_masks: True for each discrete action that is allowed, if the observation does not hold the mask.

        Returns:
            The action, in the environment's units.
        """
        trainer = self._trainer
        tensors, is_batch, device = self._read(self.policy.groups, obs)
        tensors = self.policy.with_masks(tensors, obs, action_masks)
        starts = None if episode_start is None else read_flags(episode_start, trainer.spaces.num_envs, trainer.device)
        self._open_own_loop()
        with self._threads():
            return trainer.actions.answer(self._own_loop.act(tensors, starts), is_batch, device)

    def observe(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        demo: Any = False,
        cost: Any = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
    ) -> None:
        """Stores one step of each environment in the replay buffer, in a training loop of your own.

        Args:
            obs: The observation on which the action was chosen. If it is not the previous `next_obs`, the trajectory is
                cut there, so that no n-step return or history spans the gap.
            action: The action that was really executed, in the environment's units.
            reward: The reward that followed.
            next_obs: The observation that followed. At an episode's end, pass its last one, not that of the reset.
            terminated: Whether the episode ended for good, as in a failure, so that no further reward can follow.
            truncated: Whether the episode was cut off, as by a time limit.
            demo: Whether to keep the step as a demonstration too: one flag, or one for each environment.
            cost: The step's cost, for `cost_limit`.
            action_masks: The mask that goes with `obs`. By default it is the one that `act` was given.
            next_action_masks: The mask that goes with `next_obs`. It is needed only where `truncated` is true.
        """
        self._refuse_if_closed()
        trainer, rows = self._trainer, self._trainer.spaces.num_envs
        before, is_batch, _ = self._read(trainer.groups, obs)
        device = next(iter(before.values())).device
        after = to_device(self._read(trainer.groups, next_obs)[0], device)
        before = trainer.actions.masks.beside(before, obs, action_masks)
        after = trainer.actions.masks.beside(after, next_obs, next_action_masks)
        taken = trainer.actions.from_env(trainer.actions.read(action, rows, is_batch).to(trainer.device))
        rewards = copy_as_vector(reward, torch.float32).to(device)
        if len(rewards) != rows:
            raise SpaceError(f"Expected a reward for each of {rows} environments, but got {len(rewards)}.")
        if taken.is_cpu and not all_finite(taken):
            raise SpaceError(f"The action {action} is not finite. Pass the one that was really executed.")
        flags = [read_flags(flag, rows, device) for flag in (terminated, truncated, True)]
        info = {} if cost is None else {COST: copy_as_vector(cost, torch.float32)}
        step = Step(after, after, rewards, flags[0], flags[1], flags[2], rows, info)
        before, step = in_own_loop(self._state.manual, before, taken, step)
        self._open_own_loop()
        with self._threads():
            is_demo = None if demo is False else read_flags(demo, rows, device)
            self._saver.has_unsaved_observations = True
            self._own_loop.observe(before, taken, step, is_demo)

    def add_demonstrations(self, source: str | Iterable[Any]) -> None:
        """Adds recorded episodes, from which `replay.demo_fraction` of each batch is then drawn.

        They are never overwritten, and are saved with the run. An episode that was added before is skipped.

        Args:
            source: What `read_log` returned, a local Minari dataset or its id, or a list of episodes. An episode of T
                steps has T + 1 `observations`, and T each of `actions`, `rewards` and `terminations`, as keys or
                attributes.
        """
        self._take_over_learner()
        with self._state.ranks.all_or_none():
            demonstrations.add_episodes(self._state.features, source)
        if isinstance(source, Log):
            self._state.judging.add(source)
        self._trainer.take_first_ranks_weights()  # the normalisers, where the ranks were given other episodes
        self._saver.has_unsaved_observations = True

    def update(self, *, max_updates: int | None = None) -> dict[str, float]:
        """Makes the gradient updates that are due, in a training loop of your own, then logs, evaluates and saves.

        Args:
            max_updates: The most updates to make in this call, to bound its time. The rest stay due.

        Returns:
            The mean metrics of those updates, or an empty dict if there were none.
        """
        self._refuse_if_closed()
        self._open_own_loop()
        with self._threads():
            return self._own_loop.update(max_updates)

    def save(self, path: AnyPath, *, replay: bool = True, optimizers: bool = True) -> None:
        """Writes a checkpoint, with everything that `Agent.load` needs to go on training.

        To keep only what acts, use `agent.policy.save`.

        Args:
            path: The folder to write. Saving into the same folder again writes only the new part of the replay buffer.
            replay: Whether to include the replay buffer. Without it, a loaded agent collects `learning_starts` steps
                before it learns again.
            optimizers: Whether to include the optimisers' state. Without it, they start afresh.
        """
        self._state.halt_learner()
        target, folder = user_path(path).resolve(), self._saver.folder
        if folder and not self._is_closed and target in (folder.path.resolve(), folder.checkpoints.folder.resolve()):
            return self._saver.save(replay=replay, optimizers=optimizers)
        if is_of_a_run(target):
            raise FileError(f"{target} belongs to a run that this agent does not hold. Choose another folder.")
        with ExitStack() as stack:
            self._state.ranks.on_first(lambda: stack.enter_context(locked(target)))
            self._saver.save(self._saves.setdefault(target, Checkpoints(target)), replay=replay, optimizers=optimizers)

    def close(self) -> None:
        """Saves what the run folder lacks, unlocks it, and closes the environments that supple made.

        After a training loop of your own, it first calls the callbacks' `on_end`. A closed agent can still `predict`.
        """
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with ExitStack() as stack:
            stack.callback(self._state.close)
            if self._saver.folder is not None:
                stack.callback(self._saver.folder.release)
                if self._saver.has_unsaved_observations:
                    stack.callback(self._saver.save_at_the_end)
                    stack.callback(self._state.logger.log_remainder)
            self._state.ending.close_own_loop(error)

    def __reduce__(self) -> NoReturn:
        raise SuppleError(
            "An agent cannot be copied or pickled, because it holds environments and files. Use `agent.save(path)` and "
            "`supple.Agent.load(path)`; or, only to act, copy `agent.policy`."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # Saving takes all ranks, and the others know nothing of this error.
        self._saver.has_unsaved_observations &= self._state.ranks.is_in_step(error)
        self._close(error)

    def _open_own_loop(self) -> None:
        if not self._is_closed:
            goal = self.config.steps or self.step_count
            self._state.ending.open_own_loop(goal, has_a_folder=self._saver.folder is not None)

    def _threads(self) -> Any:
        return using_threads(self._trainer.machine.threads)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise SuppleError("This agent is closed. It can still predict; to go on training, load it again.")

    def _take_over_learner(self) -> None:
        self._refuse_if_closed()
        self._state.halt_learner()

    def _read(self, groups: Groups, obs: Any) -> tuple[Obs, bool, torch.device | None]:
        tensors, is_batch, device = groups.read(obs)
        rows, expected = len(tensors[groups[0].name]), self._trainer.spaces.num_envs
        if rows != expected:
            raise SpaceError(f"The observation is for {rows} environments, but the agent has num_envs={expected}.")
        return tensors, is_batch, device


def _load_beside_an_agent(kind: type[Agent], *arguments: Any, **keywords: Any) -> Agent:
    warn("`load` returns a new agent, and leaves this one as it is. Write `agent = supple.Agent.load(path)`.")
    return kind.load(*arguments, **keywords)


def _take_over(folder: RunFolder, asked: Tree) -> None:
    """Closes the agent that this thread left open on the folder, as a notebook's cell does when it is run again.

    One that is learning, or that another thread made, keeps the folder.
    """
    Config(**asked)  # a slip in the settings closes nothing
    for reference in _MAKERS.keyrefs():
        if (agent := reference()) is None or _MAKERS.get(agent) is not threading.current_thread():
            continue
        ending, own = agent._state.ending, agent._saver.folder
        is_learning = ending.goal is not None and ending.own_loop is None
        if own is not None and own.path.resolve() == folder.path.resolve() and not is_learning:
            agent.close()


def _take_up(folder: RunFolder, state: TrainingState, *, resumes: bool) -> None:
    folder.claim()
    if not resumes and folder.checkpoints.manifests():
        folder.refuse_if_used()  # by a run that came and went while the environments were opened
    state.selector.take_up(folder.best_score() if resumes else None)
    folder.take_up(dump_settings(state.config, state.trainer.machine.to_stored()))
    state.logger.history.files = MetricFiles(folder.own_path, state.logger.history)
    state.logger.watch.write()
