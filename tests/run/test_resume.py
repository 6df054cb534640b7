"""Going on from a checkpoint: exactly, where nothing changed."""

import math

import gymnasium
import pytest

import supple
from supple.core.learn import updater
from tests.support.agents import same_weights, tiny, trainer_of, weights
from tests.support.durability import (
    At,
    Curriculum,
    EpisodeCounter,
    finish,
    logged,
    python,
    replay_of,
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
            assert first.learn(half)._state.logger.episodes.lengths.any()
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


def test_rates_that_fall_with_the_updates_go_on_where_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(updater, "FULL_RATE_FOR", 10)
    monkeypatch.setattr(updater, "RATE_HELD_FOR", 5)
    settings = {"actor": {"schedule": "inverse_time"}, "log_every": 10}
    tiny(PENDULUM, **settings).learn(50).save(tmp_path)
    resumed, whole = supple.Agent.load(tmp_path).learn(30), tiny(PENDULUM, **settings).learn(80)
    assert same_weights(resumed, whole)
    assert resumed.metrics["train/learning_rate"][-1] == whole.metrics["train/learning_rate"][-1] < 1e-4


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


def test_overlapped_updates_are_waited_for_before_a_step_is_stored_and_when_the_environment_raises(monkeypatch):
    events = []

    class Breaking(Sampled):
        def step(self, action):
            events.append("step")
            if len(self.actions) == 4:
                raise OSError("unplugged")
            return super().step(action)

    agent = tiny(Breaking(), overlap=True, learning_starts=2, updates_per_step=2).learn(3)
    trainer, store = trainer_of(agent), trainer_of(agent).store
    monkeypatch.setattr(trainer.updater, "wait", lambda: events.append("wait"))
    monkeypatch.setattr(trainer.updater, "start", lambda batch, step: events.append("start"))
    monkeypatch.setattr(trainer, "_store", lambda *step: events.append("store") or store(*step))
    events.clear()
    with pytest.raises(OSError, match="unplugged"):
        agent.learn(2)
    assert events == ["step", "wait", "store", "start", "start", "step", "wait"]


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
    assert trainer_of(agent).replay.buffer.is_transition[32:39].tolist() == [True] * 3 + [False] + [True] * 2 + [False]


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
