"""The workers of a run, as one source of vector steps.

A worker collects only what it is ordered to, and has at most two orders that the learner has not yet read. The learner
runs the updates that are due after each step that it reads. So neither side can run ahead of `updates_per_step`.
"""

import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from torch import Tensor

from supple.config import Config
from supple.data import Obs, Step, derive_seed
from supple.envs.sources import is_shipped_id
from supple.errors import EnvError, warn
from supple.policy import Policy
from supple.spaces import Spaces
from supple.train.evaluation import Evaluation
from supple.train.trainer import Trainer
from supple.train.workers.collector import ACTOR_CODE, ENV_CODE
from supple.train.workers.messages import Delivery, Link, Order, Weights, pack_code
from supple.train.workers.worker import Call, LostError, Worker

ORDERS_AHEAD = 2  # one to work on, and one to go on with while the first is on its way
LONGEST_CHUNK, CHUNK_BYTES = 32, 2**22
UPDATES_AHEAD = 64  # all orders together are worth about this many updates, which bounds the policy's lag
MOST_RESTARTS, STEPS_TO_FORGIVE = 3, 1000  # of one worker, unless it takes that many vector steps in between
POLL_SECONDS, CLOSE_SECONDS = 0.1, 5.0


class Arrival(NamedTuple):
    obs: Obs
    action: Tensor
    step: Step
    envs: slice  # the worker's, among all
    after_reset: bool


