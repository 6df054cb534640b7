"""The sections of the settings tree."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from supple.config.values import (
    BelowOne,
    Code,
    Count,
    Fact,
    Few,
    Fraction,
    Keywords,
    Names,
    NonNegative,
    Number,
    Numbers,
    Positive,
    Section,
    Size,
    Sizes,
    Steps,
    Text,
    as_listed,
    as_number,
    as_plain,
)

ENDLESS_SCHEDULES = {"constant", "inverse_time"}  # they need no `schedule_steps`


class Network(Section):
    """What the actor and the critic both have."""

    hidden: Sizes = (256, 256)
    """Widths of the hidden layers."""
    activation: Annotated[
        Literal["relu", "silu", "elu", "tanh", "gelu", "leaky_relu", "mish"], Fact.GIVES_WEIGHTS_MEANING
    ] = "relu"
    """The activation function after each hidden layer."""
    norm: Literal["layer", "rms", "batch"] | None = None
    """Normalisation before each activation: LayerNorm, RMSNorm, or for critics BatchNorm as in CrossQ. Unset: none."""
    observations: Names | None = None
    """The observation groups that this network reads, in order. Unset: all, except that the actor leaves out `critic`
    and `privileged_state`.
    """
    encoder: Annotated[Code | None, Fact.MAY_NAME_CODE] = None
    """Your own feature extractor: a module `Class(space, **encoder_kwargs)` from observations to [batch, features]."""
    encoder_kwargs: Annotated[Keywords, Fact.MAY_NAME_CODE] = Field(default_factory=dict)
    """Keyword arguments for `encoder`."""
    network: Annotated[Code | None, Fact.MAY_NAME_CODE] = None
    """Your own module `Class(in_features, **network_kwargs)`, in place of the hidden layers."""
    network_kwargs: Annotated[Keywords, Fact.MAY_NAME_CODE] = Field(default_factory=dict)
    """Keyword arguments for `network`."""
    optimizer: str = "Adam"
    """The name of an optimiser in `torch.optim`. Only Adam and AdamW are compiled, so the others are slower."""
    optimizer_kwargs: Annotated[Keywords, Fact.MAY_NAME_CODE, Fact.ONLY_TRAINS] = Field(default_factory=dict)
    """Further keyword arguments for the optimiser. With any, the update is not compiled."""
    muon: bool = False
    """Under plain Adam or AdamW, the `hidden` layers move along their orthogonalised momentum, as in Muon. An update
    then learns more, and takes longer.
    """
    lr: NonNegative = 3e-4
    """Learning rate."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """The decay rates of Adam's moments, also for other optimisers that take `betas`."""
    eps: Positive = 1e-8
    """The small number that Adam adds to its denominator, also for other optimisers that take `eps`."""
    weight_decay: NonNegative = 0.0
    """Weight decay: decoupled under AdamW, added to the gradient under Adam."""
    schedule: Literal["constant", "linear", "cosine", "exponential", "inverse_time"] = "constant"
    """How the learning rate moves from `lr` to `end_factor` times `lr`, over `schedule_steps`. `inverse_time` needs no
    length: it keeps `lr` for 128,000 updates, and then falls as 1 / updates.
    """
    end_factor: NonNegative = 0.1
    """The learning rate at the end of its schedule, as a share of `lr`."""
    max_grad_norm: Positive | None = None
    """Clip the gradient to this norm. Unset: no clipping."""
    learn: bool = True
    """Set this to false to freeze this network, so that only the other one is trained."""
    delay: Count = 1
    """Train this network in only one of this many updates, starting with the first. It is TD3's policy delay."""
    tau: Fraction | None = None
    """How far this network's target network moves at a time. Unset: the top-level `tau`."""
    target_period: Count = 1
    """Move this network's target network in only one of this many updates, starting with the first."""
    extra_loss: Annotated[Code | None, Fact.MAY_NAME_CODE, Fact.ONLY_TRAINS] = None
    """Provisional. Your own `function(learner, batch, terms)`, whose result is added to this network's loss."""


