"""SBX's SAC, set as near to `sprint` as it can be. `time_to_return` runs it, in a virtual environment of its own.

It gets `sprint`'s copies, sizes, rates, normalisation and evaluations, 2-step returns, and a warm compile cache.
It prints a line for each evaluation, and after the last one the return of 10 fresh episodes.
"""

import json
import sys
from pathlib import Path

import jax
from sbx import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

ENVS, EVAL_EVERY, EVAL_EPISODES = 16, 16_000, 5


def main(name, target, seed):
    jax.config.update("jax_compilation_cache_dir", str(Path(sys.prefix, "jax-cache")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    envs = VecNormalize(make_vec_env(name, ENVS, seed))
    judges = VecNormalize(make_vec_env(name, EVAL_EPISODES, seed + 1000), training=False)
    judges.obs_rms = envs.obs_rms
    networks = {"net_arch": {"pi": [64, 64], "qf": [128, 128]}, "layer_norm": True, "optimizer_kwargs": {"b2": 0.99}}
    model = SAC(
        "MlpPolicy",
        envs,
        learning_rate=1.5e-3,
        learning_starts=4000,
        batch_size=128,
        tau=0.02,
        train_freq=2,  # eight updates in one call
        gradient_steps=8,
        policy_delay=2,
        n_steps=2,
        ent_coef="auto_0.01",
        target_entropy=-0.75 * envs.action_space.shape[0],
        policy_kwargs=networks,
        seed=seed,
    )
    score = -float("inf")
    while score < target:
        model.learn(EVAL_EVERY, reset_num_timesteps=False)
        score = float(evaluate_policy(model, judges, EVAL_EPISODES)[0])
        print(json.dumps({"steps": model.num_timesteps, "return": score}), flush=True)
    print(json.dumps({"fresh_return": float(evaluate_policy(model, judges, 10)[0])}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
