"""`base`: a PI loop, a policy or the user's code, and the bounded correction to it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import supple
from benchmarks.tasks import Tank, tank_pi
from supple.recipes import RECIPES
from supple.spaces.fields import STAGES
from tests.export.test_export_c import built
from tests.features.test_takeovers import Shielded
from tests.support.agents import demonstrations_of, same_weights, tiny, trainer_of
from tests.support.envs import Sampled
from tests.support.hardware import Rig

LOOP = supple.PI(measurement=0, set_point=2, kp=150, ki=12, start=600)  # `tank_pi` is the same, written apart from it


def shaken(agent, size=0.15):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in (x for name, x in agent.policy.named_parameters() if "chain" not in name):
            weight += size * torch.randn(weight.shape, generator=generator)
    return agent


def proportional(obs):
    return [150 * (obs[2] - obs[0])]


def a_policy(**settings):
    return shaken(tiny(Tank, normalize_observations=True, **settings).learn(10)).policy


BASES = {
    "PI": lambda: (LOOP, tank_pi),
    "code": lambda: (tank_pi, tank_pi),
    "policy": lambda: [a_policy(recipe="td3", action_bounds=(100, 1500))] * 2,
    "policy with a state": lambda: [a_policy(recipe="recurrent_sac", max_action_change=300, base=LOOP)] * 2,
}


def played(predict, steps=100):
    """The observations and actions of an episode."""
    env, state, rows = Tank(), None, []
    obs = env.reset(seed=5)[0]
    for _ in range(steps):
        action, state = predict(obs, state)
        rows.append([*obs, *action])
        obs = env.step(action)[0]
    return np.float32(rows)


def replayed(controller, observations):
    state, actions, predict = None, [], getattr(controller, "predict", controller)
    for obs in observations:
        action, state = predict(obs, state)
        actions.append(action[0])
    return np.array(actions)


def with_external_reset(readings, executed):
    """`LOOP`, as process engineers write it: its integral is the executed action, filtered with the integral time."""
    integral, actions = 600, []
    for (water, _, set_point), action in zip(readings, executed, strict=True):
        actions.append(wanted := integral + 150 * (set_point - water))
        integral += 12 / 150 * (action - integral) * (0 < wanted < 2000)
    return np.clip(actions, 0, 2000)


def test_a_pi_by_itself_equals_one_that_is_written_out():
    assert supple.evaluate(LOOP, Tank, 3).returns == pytest.approx(supple.evaluate(tank_pi, Tank, 3).returns, rel=1e-4)


@pytest.mark.parametrize(("kind", "recipe"), [*((kind, "sprint") for kind in BASES), *(("PI", x) for x in RECIPES)])
def test_a_run_starts_as_its_base(kind, recipe):
    base, reference = BASES[kind]()
    rows = played(tiny(Tank, recipe, base=base).predict, 100 if recipe == "sprint" else 10)
    np.testing.assert_allclose(rows[:, 3], replayed(reference, rows[:, :3]), atol=0.05)


@pytest.mark.parametrize("kind", BASES)
@pytest.mark.parametrize("make", [lambda: Tank(length=9), lambda: SyncVectorEnv([lambda: Tank(length=9)])])
def test_wild_exploration_stays_within_the_limit_and_replay_knows_the_bases_action(kind, make):
    base, reference = BASES[kind]()
    agent = tiny(make, base=base, residual_limit=0.05, exploration={"noise": {"kind": "gaussian", "sigma": 1}})
    buffer = trainer_of(agent.learn(27)).replay.buffer
    for rows in torch.arange(30).view(3, 10):
        readings, actions = buffer.obs["obs"][rows].numpy(), 1000 + 1000 * buffer.action[rows, 0].numpy()
        expected = with_external_reset(readings, actions) if kind == "PI" else replayed(reference, readings)
        np.testing.assert_allclose(1000 + 1000 * buffer.obs[STAGES][rows, 2], expected, atol=0.05)
        assert np.abs(actions - expected)[:-1].max() < 100.05


@pytest.mark.parametrize("kind", BASES)
def test_the_files_hold_it_and_the_run_resumes_exactly(kind, tmp_path):
    base = proportional if kind == "code" else BASES[kind]()[0]
    with tiny(Tank, "sprint", base=base, resume_episodes=True, run_dir=tmp_path) as agent:
        agent.learn(30)
        loaded, policy = (load(tmp_path, trust_code=True) for load in (supple.Agent.load, supple.load_policy))
        np.testing.assert_equal(played(policy.predict, 5), played(agent.predict, 5))
        assert same_weights(agent.learn(6), loaded.learn(6))
    tiny(Tank, "sprint", base=base, run_dir=tmp_path, resume=True).close()
    with pytest.raises(supple.SuppleError, match="change the run's base"):
        supple.Agent.load(tmp_path, Tank, base=a_policy(seed=9))


def test_an_episode_is_cut_on_resume_where_the_users_code_has_a_state(tmp_path):
    tiny(Tank, base=tank_pi, resume_episodes=True).learn(3).save(tmp_path)
    with pytest.warns(supple.SuppleWarning, match="episodes are cut"):
        supple.Agent.load(tmp_path, Tank, base=tank_pi).learn(1)


def test_an_export_names_the_period_and_the_safe_action(tmp_path):
    tiny(Tank, control_period=0.02, safe_action=7).policy.export(tmp_path / "policy.c")
    header = (tmp_path / "policy.h").read_text()
    assert "control_period: 0.02" in header
    assert "safe_action: 7" in header


def test_a_policys_path_is_read_once(tmp_path):
    (policy := a_policy()).save(tmp_path / "sim")
    agent = tiny(Tank, base=tmp_path / "sim")
    (tmp_path / "sim").unlink()
    agent.policy.save(tmp_path / "both")
    rows = played(supple.load_policy(tmp_path / "both").predict, 5)
    np.testing.assert_allclose(rows[:, 3], replayed(policy, rows[:, :3]), atol=0.05)


@pytest.mark.parametrize("kind", ["PI", "code", pytest.param("policy with a state", marks=pytest.mark.slow)])
def test_the_c_export_equals_predict(kind, tmp_path):
    policy = shaken(tiny(Tank, "sprint", base=BASES[kind]()[0], max_action_change=400).learn(10)).policy
    act, state, rows = built(policy, tmp_path), np.zeros(policy.state_size, np.float32), played(policy.predict)
    of_base = replayed(tank_pi, rows[:, :3])
    inputs = np.c_[rows[:, :3], of_base] if kind == "code" else rows[:, :3]
    assert np.abs([act(obs, state, 1)[1][0] for obs in inputs] - rows[:, 3]).max() < 2000 * 1e-5
    assert np.abs(rows[:, 3] - of_base).max() > 20
    assert np.abs(np.diff(rows[:, 3])).max() <= 400


@pytest.mark.slow
@pytest.mark.parametrize("kind", BASES)
def test_onnx_and_pt2_hold_it(kind, tmp_path):
    onnx, policy = pytest.importorskip("onnx"), shaken(tiny(Tank, "sprint", base=BASES[kind]()[0]).learn(10)).policy
    assert max(policy.export(tmp_path / "p.onnx"), policy.export(tmp_path / "p.pt2")) < 1e-5
    assert ("base_action" in [port.name for port in onnx.load(tmp_path / "p.onnx").graph.input]) == (kind == "code")


def test_the_integral_rests_during_a_takeover():
    loop = supple.PI(measurement=1, set_point=2, kp=0, ki=1, start=2)  # the errors are 0.5, −0.5, −1.5
    buffer = trainer_of(tiny(Shielded, base=loop, residual_limit=0.01).learn(3)).replay.buffer
    assert (5 + 5 * buffer.obs[STAGES][:4, 2]).tolist() == pytest.approx([2, 2.5, 2.5, 1])


@pytest.mark.filterwarnings("ignore:Environment 0 gave a NaN")
def test_after_a_faulty_reading_the_loop_goes_on_without_a_bump():
    rig = Rig(length=99, blind=(5,))
    agent = tiny(rig, base=supple.PI(1, 2, kp=-0.1, ki=-0.3, start=1), residual_limit=1e-4).learn(7)
    assert rig.actions[6] == pytest.approx(rig.actions[4], abs=0.01) != rig.actions[0]
    assert 5 + 5 * trainer_of(agent).replay.buffer.obs[STAGES][5, 2] == pytest.approx(rig.actions[6], abs=0.01)


def test_several_loops_drive_the_entries_in_order():
    loop = supple.PI([0, 1], 2, kp=[1, -2], start=0.1)
    assert tiny(Sampled, base=loop).predict(np.float32([0.1, 0.2, 0.5]))[0] == pytest.approx([0.5, -0.5])


def test_an_own_loop_and_a_log_ask_the_users_code_once_for_each_observation():
    asked, rows = [], played(tank_pi, 6)
    agent = tiny(
        supple.Spaces(Tank.observation_space, Tank.action_space), base=lambda obs: asked.append(obs) or obs[:1]
    )
    for obs, following in zip(rows[:-1, :3], rows[1:, :3], strict=True):
        agent.observe(obs, agent.act(obs), 0, following, False, False)
    log = {"observations": rows[:, :3], "actions": rows[:-1, 3:], "rewards": np.ones(5), "terminations": [False] * 5}
    agent.add_demonstrations([log])
    np.testing.assert_equal(asked, np.tile(rows[:, :3], (2, 1)))
    for buffer in (trainer_of(agent).replay.buffer, demonstrations_of(agent).buffer):
        np.testing.assert_allclose(1000 + 1000 * buffer.obs[STAGES][:6, 2], rows[:, 0], atol=1e-3)
    assert np.isfinite(agent.value(rows[0, :3], [5])).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny(Sampled, base=LOOP), "1 loops, and the action has 2"),
        (lambda: tiny(Tank, base=supple.PI(0, 7, 1)), "names 7"),
        (lambda: supple.PI(0, 2, kp=np.nan), "finite number"),
        (lambda: tiny(Tank, base={"kp": 1}), "keys of a PI"),
        (lambda: tiny(Tank, base=3), "should be a `supple.PI`"),
        (lambda: tiny(Tank, residual_limit=0.1), "there is none"),
        (lambda: tiny(Tank, base="runs/none"), "no policy at"),
        (lambda: tiny(Sampled, base=a_policy()), "policy in `base`"),
        (lambda: tiny(Tank, base=a_policy(interface={"period": 0.02}), control_period=0.01), "every 0.02 s"),
        (lambda: tiny(Sampled(action_space=spaces.Discrete(2)), base=lambda obs: 0), "Box of floats"),
        (lambda: tiny(Tank, base=lambda obs: [np.nan]).learn(1), "has to be finite"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(supple.SuppleError, match=message):
        make()


def test_a_settings_file_starts_no_run_on_a_policy_that_it_only_describes(tmp_path):
    policy, obs = shaken(tiny(Rig())).policy, Rig().reset()[0]
    tiny(Rig(), base=policy, run_dir=tmp_path).close()
    with pytest.raises(supple.SuppleError, match="holds its weights"):
        supple.Agent(Rig(), tmp_path / "config.yaml")
    again = supple.Agent(Rig(), tmp_path / "config.yaml", base=policy)
    assert again.predict(obs)[0] == pytest.approx(policy.predict(obs)[0])
