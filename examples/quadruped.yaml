# A Unitree Go1 learns to follow velocity commands, on a CPU: supple train --config examples/quadruped.yaml
env: envpool:Go1JoystickFlatTerrain-v1
# The task's own weights are 1 and 0.5. With them, standing still pays nearly as well as first steps do.
# quadruped.py keeps the task's own, and adds a curriculum.
env_kwargs:
  tracking_lin_vel_scale: 5.0
  tracking_ang_vel_scale: 2.0
recipe: sprint
steps: 2500000
num_envs: 48
eval_every: 250000
checkpoint_every: 250000

gamma: 0.975  # at 0.96 the robot lunges and falls
n_step: 3
batch_size: 256
updates_per_step: 0.0833333
reward_scale: 0.8  # the best return is then 4.8, inside the support

actor:
  observations: [state]  # what the robot measures, with noise
  hidden: [128, 64]
  lr: 0.0005
  log_std_bounds: [-3, -1.2]  # more noise than this tips the robot over
  reduction: mean
critic:
  observations: [privileged_state]  # also true velocities, torques and foot contacts
  lr: 0.001
  head: categorical
  atoms: 61
  support: [-1, 5]
  target_rule: mean
temperature:
  initial: 0.002
  entropy_ratio: 0.3
exploration:
  warmup_std: 0.15

# Left and right. The legs are front right, front left, rear right, rear left; each has a hip, a thigh and a calf.
symmetry:
  - action:
      index: [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8]
      sign: [-1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1]
    observations:
      state:
        index: [
          0, 1, 2, 3, 4, 5, 6, 7, 8,  # velocity, gyroscope, gravity
          12, 13, 14, 9, 10, 11, 18, 19, 20, 15, 16, 17,  # joint angles
          24, 25, 26, 21, 22, 23, 30, 31, 32, 27, 28, 29,  # joint velocities
          36, 37, 38, 33, 34, 35, 42, 43, 44, 39, 40, 41,  # last action
          45, 46, 47,  # command
        ]
        sign: [
          1, -1, 1, -1, 1, -1, 1, -1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          1, -1, -1,
        ]
      privileged_state:
        index: [
          0, 1, 2, 3, 4, 5, 6, 7, 8,  # velocity, gyroscope, gravity
          12, 13, 14, 9, 10, 11, 18, 19, 20, 15, 16, 17,  # joint angles
          24, 25, 26, 21, 22, 23, 30, 31, 32, 27, 28, 29,  # joint velocities
          36, 37, 38, 33, 34, 35, 42, 43, 44, 39, 40, 41,  # last action
          45, 46, 47,  # command
          48, 49, 50, 51, 52, 53, 54, 55, 56,  # without noise: gyroscope, accelerometer, gravity
          57, 58, 59, 60, 61, 62,  # velocity, angular velocity
          66, 67, 68, 63, 64, 65, 72, 73, 74, 69, 70, 71,  # joint angles
          78, 79, 80, 75, 76, 77, 84, 85, 86, 81, 82, 83,  # joint velocities
          90, 91, 92, 87, 88, 89, 96, 97, 98, 93, 94, 95,  # torques
          100, 99, 102, 101,  # foot contacts
          106, 107, 108, 103, 104, 105, 112, 113, 114, 109, 110, 111,  # foot velocities
          116, 115, 118, 117, 119, 120, 121, 122,  # times in the air, a push
        ]
        sign: [
          1, -1, 1, -1, 1, -1, 1, -1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          1, -1, -1,
          -1, 1, -1, 1, -1, 1, 1, -1, 1,
          1, -1, 1, -1, 1, -1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1, 1,
          1, 1, 1, 1,
          1, -1, 1, 1, -1, 1, 1, -1, 1, 1, -1, 1,
          1, 1, 1, 1, 1, -1, 1, 1,
        ]
