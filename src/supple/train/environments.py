"""A run's environments: those it trains in, here or in workers, and the one it is evaluated in."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from supple.data import Obs
from supple.envs.adapter import Adapter
from supple.envs.copies import Copies
from supple.envs.goals import goal_method
from supple.envs.sources import is_shipped_id
from supple.errors import EnvError, warn
from supple.policy import Policy
from supple.replay.hindsight import NO_COMPUTE_REWARD, Hindsight
from supple.train.evaluation import Evaluation, evaluate
from supple.train.setup import Setup, open_for_evaluation

_NO_JUDGE_BESIDE_WORKERS = (
    "`replay.hindsight` calls `compute_reward` in the learner's process, and all environments are in workers. "
    "Pass one as `eval_env`, set `eval_every` so that a copy is made, or set workers=0."
)


class Environments:
    def __init__(self, setup: Setup) -> None:
        self.config, self.spaces, self.may_copy = setup.config, setup.spaces, setup.may_copy
        self.own, self.pool, self.for_evaluation = setup.envs, setup.pool, setup.eval_envs
        self.obs: Obs | None = None  # what `own` shows; None until it is reset
        self.stored: dict[str, Any] | None = None  # a checkpoint's state, until the environments are first needed
        self.side_by_side: Adapter | None = None  # for periodic evaluation, where copies cost nothing
        self.has_eval_env = setup.eval_envs is not None

    @property
    def can_train(self) -> bool:
        return self.own is not None or self.pool is not None

    def lend_goals(self, hindsight: Hindsight) -> None:
        """New goals are judged where the learner is, so with workers only a second environment can do it."""
        for envs in filter(None, (self._second() if self.pool else self.for_evaluation, self.own)):
            compute_reward: Callable[..., Any] | None = goal_method(envs.env, "compute_reward")
            if compute_reward:
                hindsight.compute_reward = compute_reward
                hindsight.compute_terminated = goal_method(envs.env, "compute_terminated")
        if hindsight.compute_reward is None and self.can_train:
            raise EnvError(NO_COMPUTE_REWARD if self.own or self.for_evaluation else _NO_JUDGE_BESIDE_WORKERS)

    def _second(self) -> Adapter | None:
        if self.for_evaluation is None and self.may_copy:
            self.for_evaluation = open_for_evaluation(self.config.env, self.spaces, self.config)
        return self.for_evaluation

    def evaluate(self, policy: Policy, episodes: int, seed: int, deterministic: bool = True) -> Evaluation:
        if (second := self._second()) is not None:
            return evaluate(policy, second, episodes, seed, deterministic)
        if not self.can_train:
            raise EnvError("This agent has no environment to evaluate in. Pass `env`.")
        self.lend()
        if self.own is not None:
            return evaluate(policy, self.own, episodes, seed, deterministic)
        assert self.pool is not None
        return self.pool.evaluate(policy, episodes, seed, deterministic)

    def evaluate_periodically(self, policy: Policy, seed: int) -> Evaluation:
        """A call of the policy costs what a simulator's step does, so episodes share it if they may."""
        config = self.config
        copies = min(config.eval_episodes, self.spaces.num_envs) if isinstance(self.own, Copies) else 1
        if copies == 1 or self.has_eval_env or config.wrappers or not is_shipped_id(config.env):
            return self.evaluate(policy, config.eval_episodes, seed)
        self.side_by_side = self.side_by_side or open_for_evaluation(config.env, self.spaces, config, copies)
        return evaluate(policy, self.side_by_side, config.eval_episodes, seed)

    def lend(self) -> None:
        """Someone else will step the training environments, so their episodes are cut."""
        self.restore()
        self.obs = None

    def restore(self) -> None:
        """Takes up a checkpoint's episodes. Not at loading, which should step no environment and start no process."""
        if self.stored is None or not self.can_train:
            return
        state, obs = self.stored["state"], self.stored["obs"]
        was_in_workers = bool(state.get("has_stepped"))
        if self.pool is not None:
            self.pool.load_state_dict(state)
        elif self.own is not None and self.own.resume(state.get("workers", [state])[0] or {}, obs):
            self.obs, obs = obs, None
        self.stored = None
        if was_in_workers or (obs is not None and self.pool is not None):
            warn("Episodes in workers cannot be taken up, so the unfinished ones are cut. Nothing else is lost.")
        elif obs is not None:
            reason = "did not repeat the same steps" if self.config.resume_episodes else "cannot be put back as it was"
            warn(f"The environment {reason}, so its unfinished episodes are cut and it is reset. Nothing else is lost.")

    def state_dict(self) -> dict[str, Any] | None:
        training = self.own or self.pool
        if self.stored is not None or training is None:
            return self.stored
        return {"state": training.state_dict(), "obs": self.obs}

    def close(self) -> None:
        with suppress(Exception):  # it is kept for a later `save`, but a dead simulator must still be closed
            self.stored = self.state_dict()
        for envs in (self.pool, self.own, self.for_evaluation, self.side_by_side):
            if envs is not None:
                envs.close()
        self.own = self.pool = self.for_evaluation = self.side_by_side = None
        self.may_copy = False