class Pool:
    def __init__(self, env: Any, config: Config, shipped_count: int, make_link: Callable[[], Link]) -> None:
        self.make_link = make_link
        making = Config(**{name: getattr(config, name) for name in ("env_kwargs", "wrappers", "num_envs")}, threads=1)
        self.opening = (pack_code((env, _own_spec(env), making), ENV_CODE), math.ceil(shipped_count / config.workers))
        self.workers = [Worker(index, config.worker_timeout) for index in range(config.workers)]
        self.close = weakref.finalize(self, _close, self.workers)
        self.arrivals: deque[Arrival] = deque()  # of the chunk that is being read
        self.weights, self.published_at = Weights(-1, {}), -1  # and the count of updates behind them
        self.sums = defaultdict[str, float](float)  # since the last row of metrics
        self.began = self.measured_at = time.monotonic()
        self.step_count = self.restarts = 0

    def open(self) -> Spaces:
        """Starts the workers, to learn the spaces of one."""
        try:
            for worker in self.workers:
                self._open(worker)
            spaces = [worker.receive() for worker in self.workers]
        except BaseException:
            self.close()
            raise
        return spaces[0]

    def bind(self, config: Config, spaces: Spaces, seed: int) -> None:
        self.binding, self.seed = pack_code((_for_acting(config), spaces), ACTOR_CODE), seed
        self.envs_each = spaces.num_envs // len(self.workers)
        started = [worker for worker in self.workers if worker.link is not None]
        for worker in started:
            self._bind(worker)
        for worker in started:
            worker.receive()

    def _open(self, worker: Worker) -> None:
        worker.link = self.make_link()
        worker.send("open", *self.opening)

    def _bind(self, worker: Worker) -> None:
        seed = derive_seed(self.seed, f"worker {worker.index} start {worker.starts}", self.step_count)
        worker.send("bind", self.binding, seed, worker.env_state)
        worker.starts += 1

    def start(self, step_count: int, workers: Sequence[Worker] | None = None) -> None:
        """Starts those that are not running, as after loading, and waits for them."""
        self.step_count = step_count
        missing = [worker for worker in workers or self.workers if worker.link is None]
        try:
            for worker in missing:
                self._open(worker)
                self._bind(worker)
            for worker in missing:
                while worker.calls:
                    worker.receive()
        except BaseException:
            for worker in missing:
                worker.kill()
            raise
        self.published_at = -1  # the user may have changed the weights
        self.began = self.measured_at = time.monotonic()

    def take(self, trainer: Trainer, wanted: int, whole_info: bool) -> Arrival | None:
        """The next vector step, or None if there is none for a moment. No more than `wanted` steps are on order."""
        if not self.arrivals:
            self.step_count = trainer.step_count
            if any(worker.link is None for worker in self.workers):  # lost outside training
                self.start(self.step_count)
            self._order(trainer, wanted, whole_info)
            if worker := self._next_with_news():
                self._read(worker, trainer.updater.count)
        return self.arrivals.popleft() if self.arrivals else None

    def _order(self, trainer: Trainer, wanted: int, whole_info: bool) -> None:
        config, places = trainer.config, ORDERS_AHEAD * len(self.workers) * self.envs_each
        longest = min(
            LONGEST_CHUNK,
            CHUNK_BYTES / (self.envs_each * trainer.ring.bytes_per_step),
            UPDATES_AHEAD / max(places * trainer.ranks.size * config.updates_per_step, 1),
            wanted / places,  # so that the last steps are spread over all workers
        )
        on_order = sum(call.steps for worker in self.workers for call in worker.calls)
        for depth in range(ORDERS_AHEAD):
            for worker in self.workers:
                if on_order < wanted and worker.is_ready and len(worker.calls) == depth:
                    length = min(worker.length, max(int(longest), 1), math.ceil((wanted - on_order) / self.envs_each))
                    at_random = trainer.step_count + on_order * trainer.ranks.size < (config.random_steps or 0)
                    weights = self._publish(trainer)
                    order = Order(length, at_random, whole_info, weights if weights.version > worker.version else None)
                    worker.send("collect", order, steps=length * self.envs_each, updates=self.published_at)
                    worker.version, on_order = weights.version, on_order + length * self.envs_each

    def _publish(self, trainer: Trainer) -> Weights:
        if self.published_at != trainer.updater.count:
            self.weights = Weights.of(trainer.learner.actor, self.weights.version + 1)
            self.published_at = trainer.updater.count
        return self.weights

    def _next_with_news(self) -> Worker | None:
        """The one whose call is the oldest, so that none starves."""
        if not any(worker.has_news() for worker in self.workers):
            started = time.monotonic()
            wait([worker.calls[0].reply for worker in self.workers if worker.calls], POLL_SECONDS, FIRST_COMPLETED)
            self.sums["learner waited"] += time.monotonic() - started
        return min(filter(Worker.has_news, self.workers), key=lambda worker: worker.calls[0].sent_at, default=None)

    def _read(self, worker: Worker, updates: int) -> None:
        call = worker.calls[0]
        try:
            answer = worker.receive()
        except LostError as error:
            return self._replace(worker, error)
        except Exception as error:
            if call.name == "collect":
                raise
            # The lost one may still hold a licence or a port.
            return self._replace(worker, LostError(f"Worker {worker.index} could not start again: {error!r:.300}."))
        if call.name == "collect":
            self._unpack(worker, call, answer, updates)

    def _unpack(self, worker: Worker, call: Call, delivery: Delivery, updates: int) -> None:
        envs, length = (
            slice(worker.index * self.envs_each, (worker.index + 1) * self.envs_each),
            len(delivery.chunk.infos),
        )
        for index, (obs, action, step) in enumerate(delivery.chunk.unpack()):
            self.arrivals.append(Arrival(obs, action, step, envs, delivery.after_reset and index == 0))
        worker.env_state, worker.length = delivery.env_state, 2 * length
        worker.steps_since_loss += length
        steps, waited = length * self.envs_each, min(delivery.waited, time.monotonic() - self.began)
        lag = steps * (updates - call.updates)
        for name, value in {"steps": steps, "lag": lag, "waited": waited, "worked": delivery.worked}.items():
            self.sums[name] += value

    def _replace(self, worker: Worker, error: LostError) -> None:
        """The others go on meanwhile. The first chunk of the new one cuts the old one's segments."""
        self._give_up(worker, error)
        self._open(worker)
        self._bind(worker)

    def _give_up(self, worker: Worker, error: LostError) -> None:
        """Raises, if it has been lost too often to be replaced."""
        worker.kill()
        worker.losses = 1 if worker.steps_since_loss >= STEPS_TO_FORGIVE else worker.losses + 1
        worker.steps_since_loss = 0
        if worker.losses > MOST_RESTARTS:
            worker.losses = 0
            raise EnvError(
                f"{error} It has been replaced {MOST_RESTARTS} times in a row, so training stops. "
                "To see the fault in this process, set workers=0."
            ) from error
        self.restarts += 1
        warn(f"{error} It is replaced, and its unfinished episodes are cut.")

    def evaluate(self, policy: Policy, episodes: int, seed: int, deterministic: bool) -> Evaluation:
        """In the first worker's environments. There is no time limit, since an episode may take any time."""
        worker = self.workers[0]
        while True:
            self.start(policy.step_count, [worker])
            worker.version = -1
            try:
                return worker.ask("evaluate", Weights.of(policy.actor, -1), episodes, seed, deterministic)
            except LostError as error:
                self._give_up(worker, error)

    def take_metrics(self) -> dict[str, float]:
        sums, now = self.sums, time.monotonic()
        seconds, self.sums, self.measured_at = now - self.measured_at, defaultdict(float), now
        metrics: dict[str, float] = {"workers/restarts": self.restarts}
        if sums["steps"]:
            metrics |= {
                "workers/policy_lag": sums["lag"] / sums["steps"],
                "workers/learner_wait": min(sums["learner waited"] / seconds, 1),
                "workers/collector_wait": sums["waited"] / (sums["waited"] + sums["worked"]),
            }
        return metrics

    def state_dict(self) -> dict[str, Any]:
        states = [worker.env_state for worker in self.workers]
        return {"workers": states, "has_stepped": any(states), "restarts": self.restarts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restarts = state.get("restarts", 0)
        states = state.get("workers", [state])  # a run without workers has one
        for worker in self.workers:
            worker.env_state = states[worker.index % len(states)]
            if worker.link is not None and worker.env_state is not None:
                worker.ask("resume", worker.env_state)


def _own_spec(env: Any) -> EnvSpec | None:
    """An id that the user's program has registered is unknown to a fresh process, and so is that program."""
    spec = gymnasium.registry.get(env) if isinstance(env, str) and not is_shipped_id(env) else None
    if spec is not None and isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return replace(spec, entry_point=creator)
    return spec


def _for_acting(config: Config) -> Config:
    """Without the user's code that a collector never runs, and so need not be able to load."""
    training: dict[str, Any] = {"extra_loss": None, "optimizer_kwargs": {}}
    actor = config.actor.model_copy(update=training)
    critic = type(config.critic)(observations=config.critic.observations)
    unused: dict[str, Any] = {"env": None, "env_kwargs": {}, "wrappers": (), "symmetry": (), "resume_episodes": False}
    return config.model_copy(update=unused | {"actor": actor, "critic": critic})


def _close(workers: Sequence[Worker]) -> None:
    """Each gets a moment to close its environments."""
    try:
        wait([worker.post("close") for worker in workers if worker.link is not None], CLOSE_SECONDS)
    finally:
        for worker in workers:
            worker.kill()
