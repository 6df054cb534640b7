"""Going on from a checkpoint: exactly where nothing changed, and without loss where something did."""

import json
import math
from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch

import supple
from supple.cli import main
from supple.errors import CodeError, FileError, SettingError, SpaceError
from supple.replay.ring import Ring
from tests.support.agents import same_weights, tiny, trainer_of, weights
from tests.support.durability import (
    At,
    Body,
    Curriculum,
    EpisodeCounter,
    files,
    finish,
    logged,
    newest_manifest,
    python,
    replay_of,
    reseal,
)
from tests.support.envs import Constant, Sampled

PENDULUM = "Pendulum-v1"
GO_ON = "import sys, supple\nfor run in sys.argv[1:]: supple.Agent.load(run, run_dir=run).learn().close()"


def resume_in_a_new_process(tmp_path, make, half):
    """For Pendulum and Hopper, a run left alone against one that a new process takes up in the middle of episodes."""
    envs = (PENDULUM, "Hopper-v5")
    for env in envs:
        with make(env, tmp_path / env / "alone") as alone, make(env, tmp_path / env / "resumed") as first:
            alone.learn()
            assert first.learn(half)._loop.episodes.lengths.any()
    finish(python("-W", "error::UserWarning", "-c", GO_ON, *(tmp_path / env / "resumed" for env in envs)))
    for env in envs:
        alone, resumed = (supple.Agent.load(tmp_path / env / name) for name in ("alone", "resumed"))
        assert resumed.step_count == 2 * half
        assert same_weights(alone, resumed)
        assert same_weights(replay_of(alone), replay_of(resumed))
        yield resumed, logged(tmp_path / env / "alone"), logged(tmp_path / env / "resumed")


def test_900_steps_equal_450_and_a_new_process_and_450(tmp_path):
    def make(env, run_dir):
        return tiny(env, run_dir=run_dir, steps=900, updates_per_step=0.04, log_every=150)

    for _, alone, resumed in resume_in_a_new_process(tmp_path, make, 450):
        assert alone == resumed


@pytest.mark.slow
def test_a_compiled_run_resumes_bit_for_bit_in_a_new_process(tmp_path):
    def make(env, run_dir):
        return supple.Agent(env, run_dir=run_dir, steps=12_160, compile=True, threads=1, device="cpu", eval_every=0)

    for agent, _, rows in resume_in_a_new_process(tmp_path, make, 6080):
        assert trainer_of(agent).updater.is_compiled
        assert int(rows[-1]["train/n_updates"]) > 0


@pytest.mark.parametrize("num_envs", [1, 3])
def test_four_calls_of_learn_equal_one(num_envs):
    settings = {"steps": 400, "num_envs": num_envs, "log_every": 100, "updates_per_step": 0.05}
    whole, parts = (tiny(PENDULUM, **settings, actor={"schedule": "linear"}) for _ in range(2))
    whole.learn(400)
    for _ in range(4):
        parts.learn(100)
    assert same_weights(whole, parts)
    assert len(set(parts.metrics["time/total_timesteps"])) == len(parts.metrics["time/total_timesteps"]) == 4
    assert parts.metrics["train/learning_rate"] == whole.metrics["train/learning_rate"]
    assert parts.metrics["train/learning_rate"][-1] == pytest.approx(3e-5)


def test_saving_logging_and_evaluating_never_change_a_run(tmp_path):
    common = {"env_kwargs": {"max_episode_steps": 15}, "num_envs": 2, "learning_starts": 20, "updates_per_step": 0.2}
    busy = tiny(
        PENDULUM, "sprint", **common, run_dir=tmp_path, eval_every=20, eval_episodes=2, log_every=7, checkpoint_every=30
    )
    busy.learn(50).evaluate(1, deterministic=False)
    assert len(busy.learn(50).metrics["eval/mean_reward"]) == 5
    assert same_weights(busy, tiny(PENDULUM, "sprint", **common).learn(100))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_from_inside_a_callback_resumes_exactly(tmp_path, overlap):
    agent = tiny(PENDULUM, steps=60, overlap=overlap, callbacks=[At(40, lambda: agent.save(tmp_path))])
    assert same_weights(agent.learn(), supple.Agent.load(tmp_path).learn())


def test_a_save_after_closing_resumes_exactly(tmp_path):
    with tiny(PENDULUM) as agent:
        agent.learn(30)
    agent.save(tmp_path)
    assert same_weights(supple.Agent.load(tmp_path).learn(20), tiny(PENDULUM).learn(50))