class Actor(Network):
    deterministic: bool = False
    """Train a deterministic policy, as DDPG and TD3 do, in place of a distribution over actions."""
    distribution: Annotated[Code | None, Fact.MAY_NAME_CODE] = None
    """Your own class that derives from `supple.Distribution`, in place of the squashed Gaussian."""
    squash: Annotated[bool, Fact.GIVES_WEIGHTS_MEANING] = True
    """Bound the action with tanh. Without it, actions are only clipped on their way to the environment."""
    log_std_bounds: tuple[Number, Number] = (-20.0, 2.0)
    """The lowest and the highest log standard deviation of the policy's Gaussian."""
    log_std_squash: Annotated[bool, Fact.GIVES_WEIGHTS_MEANING] = False
    """Map the log standard deviation smoothly into its bounds, in place of clamping it."""
    mean_limit: Positive | None = None
    """Clamp the size of the Gaussian's mean to this, before the tanh. Unset: no limit."""
    zero_head: bool = False
    """Initialise the last layer to zero, so that the policy starts at the middle of the action's range."""
    reduction: Literal["min", "mean", "first", "auto"] = "min"
    """Which Q-value the actor maximises: the critics' minimum, their mean, or the first critic's. `auto` is `mean`
    where observations change slowly and no warm-up episode terminated. Otherwise it starts as `min`, and tries `mean`
    when the return stops rising.
    """
    target: bool = False
    """Take the next action in the TD target from a target actor, as DDPG and TD3 do."""
    target_noise: NonNegative = 0.0
    """Standard deviation of the noise on a deterministic actor's next action (TD3's target policy smoothing)."""
    target_noise_clip: NonNegative = 0.5
    """Clip the size of `target_noise` to this."""
    average: Annotated[float, Field(gt=0, le=1)] | None = None
    """Evaluate and deploy an exponential moving average of the actor's weights, with this rate for each of the actor's
    updates. Unset or 1: the actor itself.
    """
    average_span: Annotated[float, Field(gt=0, le=1)] | None = None
    """Limit `average` to this share of the actor's updates so far, so that it does not lag early in a run."""
    smoothness: Annotated[NonNegative, Fact.ONLY_TRAINS] = 0.0
    """Weight of a penalty against jitter: the change of the action, scaled to [−1, 1], between observations `n_step`
    apart. Try 0.4.
    """


class Critic(Network):
    count: Few = 2
    """Number of critics (Q-networks)."""
    head: Annotated[Literal["scalar", "categorical", "quantile"], Fact.GIVES_WEIGHTS_MEANING] = "scalar"
    """What a critic predicts: one Q-value, a categorical distribution of returns as in C51, or quantiles as in TQC."""
    loss: Annotated[Literal["mse", "huber"] | Code, Fact.MAY_NAME_CODE] = "mse"
    """The loss of a scalar critic: `mse`, `huber`, or your own `function(value, target)` with no reduction."""
    atoms: Size | None = None
    """Number of atoms of a categorical critic, or of quantiles. Unset: 101 atoms, or 25 quantiles."""
    support: Annotated[tuple[Number, Number] | None, Fact.GIVES_WEIGHTS_MEANING] = None
    """The lowest and the highest value of a categorical critic. Unset: −5 to 5, with rewards scaled to fit."""
    target_rule: Literal["min", "subset", "own", "mean", "truncated", "auto"] = "min"
    """How the critics form the TD target. `min` is clipped double Q, `subset` the minimum of a random subset (REDQ),
    `own` gives each critic its own target, `mean` averages them, and `truncated` drops the top quantiles (TQC). `auto`
    picks `min` or `mean`, as for `actor.reduction`.
    """
    subset: Few = 2
    """With `target_rule="subset"`: how many critics are drawn for each update."""
    drop: Steps = 2
    """With `target_rule="truncated"`: how many of the top quantiles are dropped, per critic."""
    dropout: BelowOne = 0.0
    """Dropout probability after each hidden linear layer, as in DroQ."""
    discount_heads: Few = 1
    """Number of discount factors whose values are learned side by side, for hyperbolic discounting. The last is
    `gamma`, and the actor maximises their mean.
    """
    hyperbolic_k: Positive = 0.1
    """With `discount_heads`: the k of the hyperbolic discount 1 / (1 + k·t), which sets their spacing."""


