"""What a user may give as an environment, and how many copies are made of it."""

import sys
from functools import partial

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TransformReward

import supple
from supple.errors import CodeError, EnvError, SettingError
from supple.recipes import RECIPES
from tests.support import simulators as sim
from tests.support.agents import tiny
from tests.support.envs import Constant, Counter


@pytest.fixture
def robot(monkeypatch):
    """A class, also registered as Robot-v0, that keeps its instances in `made`."""

    class Robot(Counter):
        def __init__(self):
            super().__init__()
            self.closed = 0
            Robot.made.append(self)

        def close(self):
            self.closed += 1

    Robot.made = []
    monkeypatch.setitem(gymnasium.registry, "Robot-v0", EnvSpec("Robot-v0", Robot, disable_env_checker=True))
    return Robot


def doubled(env):
    return TransformReward(env, lambda reward: 2 * reward)


def plus_one(env):
    return TransformReward(env, lambda reward: reward + 1)


@pytest.mark.parametrize(
    "give",
    [
        lambda: Counter,
        Counter,
        lambda: lambda: Counter(),
        lambda: partial(Counter, 3),
        lambda: f"{Counter.__module__}:Counter",
    ],
    ids=["class", "instance", "function", "partial", "module:name"],
)
def test_each_form_gives_the_true_transitions(give):
    agent = tiny(give()).learn(30)
    sim.assert_true_replay(agent, lengths=(3,))
    sim.assert_whole_episodes(agent.evaluate(2), (3,))


def test_copies_end_their_episodes_apart():
    lengths = iter(sim.LENGTHS)
    agent = tiny(lambda: Counter(next(lengths)), num_envs=3).learn(48)
    sim.assert_true_replay(agent)
    sim.assert_whole_episodes(agent.evaluate(6))


@pytest.mark.parametrize("name", ["Gait-v0", "Gait", "make"])
@pytest.mark.filterwarnings("ignore:.*Using the latest versioned environment")
def test_a_module_registers_an_id_or_holds_a_function(name, tmp_path, monkeypatch):
    (tmp_path / "gaits.py").write_text(
        "import gymnasium\n"
        "from tests.support.envs import Constant as make\n"
        "gymnasium.register('Gait-v0', make, disable_env_checker=True)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert tiny(f"gaits:{name}", env_kwargs={"reward": 3.0}).evaluate(1).returns == [15]
    finally:
        del sys.modules["gaits"], gymnasium.registry["Gait-v0"]


def test_a_shipped_id_gets_the_recipes_copies_and_periodic_evaluation():
    agent = tiny("Pendulum-v1", "sprint", eval_every=None)
    assert agent.config.num_envs == RECIPES["sprint"].copies > 1
    assert agent.config.eval_every
    starts = [own[0][0] for own in sim.stored_transitions(agent.learn(agent.config.num_envs))]
    assert len(set(starts)) == len(starts)


@pytest.mark.parametrize("form", ["id", "class", "function", "instance"])
def test_any_other_environment_is_never_copied_unasked(form, robot):
    env = robot() if form == "instance" else {"id": "Robot-v0", "class": robot, "function": lambda: robot()}[form]
    agent = tiny(env, "sprint", eval_every=None).learn(30)
    agent.evaluate(2)
    assert (len(robot.made), agent.config.num_envs, agent.config.eval_every) == (1, 1, 0)


@pytest.mark.parametrize(
    ("settings", "made"), [({"num_envs": 3}, 3), ({"eval_every": 10}, 2), ({"num_envs": 3, "eval_every": 10}, 4)]
)
def test_copies_are_made_when_asked_for_and_closed_once(settings, made, robot):
    with tiny("Robot-v0", **settings) as agent:
        agent.learn(30)
    agent.close()
    assert [env.closed for env in robot.made] == [1] * made


def test_the_users_own_instances_stay_open(robot):
    with tiny(robot(), eval_env=robot(), eval_every=10) as agent:
        agent.learn(30).evaluate(1, robot())
    assert [env.closed for env in robot.made] == [0, 0, 0]


def test_an_environment_that_is_refused_is_closed(robot):
    def failing(env):
        raise EnvError("no")

    with pytest.raises(EnvError, match="no"):
        tiny(robot, wrappers=[failing])
    assert [env.closed for env in robot.made] == [1]


def test_evaluation_borrows_the_only_environment_and_cuts_its_episode():
    agent = tiny(Counter()).learn(2)
    assert agent.evaluate(1).returns == [36]
    stored = sim.stored_transitions(agent.learn(1))[0]
    assert [(obs, after) for obs, _, after, _ in stored] == [((0, 0), (0, 1)), ((0, 1), (0, 2)), ((3, 0), (3, 1))]


def test_an_instance_cannot_be_copied():
    with pytest.raises(SettingError, match="pass a function"):
        tiny(Counter(), num_envs=2)
    with pytest.raises(SettingError, match="eval_env"):
        tiny(Counter(), eval_every=10)
    with pytest.raises(EnvError, match="same object"):
        tiny(partial(lambda env: env, Counter()), num_envs=2)


@pytest.mark.parametrize("settings", [{}, {"num_envs": 2}, {"eval_every": 100}])
def test_wrappers_go_round_every_copy_innermost_first(settings):
    agent = tiny(Constant, wrappers=[doubled, f"{__name__}:plus_one"], **settings).learn(10)
    assert {reward for own in sim.stored_transitions(agent) for _, reward, _, _ in own} == {3}
    assert agent.evaluate(2).returns == [15, 15]


def test_a_stateful_layer_is_saved_through_any_wrapper(tmp_path):
    class Curriculum(Counter):
        level = 0

        def state_dict(self):
            return {"level": self.level}

        def load_state_dict(self, state):
            self.level = state["level"]

    def vector(env):
        return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([lambda: doubled(env)]))

    before, after = Curriculum(), Curriculum()
    before.level = 7
    tiny(vector(before)).save(tmp_path)
    supple.Agent.load(tmp_path, vector(after)).learn(1)
    assert after.level == 7