def test_callbacks_and_a_curriculum_resume_with_their_state(tmp_path):
    def make(name, **options):
        settings = {"steps": 60, "log_every": 10, "resume_episodes": True, "num_envs": 2}
        return tiny(Curriculum, run_dir=tmp_path / name, callbacks=[EpisodeCounter()], **settings, **options)

    alone = make("alone").learn()
    make("resumed").learn(40).close()
    resumed = make("resumed", resume=True).learn()
    assert same_weights(alone, resumed)
    assert logged(tmp_path / "alone") == logged(tmp_path / "resumed")
    assert resumed.metrics["own/episodes"][-1] == 7.5


def test_the_state_of_a_callback_that_was_left_out_once_is_kept(tmp_path):
    tiny(Sampled, run_dir=tmp_path, callbacks=[EpisodeCounter()], resume_episodes=True).learn(21).close()
    with pytest.warns(supple.SuppleWarning, match="goes on without it"):
        supple.Agent(Sampled, run_dir=tmp_path, resume=True).learn(10).close()
    counter = EpisodeCounter()
    supple.Agent.load(tmp_path, Sampled, callbacks=[counter])
    assert counter.count == 3


def test_an_environment_that_may_be_hardware_repeats_no_action_and_keeps_its_state(tmp_path):
    tiny(Curriculum()).learn(31).save(tmp_path)
    env = Curriculum()
    agent = supple.Agent.load(tmp_path, env)
    with pytest.warns(supple.SuppleWarning, match="cannot be put back.*cut"):
        agent.learn(2)
    assert (len(env.actions), len(env.levels)) == (2, 6)
    # The cut episode's last observation takes a row that is no transition.
    assert trainer_of(agent).ring.is_transition[32:39].tolist() == [True] * 3 + [False] + [True] * 2 + [False]


def test_the_copies_inside_a_vector_environment_keep_their_state(tmp_path):
    first, second = (gymnasium.vector.SyncVectorEnv([Curriculum] * 2) for _ in range(2))
    tiny(first).learn(36).save(tmp_path)
    with pytest.warns(supple.SuppleWarning, match="episodes are cut"):
        supple.Agent.load(tmp_path, second).learn(2)
    assert [len(env.levels) for env in first.envs + second.envs] == [3, 3, 4, 4]


def test_an_environment_that_does_not_repeat_itself_is_cut_with_a_warning(tmp_path):
    tiny(PENDULUM).learn(30).save(tmp_path)
    with pytest.warns(supple.SuppleWarning, match="did not repeat"):
        assert supple.Agent.load(tmp_path, env_kwargs={"g": 2.0}).learn(5).step_count == 35


def test_an_infinite_keyword_is_stored(tmp_path):
    tiny(Constant, env_kwargs={"limit": math.inf}).save(tmp_path)
    assert supple.Agent.load(tmp_path, Constant).config.env_kwargs == {"limit": math.inf}