class Temperature(Section):
    initial: NonNegative = 1.0
    """The entropy coefficient α at the start. 0 means no entropy bonus."""
    learn: bool = True
    """Tune α automatically, so that the policy's entropy approaches the target entropy."""
    lr: NonNegative = 3e-4
    """Learning rate of log α. Its Adam optimiser has the critic's `betas` and `eps`."""
    entropy_ratio: Number | None = None
    """Sets the target entropy to −ratio × the number of continuous actions (unset: 1), so a higher ratio explores less.
    With only discrete actions it is ratio × log(allowed actions) (unset: 0.5), so a higher one explores more.
    """
    target_entropy: Number | None = None
    """The target entropy as a number, for actions scaled to [−1, 1]. It overrides `entropy_ratio`."""
    in_backup: bool = True
    """Add the entropy bonus to the TD target. Without it the critics learn the plain return, and α only keeps the
    actor from narrowing.
    """


class Replay(Section):
    capacity: Count = 1_000_000
    """Size of the replay buffer, in steps. Each episode's last observation takes one more place."""
    device: Annotated[str | None, Fact.MAY_DIFFER_BY_RANK] = None
    """The device that holds the replay buffer. Unset: the same as `device`."""
    recency: NonNegative = 0.0
    """How much sampling favours recent steps. A step's probability is proportional to its position, from oldest to
    newest, to this power. 0 is uniform.
    """
    priority: Annotated[NonNegative, Field(le=2)] = 0.0
    """Prioritised replay: a step's probability is proportional to its last TD error to this power. 0 is off; try 0.6.
    """
    importance: Fraction = 0.5
    """With `priority`: the exponent of the importance-sampling weights. 1 removes all of the bias."""
    demo_fraction: Fraction = 0.5
    """The share of each batch that comes from demonstrations, once there are any."""
    hindsight: Fraction = 0.0
    """Hindsight experience replay (HER): the share of samples whose goal is replaced with one that was achieved later
    in their episode. 0 is off; try 0.8.
    """
    hindsight_draws: Annotated[Count, Field(le=64)] = 1
    """With `hindsight`: how many candidates to try for a new goal that is not met already. Try 8 where an object lies
    still until it is touched.
    """


class Pretraining(Section):
    updates: Count = 10_000
    """Number of gradient updates that `pretrain` makes, unless it is given a number."""
    tie: NonNegative = 1.0
    """Weight of behaviour cloning in `pretrain`. At 1, the actor departs from the data's actions by about their noise.
    """
    half_life: Positive = 700.0
    """After `pretrain`, the behaviour-cloning weight halves every this many steps, as long as the critic predicts new
    steps about as well as the data's.
    """
    judge_every: Steps = 2000
    """With a log from `read_log`, `pretrain` judges the policy in a model of the plant after every this many updates,
    and ends with the best one that is trusted. With 0 it fits no model, and keeps the last policy.
    """
    given: tuple[str | int, ...] = ()
    """The log's observations that the actions do not affect, other than the set points of `tracking`. See `fit_plant`.
    """


class Teacher(Section):
    group: Annotated[Text | None, Fact.GIVES_WEIGHTS_MEANING] = None
    """The observation group in which the environment shows the action that a simple controller would take, in the
    action's own units. The actor learns near that action. It may be `critic`, since a trained policy does not need it.
    """
    start: Steps = 0
    """The index in that group at which the suggested action begins."""
    weight: NonNegative = 1.0
    """Weight of the squared distance from the suggested action in the actor's loss, at the start of a run."""
    final_weight: NonNegative = 0.1
    """The weight that is left in the end. A run with `init_from` starts at this one."""
    half_life: Positive = 12_800.0
    """Number of steps in which the weight moves halfway to `final_weight`."""
    magnification: Annotated[Positive | None, Fact.GIVES_WEIGHTS_MEANING] = 10.0
    """The critics read an action as its difference from the suggested one, times this. Unset: they read it as it is."""


