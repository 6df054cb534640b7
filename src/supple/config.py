"""The settings tree. Its defaults are classic SAC; a recipe is a `Config` that departs from them.

A stored config leaves out the settings that were added after it, so a default here never changes.
"""

from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
)

from supple.errors import SettingError, suggest
from supple.user_code import import_path


def _plain(value: Any) -> Any:
    """Arrays, tensors and paths as the lists, numbers and text that they hold."""
    if isinstance(value, PathLike):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return float(value) if isinstance(value, str) and "e" in value.lower() and value[0].isdigit() else _plain(value)


def _listed(value: Any) -> Any:
    value = _plain(value)
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else _plain(value)


def _code(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and ":" in value):
        return value
    raise ValueError("should be a class, a function, or an import path written as module:name")


def _storable(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, Mapping):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return value if isinstance(value, str | int | float | None) else {OBJECT: import_path(value)}


OBJECT = "<object>"
"""Marks, in stored keyword arguments, a value that is not plain data and has to be passed again."""

Number = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Steps = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_number)]
# The caps on sizes lie far above real use. They keep a slip, or a damaged file, from allocating without end.
Size = Annotated[int, Field(ge=1, le=65_536), BeforeValidator(_number)]
Few = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_number)]
Sizes = Annotated[tuple[Size, ...], Field(max_length=64), BeforeValidator(_listed)]
Text = Annotated[str, BeforeValidator(_text)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Numbers = Annotated[tuple[Number, ...], BeforeValidator(_plain)]
Code = Annotated[Any, AfterValidator(_code), PlainSerializer(import_path, when_used="json-unless-none")]
Keywords = Annotated[dict[str, Any], PlainSerializer(_storable, when_used="json")]
Bound = Annotated[Any, BeforeValidator(_storable)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
        ser_json_inf_nan="constants",
    )


class Network(Section):
    """What the actor and the critic both have."""

    hidden: Sizes = (256, 256)
    """Widths of the hidden layers."""
    activation: Literal["relu", "silu", "elu", "tanh", "gelu", "leaky_relu", "mish"] = "relu"
    """The non-linearity after each hidden layer."""
    norm: Literal["layer", "rms"] | None = None
    """Normalisation before each activation."""
    observations: Names | None = None
    """The groups to read, in order. Unset: all, except that the actor leaves out `critic` and `privileged_state`."""
    encoder: Code | None = None
    """Your own `Class(space, **encoder_kwargs)`, from the groups to [batch, features]."""
    encoder_kwargs: Keywords = Field(default_factory=dict)
    """Keyword arguments for `encoder`."""
    network: Code | None = None
    """Your own `Class(in_features, **network_kwargs)`, in place of the hidden layers."""
    network_kwargs: Keywords = Field(default_factory=dict)
    """Keyword arguments for `network`."""
    optimizer: str = "Adam"
    """The name of an optimiser in `torch.optim`. Adam and AdamW are compiled; the others run eagerly."""
    optimizer_kwargs: Keywords = Field(default_factory=dict)
    """Further keyword arguments for the optimiser. With any, the update runs eagerly."""
    lr: NonNegative = 3e-4
    """Learning rate."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """Decay rates of the moments, for optimisers that have them."""
    eps: Positive = 1e-8
    """The ε of Adam and its kin."""
    weight_decay: NonNegative = 0.0
    """Weight decay: decoupled under AdamW, added to the gradient under Adam."""
    schedule: Literal["constant", "linear", "cosine", "exponential"] = "constant"
    """How the learning rate moves to `end_factor` times `lr`, over `schedule_steps`."""
    end_factor: NonNegative = 0.1
    """The share of `lr` at which a schedule ends."""
    max_grad_norm: Positive | None = None
    """Clip the gradient to this norm."""
    learn: bool = True
    """False freezes this network, so that only the other one is updated."""
    delay: Count = 1
    """Update this network on the first update, then on every `delay`-th."""
    tau: Fraction | None = None
    """How far this network's target moves. Unset: the top-level `tau`."""
    target_period: Count = 1
    """Move this network's target on the first update, then on every `target_period`-th."""
    extra_loss: Code | None = None
    """Provisional. Your own `function(learner, batch, terms)`, whose result is added to this network's loss."""


class Actor(Network):
    deterministic: bool = False
    """One action in place of a distribution, as in DDPG and TD3."""
    squash: bool = True
    """Pass the action through tanh. Without it, actions are clipped only at the environment."""
    log_std_bounds: tuple[Number, Number] = (-20.0, 2.0)
    """Bounds of log σ."""
    log_std_squash: bool = False
    """Squash log σ into its bounds, in place of clamping it."""
    mean_limit: Positive | None = None
    """Clamp the mean to ± this before the tanh."""
    zero_head: bool = False
    """Start the last layer at zero."""
    reduction: Literal["min", "mean", "first"] = "min"
    """Which value of the critics the actor maximises."""
    target: bool = False
    """Take the backup's next action from a target actor."""
    target_noise: NonNegative = 0.0
    """σ of the noise on a deterministic actor's next action (TD3's smoothing)."""
    target_noise_clip: NonNegative = 0.5
    """Clip that noise to ± this."""
    average: Annotated[float, Field(gt=0, le=1)] | None = None
    """Evaluate and deploy a moving average of the actor, which moves this far at each of the actor's updates."""


class Critic(Network):
    count: Few = 2
    """Number of critics."""
    head: Literal["scalar", "categorical", "quantile"] = "scalar"
    """What a critic predicts: a value, probabilities on a fixed support, or quantiles."""
    loss: Literal["mse", "huber"] | Code = "mse"
    """The scalar head's criterion: `mse`, `huber`, or your own `function(value, target)` with no reduction."""
    atoms: Size | None = None
    """Number of atoms or quantiles. Unset: 101 atoms, or 25 quantiles."""
    support: tuple[Number, Number] | None = None
    """The categorical head's lowest and highest value. Unset: ±5, with rewards scaled to fit."""
    target_rule: Literal["min", "subset", "own", "mean", "truncated"] = "min"
    """The target: the lowest critic, the lowest of a random subset, each its own, the mean, or pooled quantiles."""
    subset: Few = 2
    """Size of the random subset."""
    drop: Steps = 2
    """Top quantiles dropped from the pool, per critic."""
    dropout: BelowOne = 0.0
    """Dropout after each hidden linear layer."""
    discount_heads: Few = 1
    """Number of discounts learned side by side. The last is `gamma`; the actor maximises their mean."""
    hyperbolic_k: Positive = 0.1
    """The constant of the hyperbolic discount that spaces the discount heads."""


class Temperature(Section):
    initial: NonNegative = 1.0
    """α at the start. 0 means no entropy bonus."""
    learn: bool = True
    """Tune α towards the target entropy."""
    lr: NonNegative = 3e-4
    """Learning rate of log α. Its Adam has the critic's `betas` and `eps`."""
    entropy_ratio: Number | None = None
    """Target entropy is −ratio × action size (unset: 1), or ratio × log(number of actions) (unset: 0.5)."""
    target_entropy: Number | None = None
    """Target entropy as a number, for actions in [−1, 1]. It wins over `entropy_ratio`."""


class Replay(Section):
    capacity: Count = 1_000_000
    """Size in steps. Each episode's last observation takes one of them."""
    device: str | None = None
    """Where replay lives. Unset: on the learner's device."""
    recency: NonNegative = 0.0
    """Sample with a density of (position from oldest to newest) to this power. 0 is uniform."""


class Noise(Section):
    kind: Literal["none", "gaussian", "ou", "parameter"]
    """None, Gaussian or Ornstein-Uhlenbeck noise on the action, or noise on the actor's weights."""
    weight: Positive = 1.0
    """This kind's share of the mix."""
    sigma: NonNegative = 0.1
    """σ of the action noise, for actions in [−1, 1]; for parameter noise, the mean action distance to aim at."""
    theta: NonNegative = 0.15
    """The Ornstein-Uhlenbeck process's pull towards zero."""
    dt: Positive = 0.01
    """The Ornstein-Uhlenbeck process's time step."""


class Exploration(Section):
    noise: Annotated[tuple[Noise, ...], BeforeValidator(_listed)] = ()
    """A weighted mix of noises, from which each environment draws one for each episode."""
    hold: Few = 1
    """Hold the actor's own noise for k ≤ `hold` steps, with probability ∝ 1/k²."""
    warmup_std: Positive | None = None
    """Random steps take tanh(`warmup_std` · ε). Unset: uniform actions."""


class Recurrent(Section):
    memory: bool = False
    """Carry a state across the steps of an episode, and train on sequences."""
    read_history: bool = False
    """Read the `history` window with the recurrent encoder, in place of flattening it."""
    cell: Literal["gru", "lstm"] = "gru"
    """The cell that reads memory, a history or a `Sequence` observation."""
    size: Size = 64
    """Size of its state."""
    layers: Few = 1
    """Number of its layers."""
    bidirectional: bool = False
    """Read lists and histories in both directions."""
    length: Few = 32
    """With memory: steps of a sequence that are learned from. `batch_size` counts these steps."""
    burn_in: Annotated[int, Field(ge=0, le=4096), BeforeValidator(_number)] = 16
    """With memory: steps before those, which only warm up the state."""
    lr: NonNegative | None = None
    """Learning rate of the recurrent part. Unset: its network's."""


class Images(Section):
    channels: Annotated[Sizes, Field(min_length=1)] = (16, 32, 32)
    """Channels of the convolutions, each 3 × 3 with stride 2."""
    features: Size = 64
    """Features that an image is reduced to."""
    shift: Annotated[int, Field(ge=0, le=1024), BeforeValidator(_number)] = 4
    """Shift sampled images at random by up to this many pixels, and at most an eighth of their size."""


class Permutation(Section):
    index: Annotated[tuple[Steps, ...], BeforeValidator(_plain)] | None = None
    """Entry i of the image is entry `index[i]` of the original. Unset: the same order."""
    sign: Numbers | None = None
    """1 or −1 for each entry of the image. Unset: all 1."""


class Mirror(Section):
    observations: dict[str, Permutation]
    """The map of each group that is read. `{}` leaves a group as it is."""
    action: Permutation
    """The map of the action, in the environment's units."""


class Config(Section):
    """Every setting of a run, as one frozen tree. A step is one transition of one environment."""

    recipe: str = "sac"
    """The recipe that these settings start from."""
    env: Annotated[Any, PlainSerializer(import_path, when_used="json-unless-none")] = None
    """A Gymnasium id, `module:Id`, `envpool:Id`, or a class or function that makes an environment."""
    env_kwargs: Keywords = Field(default_factory=dict)
    """Keyword arguments for making the environment."""
    wrappers: Annotated[tuple[Code, ...], BeforeValidator(_listed)] = ()
    """Classes or functions that each wrap an environment, innermost first."""
    num_envs: Annotated[int, Field(ge=1, le=2**20), BeforeValidator(_number)] | None = None
    """Copies of the environment. Unset: the recipe's number for an id that Gymnasium or EnvPool ships, else 1."""
    action_bounds: Annotated[tuple[Bound, Bound], BeforeValidator(_plain)] | None = None
    """Lowest and highest action, as numbers or per joint. Unset: the space's bounds."""
    steps: Steps | None = None
    """Steps of the whole run. The command line's default is 1,000,000."""
    schedule_steps: Count | None = None
    """Length of the learning-rate schedules. Unset: `steps`, as it was when the run began."""
    stop_at_return: Number | None = None
    """Stop at the first evaluation whose mean return reaches this."""
    seed: Steps = 1
    """Seeds the weights, the environments and every random draw."""
    label: Text | None = None
    """A name for the run."""
    init_from: Text | None = None
    """A run, checkpoint or policy whose weights to start from."""
    device: str = "auto"
    """The learner's device: `auto`, `cpu`, `cuda`, `cuda:1` and so on."""
    threads: Few | Literal["auto"] = "auto"
    """CPU threads for the update."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the update. `auto` does so once a run is long enough to gain by it."""
    precision: Literal["float32", "bf16", "fp16", "auto"] = "float32"
    """Autocast of the networks in the update. `auto` is bf16 on CUDA and XPU, and float32 elsewhere."""
    workers: Literal[0] = 0
    """Collector processes. Only 0 is supported."""
    eval_every: Steps | None = None
    """Steps between evaluations; 0 is off. Unset: 10,000 (500 × `num_envs` if more), given a copy to use."""
    eval_episodes: Count = 10
    """Episodes of each evaluation."""
    checkpoint_every: Steps = 50_000
    """Steps between checkpoints; 0 saves only at the end."""
    resume_episodes: bool | None = None
    """On resume, repeat the actions of unfinished episodes to go on with them. Unset: only for Gymnasium's ids."""
    log_every: Count = 1000
    """Steps between rows of metrics."""
    log_info: Names = ()
    """Keys of `info` whose mean per step is logged as `info/<key>`. A dot reaches into a nested dict."""
    progress: bool | None = None
    """Show progress. Unset: on the command line, and in Python at a terminal."""

    gamma: Fraction = 0.99
    """Discount."""
    n_step: Few = 1
    """Steps of reward in each backup."""
    tau: Fraction = 0.005
    """How far targets move: θ′ ← θ′ + τ(θ − θ′)."""
    batch_size: Annotated[int, Field(ge=1, le=2**22), BeforeValidator(_number)] = 256
    """Samples of each update, mirrored ones included."""
    learning_starts: Steps = 1000
    """Steps before the first update."""
    random_steps: Steps | None = None
    """Steps of random actions at the start. Unset: `learning_starts`, or 0 with `init_from`."""
    updates_per_step: NonNegative = 1.0
    """Updates for each step; may be a fraction."""
    overlap: bool = False
    """Update while the environments step, on another core if there is one. Actions then lag by a vector step."""
    normalize_observations: bool = False
    """Standardise vectors by their running mean and deviation: (x − mean) / (std + 0.01)."""
    reward_scale: Positive | Literal["auto"] | None = None
    """A factor on rewards; `auto` follows the returns seen. Unset: `auto` for a categorical head with no support."""
    history: Few = 1
    """Read the last this many observations, with zeros before the episode's start."""
    max_length: Size = 32
    """Items kept of a `Sequence` observation."""
    symmetry: Annotated[tuple[Mirror | Code, ...], BeforeValidator(_listed)] = ()
    """Mirrors of the task, each a map or a `function(obs, action)`. Every batch also holds its mirror images."""

    actor: Actor = Field(default_factory=Actor)
    critic: Critic = Field(default_factory=Critic)
    temperature: Temperature = Field(default_factory=Temperature)
    replay: Replay = Field(default_factory=Replay)
    exploration: Exploration = Field(default_factory=Exploration)
    recurrent: Recurrent = Field(default_factory=Recurrent)
    images: Images = Field(default_factory=Images)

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