def test_a_curriculum_that_advances_in_reset_resumes_its_episode(tmp_path):
    class Curriculum(Counter):
        def state_dict(self):
            return {"episode": self.episode}

        def load_state_dict(self, state):
            self.episode = state["episode"]

    tiny(Curriculum(), resume_episodes=True).learn(7).save(tmp_path)
    sim.assert_true_replay(supple.Agent.load(tmp_path, Curriculum(), resume_episodes=True).learn(7), lengths=(3,))


class OldGym:
    __module__ = "gym.core"

    def step(self, action): ...


class FourValues(Counter):
    def step(self, action):
        return super().step(action)[:4]


class BareReset(Counter):
    def reset(self, **keywords):
        return super().reset(**keywords)[0]


@pytest.mark.parametrize(
    ("env", "settings", "error", "message"),
    [
        ("Pendulun-v1", {}, EnvError, "Did you mean 'Pendulum-v1'"),
        ("pendulum", {}, EnvError, "Did you mean 'Pendulum-v1'"),
        ("Pendulum-v9", {}, EnvError, "Did you mean 'Pendulum-v1'"),
        ("Isaac-Ant-v0", {}, EnvError, "module:Id"),
        ("not an id!", {}, EnvError, "no environment"),
        ("", {}, EnvError, "no environment"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 1}}, EnvError, "env_kwargs.*gravity"),
        (Counter, {"env_kwargs": {"gravity": 1}}, EnvError, "env_kwargs.*gravity"),
        ("no_such_module:Thing-v0", {}, CodeError, "no_such_module"),
        ("tests.support.envs:Missing", {}, CodeError, "Missing"),
        (OldGym(), {}, EnvError, "old `gym`.*shimmy"),
        (OldGym, {}, EnvError, "old `gym`.*shimmy"),
        (FourValues, {}, EnvError, "returned 4 values"),
        (BareReset, {}, EnvError, r"\(obs, info\)"),
        (gymnasium.Env, {}, EnvError, "no `observation_space`"),
        (42, {}, EnvError, "not an environment"),
        (lambda: None, {}, EnvError, "NoneType is not an environment"),
    ],
)
def test_an_unusable_environment_gets_the_cause_and_the_cure(env, settings, error, message):
    with pytest.raises(error, match=message):
        tiny(env, **settings).learn(1)
