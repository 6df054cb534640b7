"""The settings tree. Its defaults are classic SAC; a recipe is a `Config` that departs from them.

A stored config leaves out the settings that were added after it, so a default here never changes.
"""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, ValidationError

from supple.config.controllers import Base
from supple.config.sections import (
    ENDLESS_SCHEDULES,
    Actor,
    Critic,
    Exploration,
    Images,
    Mirror,
    Network,
    Noise,
    Permutation,
    Pretraining,
    Recurrent,
    Replay,
    Teacher,
    Temperature,
)
from supple.config.values import (
    OBJECT,
    Bound,
    Code,
    Count,
    Fact,
    Few,
    Fraction,
    Keywords,
    Names,
    NonNegative,
    Number,
    Positive,
    Section,
    Size,
    Steps,
    Text,
    as_listed,
    as_number,
    as_plain,
)
from supple.errors import SettingError, suggest
from supple.system.user_code import import_path

__all__ = [
    "ENDLESS_SCHEDULES",
    "OBJECT",
    "USUAL_N_STEP",
    "Actor",
    "Config",
    "Critic",
    "Fact",
    "Images",
    "Mirror",
    "Network",
    "Noise",
    "Permutation",
    "Recurrent",
    "Section",
    "Temperature",
    "setting_fields",
    "settings_that",
    "takes_list",
]

USUAL_N_STEP = 2  # what `auto` stands for until it is measured, and where it cannot be
_Seconds = Annotated[float, Field(gt=0, le=1e6), BeforeValidator(as_number)]