@pytest.mark.parametrize("recipe", ["sac", "recurrent_sac"])
def test_the_users_own_loop_resumes_exactly(tmp_path, recipe):
    def drive(pause_at):
        env = Sampled()
        spaces, run_dir = supple.Spaces(env.observation_space, env.action_space), tmp_path / str(pause_at)
        agent, (obs, _) = tiny(spaces, recipe, run_dir=run_dir, updates_per_step=0.2), env.reset(seed=0)
        for step in range(50):
            action = agent.act(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            agent.observe(obs, action, reward, next_obs, terminated, truncated)
            agent.update()
            obs = env.reset()[0] if truncated else next_obs
            if step == pause_at:
                agent.close()
                agent = supple.Agent(spaces, run_dir=run_dir, resume=True)
        return weights(agent) | replay_of(agent)

    assert same_weights(drive(None), drive(31))


def test_code_that_a_checkpoint_names_is_imported_only_when_trusted(tmp_path, monkeypatch):
    agent = tiny(PENDULUM, actor={"network": Body}).learn(30)
    agent.save(tmp_path / "saved")
    expected = weights(agent.learn(10))
    assert same_weights(supple.Agent.load(tmp_path / "saved", trust_code=True).learn(10), expected)
    assert same_weights(supple.Agent.load(tmp_path / "saved", actor={"network": Body}).learn(10), expected)

    (tmp_path / "stranger.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    for change in ({"wrappers": ["stranger:Wrapper"]}, {"wrappers": [], "env": "stranger:Pendulum-v1"}):
        reseal(newest_manifest(tmp_path), lambda content, change=change: content["settings"].update(change))
        with pytest.raises(CodeError, match=r"stranger.*trust_code"):
            supple.Agent.load(tmp_path / "saved", actor={"network": Body})


def transitions(agent):
    ring = trainer_of(agent).ring
    slots = ring.is_transition[: ring.slots].nonzero()[:, 0]
    obs = ring.obs["obs"]
    table = torch.cat(
        [obs[slots], ring.action[slots], ring.reward[slots, None], obs[(slots + ring.envs) % ring.slots]], 1
    )
    return Counter(map(tuple, table.tolist()))


@pytest.mark.parametrize(
    ("change", "least"),
    [({"num_envs": 1}, 60), ({"num_envs": 5}, 56), ({"replay.capacity": 5000}, 59), ({"replay.capacity": 30}, 28)],
)
def test_another_num_envs_or_capacity_keeps_the_real_transitions(tmp_path, change, least):
    first = tiny(PENDULUM, num_envs=2, run_dir=tmp_path).learn(60)
    first.close()
    with supple.Agent.load(tmp_path, run_dir=tmp_path, **change) as agent:
        assert transitions(agent) <= transitions(first)
        assert transitions(agent).total() >= least
        assert agent.learn(10).metrics["train/n_updates"][-1] == 25
    assert same_weights(replay_of(supple.Agent.load(tmp_path)), replay_of(agent))


def test_overrides_apply_from_the_checkpoint_on(tmp_path):
    tiny(PENDULUM).learn(40).save(tmp_path)
    agent = supple.Agent.load(tmp_path, updates_per_step=2, actor={"lr": 0.01}, critic={"optimizer": "SGD"}).learn(5)
    assert (agent.metrics["train/n_updates"], agent.metrics["train/learning_rate"]) == ([10, 20], [3e-4, 0.01])


def test_what_is_stored_does_not_depend_on_the_stepper(tmp_path):
    """Any keyword sends Adam through `torch.optim`, which then goes on from the built-in Adam's moments."""
    torch_adam = {role: {"optimizer_kwargs": {"amsgrad": False}} for role in ("actor", "critic")}
    agent = tiny(PENDULUM).learn(40)
    agent.save(tmp_path / "own")
    other = supple.Agent.load(tmp_path / "own", **torch_adam).learn(10)
    other.save(tmp_path / "torch")
    torch.testing.assert_close(weights(other), weights(agent.learn(10)))
    own, theirs = (json.loads(newest_manifest(tmp_path / name).read_text())["content"] for name in ("own", "torch"))
    assert all(own["parts"][part]["tree"] == theirs["parts"][part]["tree"] for part in ("weights", "optimizers"))


@pytest.mark.skipif(torch.cuda.device_count() > 7, reason="this machine has that device")
def test_a_run_from_a_machine_with_another_device_goes_on_with_a_warning(tmp_path):
    tiny(PENDULUM).learn(30).save(tmp_path)
    reseal(newest_manifest(tmp_path), lambda content: content["machine"].update(device="cuda:7"))
    with pytest.warns(supple.SuppleWarning, match="cuda:7, which this machine lacks"):
        assert supple.Agent.load(tmp_path).learn(10).metrics["train/n_updates"] == [5, 10]


def test_without_replay_learning_waits_for_new_steps(tmp_path):
    first = tiny(PENDULUM).learn(40)
    first.save(tmp_path, replay=False)
    agent = supple.Agent.load(tmp_path)
    assert not list(tmp_path.glob("*replay*"))
    assert same_weights(agent.learn(20), first)
    assert agent.learn(10).metrics["train/n_updates"] == [10, 10, 15]


def test_without_optimisers_their_moments_start_afresh(tmp_path):
    first = tiny(PENDULUM).learn(40)
    first.save(tmp_path, optimizers=False)
    agent = supple.Agent.load(tmp_path)
    assert same_weights(agent, first)
    assert int(agent.learn(10).learner.stepper("critic").step) == 5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gama": 0.9}, SettingError, "gamma"),
        ({"recipe": "td3"}, SettingError, "init_from"),
        ({"action_bounds": (-1, 1)}, SettingError, "action bounds"),
        ({"actor": {"hidden": (8,)}}, FileError, "do not fit"),
        ({"critic": {"hidden": (60_000,) * 3}}, FileError, "do not fit"),
        ({"normalize_observations": True}, FileError, "do not fit"),
        ({"replay": {"capacity": 10**13}}, SettingError, "replay.capacity"),
        ({"env": "MountainCarContinuous-v0"}, SpaceError, "observations"),
    ],
)
def test_a_bad_override_loses_nothing(tmp_path, change, error, message):
    tiny(PENDULUM, run_dir=tmp_path / "run").learn(10).close()
    before = files(tmp_path)
    for run_dir in ("run", "new"):
        with pytest.raises(error, match=message):
            supple.Agent.load(tmp_path / "run", run_dir=tmp_path / run_dir, **change)
    assert files(tmp_path) == before
    assert not (tmp_path / "new").exists()
    supple.Agent.load(tmp_path / "run", run_dir=tmp_path / "run").close()  # the lock is free


