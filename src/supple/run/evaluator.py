"""Where a run's policy is scored: in a second environment if there is one, and else in those it trains in."""

from collections.abc import Callable
from contextlib import closing, suppress
from itertools import chain, count
from typing import Any

from supple.core.collect.local import Local
from supple.core.collect.manual import Manual
from supple.core.collect.source import Source
from supple.envs.adapter import Adapter
from supple.envs.copies import Copies, spread_of
from supple.envs.goals import goal_method
from supple.envs.sources import is_shipped_id
from supple.errors import EnvError
from supple.evaluation.rollouts import Cancelled, Evaluation, evaluate
from supple.evaluation.score import Stakes, Verdict, judge
from supple.features.hindsight import NO_COMPUTE_REWARD, Hindsight
from supple.policy import Policy
from supple.run.setup.opening import Setup, open_for_evaluation
from supple.run.workers.source import Workers
from supple.system.seeds import derive_seed

MOST_AT_ONCE = 16  # episodes that confirm a stop. More would often be played in vain
_NO_JUDGE_BESIDE_WORKERS = (
    "`replay.hindsight` calls `compute_reward` in the learner's process, and all environments are in workers. "
    "Pass one as `eval_env`, set `eval_every` so that a copy is made, or set workers=0."
)


class Evaluator:
    def __init__(self, setup: Setup, source: Source, policy: Policy) -> None:
        self.setup, self.config, self.source, self.policy = setup, setup.config, source, policy
        self.envs, self.may_copy = setup.eval_envs, setup.may_copy
        self.side_by_side: dict[int, Adapter] = {}  # by their number: for periodic evaluation, where copies are cheap

    def _second(self) -> Adapter | None:
        if self.envs is None and self.may_copy:
            self.envs = open_for_evaluation(self.config.env, self.setup.spaces, self.config)
        return self.envs

    def evaluate(self, episodes: int, seed: int, deterministic: bool = True) -> Evaluation:
        if (second := self._second()) is not None:
            return evaluate(self.policy, second, episodes, seed, deterministic)
        if isinstance(self.source, Workers):
            return self.source.evaluate(self.policy, episodes, seed, deterministic)
        if not isinstance(self.source, Local):
            raise EnvError("This agent has no environment to evaluate in. Pass `env`.")
        self.source.lend()
        return evaluate(self.policy, self.source.envs, episodes, seed, deterministic)

    def judge(self, stakes: Stakes, is_cancelled: Callable[[], bool]) -> Verdict | None:
        """The periodic evaluation, and what it takes to confirm it. None where it was cancelled."""
        config, at_once = self.config, min(self.setup.spaces.num_envs, MOST_AT_ONCE) if self._has_cheap_copies else 1
        first = derive_seed(config.seed, "periodic", self.source.clock.now)
        seeds = chain([first], (derive_seed(first, "confirmation", index) for index in count()))

        def play(needed: float) -> Evaluation:
            episodes = max(config.eval_episodes, at_once if needed >= at_once else 0)
            envs = self._for_periodic_use(min(episodes, self.setup.spaces.num_envs))
            return evaluate(self.policy, envs, episodes, next(seeds), is_cancelled=is_cancelled, in_detail=False)

        with suppress(Cancelled):
            return judge(play, stakes)
        return None

    @property
    def _has_cheap_copies(self) -> bool:
        config, setup = self.config, self.setup
        has_copies = config.eval_every == "auto" and setup.envs is not None and isinstance(setup.envs.innermost, Copies)
        return setup.eval_envs is None and (has_copies or (is_shipped_id(config.env) and not config.wrappers))

    def _for_periodic_use(self, copies: int) -> Adapter:
        """Episodes that run side by side share the calls of the policy, and the cores. `parallel` changes none."""
        try:
            envs = self._beside_training(copies) if copies > 1 and self._has_cheap_copies else self._second()
        except Exception as error:
            error.add_note("supple was making the environment again, to evaluate in it. For none, set eval_every=0.")
            raise
        assert envs is not None  # or `eval_every` would be 0
        return envs

    def _beside_training(self, copies: int) -> Adapter:
        config, made, leader = self.config, self.side_by_side, spread_of(self.setup.envs)
        if copies not in made:
            made[copies] = open_for_evaluation(config.env, self.setup.spaces, config, copies, leader=leader)
        if leader is not None and (own := spread_of(made[copies])) is not None:
            own.follow(leader)
        return made[copies]

    def evaluate_in(self, env: Any, episodes: int, seed: int, deterministic: bool) -> Evaluation:
        source = self.source
        if isinstance(source, Local) and getattr(env, "unwrapped", env) is getattr(source.env, "unwrapped", source.env):
            source.lend()
        with closing(open_for_evaluation(env, self.setup.spaces, self.config, trained=self.setup.wrapping)) as envs:
            return evaluate(self.policy, envs, episodes, seed, deterministic)

    def lend_goals(self, hindsight: Hindsight) -> None:
        """New goals are judged where the learner is, so with workers only a second environment can do it."""
        own = self.setup.envs
        for envs in filter(None, (self._second() if self.setup.pool else self.envs, own)):
            if compute_reward := goal_method(envs.env, "compute_reward"):
                hindsight.compute_reward = compute_reward
                hindsight.compute_terminated = goal_method(envs.env, "compute_terminated")
        if hindsight.compute_reward is None and not isinstance(self.source, Manual):
            raise EnvError(NO_COMPUTE_REWARD if own or self.envs else _NO_JUDGE_BESIDE_WORKERS)

    def close(self) -> None:
        for envs in filter(None, (self.envs, *self.side_by_side.values())):
            envs.close()
        self.envs, self.side_by_side, self.may_copy = None, {}, False
