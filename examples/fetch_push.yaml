# A Fetch arm learns to push a block to a goal, from a sparse reward: supple train --config examples/fetch_push.yaml
# It needs gymnasium-robotics and mujoco<3.12.
env: gymnasium_robotics:FetchPush-v4
recipe: sprint
steps: 300000
num_envs: 8
eval_episodes: 30

gamma: 0.95
n_step: 1
tau: 0.05
batch_size: 256
reward_scale: 0.25

actor:
  hidden: [128, 128]
  lr: 0.001
  reduction: mean
critic:
  hidden: [128, 128, 128]
  lr: 0.001
  target_rule: mean
temperature:
  learn: false
  initial: 0.005
replay:
  hindsight: 0.8
  hindsight_draws: 8  # the block lies still in most episodes, and those teach nothing
  recency: 0
exploration:
  warmup_std: null