def test_a_checkpoint_opens_in_a_release_whose_state_has_more_keys(tmp_path):
    def make_older(content):
        state = content["parts"]["state"]["tree"]
        del state["surplus"], state["episodes"]["dropped"], state["trainer"]["explorer"]["per_env"]["held"]
        del content["parts"]["weights"]["tree"]["steppers.actor.good_in_a_row"], content["settings"]["critic"]["drop"]

    agent = tiny(PENDULUM).learn(30)
    agent.save(tmp_path)
    reseal(newest_manifest(tmp_path), make_older)
    assert same_weights(supple.Agent.load(tmp_path).learn(10), agent.learn(10))


@pytest.fixture
def train(tmp_path):
    settings = tiny(PENDULUM, log_every=10).config.model_dump(mode="json")
    (tmp_path / "tiny.yaml").write_text(json.dumps(settings))

    def train(name, *flags):
        line = ["train", "--config", tmp_path / "tiny.yaml", "--run-dir", tmp_path / name, "--no-progress", *flags]
        return main(list(map(str, line)))

    return train


def test_the_commands_resume_to_the_same_run(tmp_path, train):
    assert train("alone", "--steps", 60) == 0
    assert train("alone", "--steps", 60) == 2

    assert train("requeued", "--resume", "--steps", 30) == 0
    assert train("requeued", "--resume", "--steps", 60) == 0
    assert train("requeued", "--resume") == 0  # it keeps its own total, which it has reached

    assert train("resumed", "--steps", 30) == 0
    assert main(["resume", str(tmp_path / "resumed"), "--steps", "60"]) == 0
    assert main(["resume", str(tmp_path / "resumed")]) == 0

    for name in ("requeued", "resumed"):
        assert same_weights(supple.Agent.load(tmp_path / name), supple.Agent.load(tmp_path / "alone"))
        assert logged(tmp_path / name) == logged(tmp_path / "alone")


def test_a_run_that_reached_its_return_stays_finished(tmp_path):
    def make():
        return tiny(
            Constant, run_dir=tmp_path, resume=True, steps=99, stop_at_return=5, eval_episodes=2, resume_episodes=True
        )

    for _ in range(2):
        with make() as agent:
            assert agent.learn().step_count == 10
    assert make().learn(3).step_count == 13


def offset(env):
    space = gymnasium.spaces.Box(990, 1010, (3,))
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs + np.float32(1000), space)


def test_the_best_policy_holds_its_normaliser_and_scores_the_same(tmp_path):
    def make_env():
        env = offset(gymnasium.make(PENDULUM, max_episode_steps=20))
        reset = env.reset
        env.reset = lambda seed=None, options=None: reset(seed=0)
        return env

    settings = {"normalize_observations": True, "eval_every": 20, "eval_episodes": 1, "actor": {"lr": 0.03}}
    with tiny(make_env(), eval_env=make_env(), run_dir=tmp_path, **settings) as agent:
        scores = agent.learn(100).metrics["eval/mean_reward"]
    policy, env = supple.load_policy(tmp_path, best=True), make_env()
    assert len(set(scores)) == 5
    for _ in range(2):
        obs, total = env.reset()[0], 0.0
        for _ in range(20):
            obs, reward, *_ = env.step(policy.predict(obs)[0])
            total += reward
        assert total == pytest.approx(max(scores), rel=1e-6)
    assert (policy.score, policy.step_count) == (max(scores), 20 * (1 + np.argmax(scores)))


def test_a_policy_loads_with_no_environment_no_gpu_and_no_replay(tmp_path, monkeypatch):
    agent = tiny(Sampled).learn(30)
    agent.policy.save(tmp_path / "policy")
    monkeypatch.delattr(Ring, "__init__")
    monkeypatch.delattr("tests.support.envs.Sampled")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    obs = np.linspace(-1, 1, 6).reshape(2, 3)
    assert np.array_equal(supple.load_policy(tmp_path / "policy").predict(obs)[0], agent.predict(obs)[0])


def test_a_replay_that_cannot_fit_in_memory_is_refused_at_the_start(tmp_path):
    with pytest.raises(SettingError, match=r"22,000\.0 GB.*Lower `replay\.capacity`"):
        tiny(PENDULUM, run_dir=tmp_path / "run", replay={"capacity": 10**12})
    assert not (tmp_path / "run").exists()