def _host_and_port(address: str) -> str:
    """Ray takes some other words, such as `local`, as an order to start a cluster."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError("should be the host:port of a Ray cluster's head, as `ray start --head` prints it")
    return address


def _as_pairs(value: Any) -> Any:
    """`0 2 1 3` means the same as `[[0, 2], [1, 3]]`."""
    items = [as_plain(item) for item in as_listed(value)]
    if any(isinstance(item, list | tuple) for item in items):
        return items
    if len(items) % 2:
        raise ValueError("should be pairs of a measurement and its set point, such as [(0, 2)]")
    return list(zip(items[::2], items[1::2], strict=True))


class Config(Section):
    """Every setting of a run, as one frozen tree. Pass it to `Agent` in place of a recipe's name.

    It starts from its own `recipe`, which by default is `sac`. A step is one transition of one environment.

    Args:
        **settings: Any of the settings, such as `gamma=0.98`, with a dict for a section, such as `actor={"lr": 1e-4}`.
            The manual's page Settings and `supple train --help` explain each.
    """

    recipe: Annotated[str, Fact.IN_POLICY] = "sac"
    """The algorithm, whose defaults the other settings override. `Agent` and `supple train` default to `sprint`."""
    env: Annotated[
        Any, PlainSerializer(import_path, when_used="json-unless-none"), Fact.MAY_NAME_CODE, Fact.MAY_DIFFER_BY_RANK
    ] = None
    """The environment: a Gymnasium id, `envpool:Id`, `module:Id`, `walk:file.xml`, a `Robot`, or a class or function
    that makes one, which may be written as `file.py:name` or `module:name`.
    """
    env_kwargs: Annotated[Keywords, Fact.MAY_NAME_CODE, Fact.MAKES_THE_ENV, Fact.MAY_DIFFER_BY_RANK] = Field(
        default_factory=dict
    )
    """Keyword arguments for making the environment."""
    wrappers: Annotated[
        tuple[Code, ...], BeforeValidator(as_listed), Fact.MAY_NAME_CODE, Fact.MAKES_THE_ENV, Fact.MAY_DIFFER_BY_RANK
    ] = ()
    """Classes or functions that wrap each environment, innermost first."""
    num_envs: Annotated[
        Annotated[int, Field(ge=1, le=2**20), BeforeValidator(as_number)] | None,
        Fact.MAKES_THE_ENV,
        Fact.SUITS_ONE_ENV,
        Fact.IS_DECIDED_ONCE,
    ] = None
    """Number of parallel environments, in each worker and rank. Unset: as many as the recipe likes for an id that
    Gymnasium or EnvPool ships, and 1 for your own environment.
    """
    parallel: Annotated[Few | None, Fact.SUITS_ONE_ENV, Fact.MAY_DIFFER_BY_RANK] = None
    """Number of CPU cores that step the parallel environments. It does not change the result. Unset: as many as help
    for a shipped id, and 1 for your own environment.
    """
    max_episode_steps: Annotated[Count | None, Fact.MAKES_THE_ENV, Fact.IN_POLICY] = None
    """Truncate each episode after this many steps. For an id, it replaces the registered time limit."""
    action_bounds: Annotated[Annotated[tuple[Bound, Bound], BeforeValidator(as_plain)] | None, Fact.IN_POLICY] = None
    """The lowest and the highest action, each as one number or one per joint. Unset: the action space's bounds."""
    action_repeat: Annotated[Few, Fact.IN_POLICY, Fact.GIVES_WEIGHTS_MEANING] = 1
    """Hold each action for this many steps (frame skip). You still call `predict` at every step."""
    max_action_change: Annotated[
        Annotated[Positive | tuple[Positive, ...], BeforeValidator(as_plain)] | None,
        Fact.IN_POLICY,
        Fact.GIVES_WEIGHTS_MEANING,
    ] = None
    """A hard rate limit: the most that the action may move in one step, in its own units. One number, or one per joint.
    """
    tracking: Annotated[
        tuple[tuple[int | str, int | str], ...], BeforeValidator(_as_pairs), Fact.IN_POLICY, Fact.GIVES_WEIGHTS_MEANING
    ] = ()
    """Pairs of a measurement and its set point, as indices into the observation or names of groups. The networks then
    also read the error and its integral, as a PI controller does.
    """
    tracking_bonus: NonNegative = 2.0
    """With `tracking`: the size of an extra training reward near the set points, as a multiple of the rewards' spread.
    Reported returns leave it out.
    """
    base: Annotated[Base, Fact.IN_POLICY, Fact.GIVES_WEIGHTS_MEANING, Fact.MAY_NAME_CODE] = None
    """A controller to which the agent learns a correction: a `supple.PI`, a policy or its path, or a function from an
    observation to an action.
    """
    residual_limit: Annotated[Positive, Field(le=1), Fact.IN_POLICY, Fact.GIVES_WEIGHTS_MEANING] = 0.2
    """With `base`: the largest correction in either direction, as a share of the action's whole range."""
    cost_limit: NonNegative | None = None
    """The most cost that an episode may have on average. The cost is `info["cost"]`, or the third of six values from
    `step`.
    """
    safe_action: Annotated[Bound, Fact.IN_POLICY] = None
    """The action to send as one last step whenever supple stops or pauses, in the environment's units. One number
    stands for every entry.
    """
    control_period: Annotated[_Seconds | None, Fact.IN_POLICY] = None
    """Seconds between the starts of two steps, by the wall clock. The learner then works beside the actor, so the run
    is not repeatable bit for bit.
    """
    steps: Annotated[Steps | None, Fact.IS_DECIDED_ONCE] = None
    """Total number of steps to train for. The command line's default is 1,000,000."""
    schedule_steps: Annotated[Count | None, Fact.IS_DECIDED_ONCE] = None
    """Number of steps over which a learning-rate schedule runs. Unset: `steps`, as it was when the run began."""
    stop_at_return: Number | None = None
    """Stop once the mean episode return has reached this, and further episodes confirm it."""
    seed: Annotated[Steps, Fact.IN_POLICY] = 1
    """Seeds the weights, the environments and every random draw."""
    label: Annotated[Text | None, Fact.MAY_DIFFER_BY_RANK, Fact.IN_POLICY] = None
    """A name for the run, shown in reports and trackers."""
    interface: Annotated[Keywords, Fact.MAY_DIFFER_BY_RANK, Fact.IN_POLICY] = Field(default_factory=dict)
    """What the code that runs the policy has to know, such as the period. Exports carry it, and a `Robot` fills it."""
    init_from: Text | None = None
    """A run folder, checkpoint or policy file whose weights a new run starts from."""
    device: Annotated[str, Fact.PICKS_THE_MACHINE, Fact.MAY_DIFFER_BY_RANK] = "auto"
    """Where the networks train: `cpu`, `cuda`, `cuda:1` and so on. `auto` takes a GPU unless the networks are small."""
    threads: Annotated[Few | Literal["auto"], Fact.PICKS_THE_MACHINE, Fact.MAY_DIFFER_BY_RANK] = "auto"
    """Number of CPU threads for the gradient update. `auto` uses fewer when other work needs the cores."""
    compile: Annotated[bool | Literal["auto"], Fact.PICKS_THE_MACHINE, Fact.IN_POLICY] = "auto"
    """Compile the gradient update and `predict` to native code. On a GPU, `auto` compiles only in a run that is long
    enough to gain by it.
    """
    precision: Literal["float32", "bf16", "fp16", "auto"] = "float32"
    """Mixed precision for the networks in the update. `auto` is `bf16` on a GPU that has it, and otherwise `float32`.
    """
    workers: Annotated[int, Field(ge=0, le=4096), BeforeValidator(as_number)] = 0
    """Number of processes that collect experience asynchronously, each with `num_envs` environments. 0 uses none."""
    cluster: Annotated[Annotated[str, AfterValidator(_host_and_port)] | None, Fact.MAY_DIFFER_BY_RANK] = None
    """Provisional. The `host:port` of a running Ray cluster, on which to place the workers."""
    worker_timeout: _Seconds = 60.0
    """A worker that takes more than this many seconds for a step is replaced."""
    rank_timeout: _Seconds = 600.0
    """In distributed training, the job fails if a rank is silent for this many seconds. Allow for an evaluation or a
    save on rank 0.
    """
    eval_every: Annotated[Steps | Literal["auto"] | None, Fact.IS_DECIDED_ONCE] = None
    """Steps between evaluations; 0 turns them off. `auto` considers one every 10,000 steps, or 1000 × `num_envs` if
    that is more, and skips most of those at which neither a stop nor a new best is likely. Unset: off, unless there is
    a second environment to evaluate in (a shipped id, `eval_env`, or `num_envs` above 1). Then it is `auto`; or that
    interval with no skipping, given `eval_env`, `cost_limit`, or one update a step or more.
    """
    eval_episodes: Count = 10
    """Number of episodes in each evaluation."""
    checkpoint_every: Steps = 50_000
    """Steps between checkpoints; 0 saves only at the end."""
    resume_episodes: Annotated[bool | None, Fact.SUITS_ONE_ENV, Fact.IS_DECIDED_ONCE] = None
    """On resume, restore unfinished episodes by repeating their actions. Unset: only for ids that Gymnasium ships,
    since repeated actions could move hardware.
    """
    log_every: Count = 1000
    """Steps between rows of metrics."""
    log_info: Names = ()
    """Keys of `info` whose mean per step is logged as `info/<key>`. Write `a.b` for a key in a nested dict."""
    trackers: Annotated[
        tuple[Literal["wandb", "mlflow"], ...], BeforeValidator(as_listed), Fact.MAY_DIFFER_BY_RANK
    ] = ()
    """Also send the settings and metrics to Weights & Biases or MLflow. Their own environment variables say where."""
    progress: Annotated[bool | None, Fact.MAY_DIFFER_BY_RANK] = None
    """Show a progress bar. Unset: on the command line, and in Python at a terminal."""

    gamma: Fraction = 0.99
    """The discount factor. The agent looks about 1 / (1 − gamma) steps ahead."""
    final_gamma: Fraction | Literal["auto"] | None = None
    """The discount moves from `gamma` to this over the first 100,000 steps. `auto` raises it where observations change
    slowly, from `gamma`³ if episodes can also terminate. In brief episodes with dense rewards it takes 0.98, until the
    return stops rising. Unset: it stays at `gamma`.
    """
    n_step: Few | Literal["auto"] = 1
    """Number of rewards in each TD target (n-step returns). `auto` picks 1 to 4, by how fast the observations change
    during warm-up, and at least 3 once the run leaves a plateau.
    """
    min_n_step: Few = 1
    """The smallest value that `n_step="auto"` may pick."""
    tau: Fraction = 0.005
    """How far the target networks move towards the trained ones at each update (Polyak averaging)."""
    batch_size: Annotated[int, Field(ge=1, le=2**22), BeforeValidator(as_number)] = 256
    """Number of samples in each gradient update, including the mirror images that `symmetry` adds."""
    learning_starts: Steps = 1000
    """Number of warm-up steps to collect before the first gradient update."""
    random_steps: Annotated[Steps | None, Fact.IS_DECIDED_ONCE] = None
    """Number of steps at the start that take random actions. Unset: `learning_starts`, or 0 with `init_from`."""
    updates_per_step: Annotated[NonNegative, Field(le=10_000)] = 1.0
    """Gradient updates for each step (the update-to-data ratio). 0.25 means one update for every four steps."""
    overlap: bool = False
    """Make gradient updates while the environments step, on another core if there is one. Actions then come from
    weights that are one step of the parallel environments old.
    """
    normalize_observations: Annotated[bool, Fact.IN_POLICY] = False
    """Standardise vector observations by their running mean and standard deviation: (x − mean) / (std + 0.01)."""
    observation_clip: Annotated[Positive | None, Fact.IN_POLICY, Fact.GIVES_WEIGHTS_MEANING] = None
    """With `normalize_observations`: clip at this many standard deviations, and leave out the 0.01, so that the
    observations' units do not matter.
    """
    reward_scale: Annotated[Positive | Literal["auto"] | None, Fact.GIVES_WEIGHTS_MEANING] = None
    """Multiply rewards by this for training. `auto` adapts it to the returns seen. Unset: 1, or `auto` for a
    categorical critic with no `support`.
    """
    history: Annotated[Few, Fact.IN_POLICY] = 1
    """Give the networks the last this many observations (frame stacking), with zeros before the episode's start."""
    max_length: Annotated[Size, Fact.IN_POLICY] = 32
    """The most items that are read of a `Sequence` observation. A longer list keeps its first ones."""
    symmetry: Annotated[tuple[Mirror | Code, ...], BeforeValidator(as_listed), Fact.MAY_NAME_CODE] = ()
    """Mirror symmetries of the task, each a map of indices and signs or a `function(obs, action)`. Every batch is
    augmented with its mirror images.
    """
    objectives: Annotated[tuple[Code, ...], BeforeValidator(as_listed), Fact.MAY_NAME_CODE] = ()
    """Your own classes that derive from `supple.Objective`: further losses, with their own weights and metrics."""

    actor: Annotated[Actor, Fact.IN_POLICY] = Field(default_factory=Actor)
    critic: Critic = Field(default_factory=Critic)
    temperature: Temperature = Field(default_factory=Temperature)
    replay: Replay = Field(default_factory=Replay)
    exploration: Exploration = Field(default_factory=Exploration)
    pretraining: Pretraining = Field(default_factory=Pretraining)
    teacher: Teacher = Field(default_factory=Teacher)
    recurrent: Annotated[Recurrent, Fact.IN_POLICY] = Field(default_factory=Recurrent)
    images: Annotated[Images, Fact.IN_POLICY] = Field(default_factory=Images)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SettingError(_explain(error)) from None


