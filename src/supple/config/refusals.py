"""The options that cannot work together. Any pair that is not in this table works."""

from collections.abc import Callable
from typing import NamedTuple

from supple.config import ENDLESS_SCHEDULES, Config
from supple.config.controllers import FrozenPolicy
from supple.errors import SettingError


class Situation(NamedTuple):
    """What the table needs to know about the environment."""

    discrete: bool  # whether the action has a discrete entry
    has_lists: bool
    num_envs: int  # of one rank, over all its workers
    ranks: int = 1
    continuous: bool = True  # whether it has a continuous one
    flat_action: bool = False  # whether it is anything but a Box of floats or a Discrete


def _sequence_length(c: Config) -> int:
    return c.recurrent.length if c.recurrent.memory else 1


def _noises(c: Config) -> set[str]:
    return {noise.kind for noise in c.exploration.noise}


REFUSALS: list[tuple[Callable[[Config, Situation], object], str]] = [
    (
        lambda c, env: env.discrete and c.actor.deterministic,
        "A deterministic actor (td3, ddpg) needs continuous actions. For Discrete actions use sac or sprint.",
    ),
    (
        lambda c, env: env.discrete and _noises(c) & {"gaussian", "ou"},
        "Gaussian and Ornstein-Uhlenbeck noise need continuous actions. Take them out of `exploration.noise`.",
    ),
    (
        lambda c, env: not env.continuous and c.action_bounds is not None,
        "Discrete actions have no bounds. Leave out `action_bounds`.",
    ),
    (
        lambda c, env: not env.continuous and not 0 <= (c.temperature.entropy_ratio or 0) <= 1,
        "With Discrete actions, `temperature.entropy_ratio` is a share of the largest entropy, from 0 to 1.",
    ),
    (
        lambda c, env: env.flat_action and c.symmetry,
        "A mirror maps a Box of floats or a Discrete, and no other action. Leave out `symmetry`.",
    ),
    (
        lambda c, env: c.teacher.group and (env.discrete or env.flat_action),
        "A teacher suggests a Box of floats, and no other action. Leave out `teacher.group`.",
    ),
    (
        lambda c, env: c.actor.distribution and (env.discrete or c.actor.deterministic),
        "`actor.distribution` is for a stochastic actor with continuous actions alone. Leave it out.",
    ),
    (
        lambda c, env: c.actor.deterministic and c.temperature.initial > 0,
        "A deterministic actor has no entropy. Set `temperature.initial` to 0.",
    ),
    (
        lambda c, env: c.actor.target_noise and not c.actor.deterministic,
        "`actor.target_noise` smooths a deterministic actor. Set `actor.deterministic`, or leave it at 0.",
    ),
    (
        lambda c, env: c.actor.log_std_bounds[0] >= c.actor.log_std_bounds[1],
        "`actor.log_std_bounds` should be (low, high) with low < high.",
    ),
    (
        lambda c, env: c.critic.loss != "mse" and c.critic.head != "scalar",
        "`critic.loss` is the scalar head's. The categorical and quantile heads have losses of their own.",
    ),
    (
        lambda c, env: c.critic.support is not None and c.critic.support[0] >= c.critic.support[1],
        "`critic.support` should be (low, high) with low < high.",
    ),
    (
        lambda c, env: c.critic.head == "categorical" and c.critic.atoms == 1,
        "A categorical head needs `critic.atoms` of 2 or more.",
    ),
    (
        lambda c, env: c.critic.target_rule == "truncated" and c.critic.head != "quantile",
        "The target rule `truncated` drops quantiles. Set `critic.head` to quantile, or choose another rule.",
    ),
    (
        lambda c, env: c.critic.target_rule == "truncated" and c.critic.drop >= (c.critic.atoms or 0),
        "`critic.drop` would drop every quantile. Keep it below `critic.atoms`.",
    ),
    (
        lambda c, env: c.critic.target_rule == "subset" and c.critic.subset > c.critic.count,
        "`critic.subset` cannot be larger than `critic.count`.",
    ),
    (
        lambda c, env: c.critic.discount_heads > 1 and {c.gamma, c.final_gamma} & {0, 1},
        "Several `critic.discount_heads` need a `gamma`, and any `final_gamma`, between 0 and 1.",
    ),
    (
        lambda c, env: c.critic.dropout and c.critic.network is not None,
        "`critic.dropout` belongs to the built-in layers. Put `nn.Dropout` into your `critic.network`.",
    ),
    (
        lambda c, env: c.actor.norm == "batch",
        "An actor is given one observation at a time, and so has no batch to normalise by. Set `actor.norm` to rms.",
    ),
    (
        lambda c, env: c.critic.dropout and c.critic.norm == "batch",
        "Dropout would change the variance that BatchNorm keeps. Set `critic.norm` to layer, or `critic.dropout` to 0.",
    ),
    (
        lambda c, env: not (c.actor.learn or c.critic.learn),
        "With `actor.learn` and `critic.learn` both false nothing is learned. To only collect, set updates_per_step=0.",
    ),
    (
        lambda c, env: c.schedule_steps is None and not {c.actor.schedule, c.critic.schedule} <= ENDLESS_SCHEDULES,
        "A learning-rate schedule needs to know its length. Set `steps`.",
    ),
    (
        lambda c, env: {c.actor.optimizer.casefold(), c.critic.optimizer.casefold()} & {"lbfgs", "sparseadam", "muon"},
        "LBFGS needs a closure, SparseAdam sparse gradients, and Muon plain matrices. Choose another `optimizer`.",
    ),
    (
        lambda c, env: c.recurrent.memory and c.recurrent.bidirectional,
        "Memory across steps cannot read a second direction, which would be the future. "
        "Turn off `recurrent.bidirectional`, or use `history` with `recurrent.read_history` in place of memory.",
    ),
    (
        lambda c, env: c.recurrent.memory and c.history > 1,
        "Memory across steps already holds the past. Use either `recurrent.memory` or `history`.",
    ),
    (
        lambda c, env: c.recurrent.memory and c.replay.hindsight,
        "`replay.hindsight` relabels single steps, and memory learns from sequences. Use `history` in place of memory.",
    ),
    (
        lambda c, env: c.replay.priority and c.replay.hindsight,
        "A step's error differs for each new goal, so it has no one priority. Set `replay.priority` or "
        "`replay.hindsight` to 0.",
    ),
    (
        lambda c, env: c.tracking and c.replay.hindsight,
        "`replay.hindsight` changes a step's goal, and `tracking` has summed its errors under the real one. Drop one.",
    ),
    (
        lambda c, env: c.symmetry and (c.tracking or c.max_action_change is not None),
        "A mirror cannot map what `tracking` and `max_action_change` remember. Leave out `symmetry`.",
    ),
    (
        lambda c, env: c.base is None and c.residual_limit != Config.model_fields["residual_limit"].default,
        "`residual_limit` bounds a correction to `base`, and there is none. Set `base`, or use `action_bounds`.",
    ),
    (
        lambda c, env: c.base is not None and (env.discrete or env.flat_action),
        "A correction can be added only to actions that are a Box of floats. Leave out `base`.",
    ),
    (
        lambda c, env: c.base is not None and (c.symmetry or c.replay.hindsight),
        "What `base` would do in a mirror image, or for another goal, is not known. Leave out `symmetry`, and set "
        "`replay.hindsight` to 0.",
    ),
    (
        lambda c, env: isinstance(c.base, FrozenPolicy) and c.replay.device is not None,
        "A policy as `base` runs on the learner's device as steps are stored. Leave out `replay.device`.",
    ),
    (
        lambda c, env: c.cost_limit is not None and not (c.actor.learn and c.critic.learn),
        "To keep `cost_limit`, the actor and the cost's critics have to learn. Set `actor.learn` and `critic.learn`.",
    ),
    (
        lambda c, env: c.actor.smoothness and not env.continuous,
        "`actor.smoothness` calms continuous actions, and there are none. To switch less often, set `action_repeat`.",
    ),
    (
        lambda c, env: c.recurrent.read_history and c.history == 1,
        "`recurrent.read_history` needs a `history` of 2 or more.",
    ),
    (
        lambda c, env: (
            c.precision in ("bf16", "fp16") and (env.has_lists or c.recurrent.memory or c.recurrent.read_history)
        ),
        "A GRU or LSTM runs in float32. Set `precision` to float32 or auto.",
    ),
    (
        lambda c, env: c.batch_size % ((1 + len(c.symmetry)) * _sequence_length(c)),
        "`batch_size` counts mirror images and the steps of sequences, so it should be a multiple of "
        "(1 + the number of mirrors), and with memory of that times `recurrent.length`.",
    ),
    (
        lambda c, env: env.ranks > 1 and c.batch_size % (env.ranks * (1 + len(c.symmetry)) * _sequence_length(c)),
        "`batch_size` is shared out among the ranks, so it should be a multiple of their number "
        "(and each rank's share a multiple of what mirrors and sequences need).",
    ),
    (
        lambda c, env: c.replay.capacity < env.ranks * env.num_envs * (c.history + 1),
        "`replay.capacity` should hold at least `history` + 1 steps for each environment.",
    ),
    (
        lambda c, env: c.workers and (c.parallel or 1) > 1,
        "Each worker steps its environments on one core. Leave out `parallel` and add workers, or set workers=0.",
    ),
    (
        lambda c, env: c.safe_action is not None and (c.workers or c.overlap or (c.parallel or 1) > 1),
        "`safe_action` needs a plant that is stepped in supple's own process, with no action chosen ahead. Set "
        "workers=0, parallel=1 and overlap=False.",
    ),
    (
        lambda c, env: c.control_period and (c.workers or c.overlap or (c.parallel or 1) > 1 or env.ranks > 1),
        "With `control_period` one thread steps the plant, and a second one learns meanwhile. Set workers=0, "
        "parallel=1 and overlap=False, and start a single rank.",
    ),
    (
        lambda c, env: c.control_period and c.eval_every,
        "With `control_period` the plant cannot wait for an evaluation. Set eval_every=0, and call `evaluate` between "
        "calls of `learn`.",
    ),
    (
        lambda c, env: c.cluster and not c.workers,
        "`cluster` says where the workers run, and there are none. Set `workers`, or leave `cluster` out.",
    ),
]


def refuse_conflicts(config: Config, facts: Situation) -> None:
    reasons = [reason for applies, reason in REFUSALS if applies(config, facts)]
    if reasons:
        raise SettingError("\n".join(reasons))
