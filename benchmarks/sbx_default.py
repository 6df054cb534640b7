"""SBX's SAC at its defaults, for `quick`. It learns for as many steps as each line of input says, and then answers."""

import sys

import jax
from sbx import SAC

if __name__ == "__main__":
    model = SAC("MlpPolicy", sys.argv[1], learning_starts=int(sys.argv[2]))
    for line in sys.stdin:
        model.learn(int(line), reset_num_timesteps=False)
        jax.block_until_ready(model.policy.qf_state.params)
        print("done", flush=True)