def setting_fields(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Every setting's dotted name, with its pydantic field."""
    fields: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            fields |= setting_fields(field.annotation, f"{prefix}{name}.")
        else:
            fields[prefix + name] = field
    return fields


def settings_that(fact: Fact, section: type[Section] = Config) -> list[str]:
    """The dotted names of the settings whose field declares `fact`."""
    return [name for name, field in setting_fields(section).items() if fact in field.metadata]


def takes_list(annotation: Any) -> bool:
    return getattr(annotation, "__origin__", None) is tuple or any(map(takes_list, get_args(annotation)))


def _explain(error: ValidationError) -> str:
    """One sentence for each faulty setting. pydantic reports a union once for each of its members."""
    known = [*setting_fields(), *Config.model_fields]
    inner = [name for section in (Noise, Mirror, Permutation) for name in section.model_fields]
    unknown, reasons, values = [], dict[str, list[str]](), dict[str, str]()
    for fault in error.errors():
        path = [str(part) for part in fault["loc"]]
        if fault["type"] == "extra_forbidden":
            name = ".".join(path if len(path) <= 2 else [path[0], path[-1]])
            same_leaf = [option for option in known if option.endswith(f".{name}")]
            hint = suggest(name, known) if len(path) <= 2 else suggest(path[-1], inner)
            hint = f" Did you mean {' or '.join(map(repr, same_leaf))}?" if same_leaf else hint
            unknown.append(f"Unknown setting {name!r}.{hint or ' `supple train --help` lists the settings.'}")
            continue
        name = ".".join(path[:2]) if ".".join(path[:2]) in known else path[0]
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reasons.setdefault(name, []).append(f"needs `{path[-1]}`" if fault["type"] == "missing" else reason)
        values.setdefault(name, repr(fault["input"])[:80])
    wrong = [f"`{name}` got {values[name]}: {'; or '.join(dict.fromkeys(why))}." for name, why in reasons.items()]
    return "\n".join((unknown + wrong)[:10])
