format: 1
recipe: sprint
env: Pendulum-v1
env_kwargs:
  max_episode_steps: 13
wrappers: []
num_envs: 2
action_bounds: null
steps: 60
schedule_steps: 60
stop_at_return: null
seed: 1
label: null
init_from: null
device: cpu
threads: auto
compile: false
precision: float32
workers: 0
eval_every: 40
eval_episodes: 1
checkpoint_every: 50000
resume_episodes: true
log_every: 20
log_info: []
progress: null
gamma: 0.99
n_step: 3
tau: 0.02
batch_size: 16
learning_starts: 20
random_steps: 20
updates_per_step: 0.5
overlap: true
normalize_observations: true
reward_scale: auto
history: 1
max_length: 32
symmetry: []
actor:
  hidden:
  - 4
  activation: tanh
  norm: rms
  observations: null
  encoder: null
  encoder_kwargs: {}
  network: null
  network_kwargs: {}
  optimizer: Adam
  optimizer_kwargs: {}
  lr: 0.0015
  betas:
  - 0.9
  - 0.99
  eps: 1e-08
  weight_decay: 0.0
  schedule: constant
  end_factor: 0.1
  max_grad_norm: null
  learn: true
  delay: 2
  tau: null
  target_period: 1
  extra_loss: null
  deterministic: false
  squash: true
  log_std_bounds:
  - -5.0
  - 1.0
  log_std_squash: true
  mean_limit: null
  zero_head: false
  reduction: min
  target: false
  target_noise: 0.0
  target_noise_clip: 0.5
  average: 0.02
critic:
  hidden:
  - 4
  activation: relu
  norm: rms
  observations: null
  encoder: null
  encoder_kwargs: {}
  network: null
  network_kwargs: {}
  optimizer: Adam
  optimizer_kwargs: {}
  lr: 0.0015
  betas:
  - 0.9
  - 0.99
  eps: 1e-08
  weight_decay: 0.0
  schedule: constant
  end_factor: 0.1
  max_grad_norm: null
  learn: true
  delay: 1
  tau: null
  target_period: 1
  extra_loss: null
  count: 2
  head: scalar
  loss: mse
  atoms: null
  support: null
  target_rule: min
  subset: 2
  drop: 2
  dropout: 0.0
  discount_heads: 1
  hyperbolic_k: 0.1
temperature:
  initial: 0.01
  learn: true
  lr: 0.0015
  entropy_ratio: 0.75
  target_entropy: null
replay:
  capacity: 64
  device: null
  recency: 1.0
exploration:
  noise: []
  hold: 16
  warmup_std: 0.5
recurrent:
  memory: false
  read_history: false
  cell: gru
  size: 64
  layers: 1
  bidirectional: false
  length: 32
  burn_in: 16
  lr: null
images:
  channels:
  - 16
  - 32
  - 32
  features: 64
  shift: 4
resolved:
  device: cpu
  threads: 1
  compile_from: null