class Noise(Section):
    kind: Literal["none", "gaussian", "ou", "parameter"]
    """No noise, Gaussian or Ornstein-Uhlenbeck noise on the action, or noise on the actor's weights."""
    weight: Positive = 1.0
    """How often an episode gets this noise, relative to the other entries' weights."""
    fade: Positive | None = None
    """Makes this noise rarer once rewards vary: `weight` halves after every this many steps whose reward differs from
    the one before. Unset: it never fades.
    """
    sigma: NonNegative = 0.1
    """Standard deviation of the noise, for actions scaled to [−1, 1]. For parameter noise, the mean change of the
    action to aim at.
    """
    theta: NonNegative = 0.15
    """How strongly Ornstein-Uhlenbeck noise is pulled back towards zero."""
    dt: Positive = 0.01
    """The Ornstein-Uhlenbeck process's time step."""


class Exploration(Section):
    noise: Annotated[tuple[Noise, ...], BeforeValidator(as_listed)] = ()
    """Exploration noises to add. Each environment draws one entry of this list for each episode."""
    hold: Few = 1
    """Reuse the policy's own sampling noise for up to this many steps, so that exploration pushes one way for longer. A
    duration of k steps has a probability proportional to 1/k².
    """
    warmup_std: Positive | None = None
    """Random warm-up actions are the tanh of Gaussian noise with this standard deviation. Unset: they are uniform."""


class Recurrent(Section):
    memory: bool = False
    """Carry a recurrent state across the steps of an episode, and train on sequences."""
    read_history: bool = False
    """Read the `history` window with a recurrent network, in place of flattening it."""
    cell: Literal["gru", "lstm"] = "gru"
    """The recurrent cell for `memory`, `read_history` and `Sequence` observations."""
    size: Size = 64
    """Size of the recurrent cell's hidden state."""
    layers: Few = 1
    """Number of recurrent layers."""
    bidirectional: bool = False
    """Read `Sequence` observations and histories in both directions."""
    length: Few = 32
    """With `memory`: the steps of each sampled sequence that are learned from. `batch_size` counts these steps."""
    burn_in: Annotated[int, Field(ge=0, le=4096), BeforeValidator(as_number)] = 16
    """With `memory`: the steps before each sampled sequence that only warm up the hidden state."""
    lr: NonNegative | None = None
    """Learning rate of the recurrent layers. Unset: that of the actor or critic which they belong to."""


class Images(Section):
    groups: Annotated[Names, Fact.GIVES_WEIGHTS_MEANING] = ()
    """Observation groups to treat as images although they are not `uint8`. Write `obs` if the whole observation is one
    image. They are stored with 256 levels.
    """
    bounds: Annotated[tuple[Number, Number] | None, Fact.GIVES_WEIGHTS_MEANING] = None
    """The darkest and the brightest value of `images.groups`. Unset: their space's bounds."""
    size: Annotated[Size | None, Fact.GIVES_WEIGHTS_MEANING] = None
    """Shrink images to this many pixels on their longer side, before they are stored and read. `predict` and exports
    still take them raw. Unset: their full size. `sprint` and `frugal` set it where the built-in encoder reads cameras.
    """
    channels: Annotated[Sizes, Field(min_length=1)] = (16, 32, 32)
    """Output channels of each convolution of the image encoder. Each is 3 × 3, with stride 2."""
    features: Size = 64
    """Number of features that the encoder reduces an image to."""
    shift: Annotated[int, Field(ge=0, le=1024), BeforeValidator(as_number)] = 4
    """Augment sampled images with a random shift of up to this many pixels, and at most an eighth of their size."""


class Permutation(Section):
    index: Annotated[tuple[Steps, ...], BeforeValidator(as_plain)] | None = None
    """Entry i of the mirror image is entry `index[i]` of the original. Unset: the same order."""
    sign: Numbers | None = None
    """1 or −1 for each entry of the mirror image. Unset: all 1."""


class Mirror(Section):
    observations: dict[str, Permutation]
    """The map of each group that is read. `{}` leaves a group as it is."""
    action: Permutation
    """The map of the action, in the environment's units."""
