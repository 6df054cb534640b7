import gymnasium
import numpy as np
import pytest
import torch

import supple
from supple.errors import SettingError, SpaceError
from tests.support.agents import same_weights, trainer_of, weights
from tests.support.envs import Sampled
from tests.support.foreign import (
    ACTIONS,
    BIAS,
    CRITIC_OBS,
    OBS,
    QUICK,
    SCALE,
    FastSac,
    box,
    largest_difference,
    robot,
    target_value,
    update_with,
)

BOTH = ("policy", "critic")


def imported(source, folder, env=None, args=None, **overrides):
    return supple.import_checkpoint(source.save(folder, **args or {}), env, **QUICK | overrides)


def assert_alike(agent, source):
    obs = source.observations()
    action = source.experience(3)[0].action
    assert largest_difference(agent.predict(obs)[0], source.act(obs)) < 1e-5
    assert largest_difference(agent.value(obs, action), source.value(obs, action)) < 1e-5
    assert largest_difference(target_value(agent, obs, action), source.value(obs, action, source.target)) < 1e-5


@pytest.mark.parametrize(
    "made",
    [
        {"library": "UniLab"},
        {"library": "UniLab", "scale": SCALE, "bias": BIAS, "layer_norm": False},
        {"library": "UniLab", "normalized": ["policy"], "critics": 1},
        {"library": "holosoma", "scale": SCALE, "bias": BIAS, "normalized": BOTH},
        {"library": "holosoma", "critics": 11, "support": (-3, 50, 17), "critic_obs": OBS},
        {"library": "holosoma", "scale": (2.0, 0.0, 1.0), "bias": BIAS},
        {"library": "holosoma", "scale": SCALE, "bias": BIAS, "tanh": False},
    ],
    ids=["plain", "action_bias", "actor_normaliser", "normalisers", "sizes", "locked_joint", "no_tanh"],
)
def test_an_import_acts_and_values_as_its_source_also_once_stored(made, tmp_path):
    source = FastSac(**made)
    agent = imported(source, tmp_path)
    assert_alike(agent, source)
    agent.save(tmp_path / "agent")
    assert_alike(supple.Agent.load(tmp_path / "agent"), source)
    agent.policy.save(tmp_path / "policy.safetensors")
    obs = source.observations()
    action, _ = supple.load_policy(tmp_path / "policy.safetensors").predict({"policy": obs["policy"].numpy()})
    assert largest_difference(action, source.act(obs)) < 1e-5


@pytest.mark.parametrize(("library", "largest"), [("UniLab", 10), ("holosoma", 50)])
def test_only_unilab_clamps_the_mean(library, largest, tmp_path):
    source = FastSac(library, SCALE, BIAS, tanh=False)
    weight, bias = source.actor.fc_mu.parameters()
    weight.data.zero_()
    bias.data = torch.tensor([50.0, -50.0, 4.0])
    agent = imported(source, tmp_path, actor={"squash": False})
    agent.policy.save(tmp_path / "policy.safetensors")
    for actor in (agent, supple.load_policy(tmp_path / "policy.safetensors")):
        assert actor.predict({"policy": np.zeros(OBS)})[0].tolist() == [largest, -largest, 4]


def test_a_clamped_mean_gets_no_gradient(tmp_path):
    source = FastSac()
    source.actor.fc_mu.bias.data[0] = 50
    agent = imported(source, tmp_path)
    update_with(agent, *source.experience(1))
    means = agent.learner.optimizer("actor").moments()["head.bias"]["exp_avg"][:ACTIONS]
    assert (means != 0).tolist() == [False, True, True]


def update_both(agent, source, seed):
    source.update(*source.experience(seed))
    update_with(agent, *source.experience(seed))


def test_weight_decay_is_decoupled_and_spares_alpha(tmp_path):
    source = FastSac(lr=1e-3, weight_decay=20.0)
    agent = imported(source, tmp_path)
    update_both(agent, source, 1)
    assert_alike(agent, source)
    assert abs(agent.learner.temperature.log_alpha - source.log_alpha) < 1e-6


def test_the_recipes_weight_decay_shrinks_weights_that_have_no_gradient(tmp_path):
    source = FastSac()
    content = {key: value for key, value in source.content().items() if "optimizer" not in key}
    torch.save(content, tmp_path / "bare.pt")
    agent = supple.import_checkpoint(tmp_path / "bare.pt", actor={"lr": 0.1}, critic={"lr": 0.1}, **QUICK)
    batch, noise = source.experience(1)
    for obs in batch.obs.values():
        obs[:, 0] = 0
    before = weights(agent)
    update_with(agent, batch, noise)
    for name in ("actor.body.linears.0.weight", "critic.body.linears.0.weight"):
        ratio = weights(agent)[name][..., 0, :] / before[name][..., 0, :]
        assert (ratio - (1 - 0.1 * 1e-3)).abs().max() < 1e-6


@pytest.mark.parametrize("made", [{"library": "UniLab"}, {"library": "holosoma", "normalized": BOTH}])
def test_training_goes_on_with_the_sources_moments(made, tmp_path):
    source = FastSac(**made)
    for seed in range(5):
        source.update(*source.experience(seed))
    imported(source, tmp_path, actor={"delay": 1}).save(tmp_path / "agent")
    agent = supple.Agent.load(tmp_path / "agent")
    for seed in (5, 6):
        update_both(agent, source, seed)
    assert_alike(agent, source)
    assert abs(agent.learner.temperature.log_alpha - source.log_alpha) < 1e-6


@pytest.mark.parametrize("bias", [(0.0, 0.0, 0.0), BIAS])
def test_moments_are_folded_with_the_action_map(bias, tmp_path):
    """With a rate of zero both see the same gradients, so the imported moments should be those gathered here."""
    source = FastSac("holosoma", SCALE, bias, lr=0.0, alpha=1e-9)
    gathered = imported(source, tmp_path, actor={"delay": 1})
    for seed in range(4):
        update_both(gathered, source, seed)
    agent = imported(source, tmp_path)
    for role in ("actor", "critic", "temperature"):
        for name, expected in gathered.learner.optimizer(role).moments().items():
            got = agent.learner.optimizer(role).moments()[name]
            assert got["step"] == 4
            torch.testing.assert_close(got["exp_avg"], expected["exp_avg"], rtol=1e-3, atol=1e-6)
            ours, theirs = got["exp_avg_sq"].sqrt(), expected["exp_avg_sq"].sqrt()
            if any(bias) and (role, name) == ("critic", "body.linears.0.weight"):
                assert (ours >= 0.999 * theirs - 1e-6).all()
            else:
                torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [(True, True, 0), (True, False, 0), (False, True, 0.97)]
)
def test_termination_wins_in_a_row_with_both_flags(terminated, truncated, discount, tmp_path):
    agent = imported(FastSac(), tmp_path)
    obs = {"policy": np.zeros(OBS), "critic": np.zeros(CRITIC_OBS)}
    for _ in range(5):
        agent.observe(obs, agent.act(obs), 1.0, obs, terminated, truncated)
    (batch,) = trainer_of(agent).batches(1)
    assert batch.discount[batch.weight > 0].unique().tolist() == pytest.approx([discount])


def test_holosomas_arguments_become_settings(tmp_path):
    args = {
        **{"gamma": 0.9, "tau": 0.05, "num_steps": 3, "batch_size": 64, "policy_frequency": 2, "num_updates": 6},
        **{"buffer_size": 100, "learning_starts": 7, "target_entropy_ratio": 0.5, "use_autotune": False, "amp": False},
        **{"actor_learning_rate": 1e-3, "critic_learning_rate": 2e-3, "alpha_learning_rate": 3e-3},
        **{"weight_decay": 0.1, "max_grad_norm": 5.0, "log_std_min": -4.0, "log_std_max": 1.0},
    }
    path = FastSac("holosoma", SCALE).save(tmp_path, **args)
    agent = supple.import_checkpoint(path, robot, num_envs=4, tau=0.5)
    config, actor, critic = agent.config, agent.config.actor, agent.config.critic
    assert (config.gamma, config.tau, config.n_step, config.batch_size) == (0.9, 0.5, 3, 64)
    assert (config.updates_per_step, config.replay.capacity, config.learning_starts) == (1.5, 400, 28)
    assert (actor.lr, critic.lr, config.temperature.lr, config.temperature.learn) == (1e-3, 2e-3, 3e-3, False)
    assert (actor.delay, actor.log_std_bounds, config.precision) == (2, (-4, 1), "float32")
    assert {(net.weight_decay, net.max_grad_norm) for net in (actor, critic)} == {(0.1, 5)}
    assert agent.learner.temperature.target_entropy == pytest.approx(-0.5 * ACTIONS - np.log(SCALE).sum(), abs=1e-4)
    assert float(agent.learner.temperature.alpha()) == pytest.approx(0.05)


def test_lost_mirrors_are_named_unless_given_again(tmp_path):
    source, args = FastSac("holosoma"), {"use_symmetry": True}
    with pytest.warns(supple.SuppleWarning, match="mirror maps.*`symmetry`"):
        imported(source, tmp_path, args=args)
    mirror = {"observations": {"policy": {}, "critic": {}}, "action": {}}
    assert imported(source, tmp_path, args=args, symmetry=[mirror]).config.symmetry


@pytest.mark.parametrize(
    ("groups", "actor", "critic", "overrides"),
    [
        ({"critic": 8, "policy": 5}, ["policy"], ["critic"], {}),
        ({"state": 5, "privileged_state": 8}, ["state"], ["privileged_state"], {}),
        ({"critic_obs": 8, "unused": 2, "actor_obs": 5}, ["actor_obs"], ["critic_obs"], {}),
        ({"b": 3, "a": 2, "c": 3}, ["a", "b"], ["c", "a", "b"], {"actor.observations", "critic.observations"}),
    ],
)
def test_an_environments_groups_are_found_or_named(groups, actor, critic, overrides, tmp_path):
    source = FastSac("holosoma", SCALE, BIAS, normalized=BOTH)
    named = {name: actor if name.startswith("actor") else critic for name in overrides}
    agent = imported(source, tmp_path, robot(**groups), **named)
    assert (list(agent.config.actor.observations), list(agent.config.critic.observations)) == (actor, critic)

    def split(obs, names):
        return dict(zip(names, obs.split([groups[name] for name in names], 1), strict=True))

    obs, action = source.observations(), source.experience(1)[0].action
    assert largest_difference(agent.predict(split(obs["policy"], actor))[0], source.act(obs)) < 1e-5
    assert largest_difference(agent.value(split(obs["critic"], critic), action), source.value(obs, action)) < 1e-5


def test_a_plain_observation_serves_both_networks_and_the_sources_map_is_kept(tmp_path):
    source = FastSac(critic_obs=OBS)
    agent = imported(source, tmp_path, Sampled(box(OBS), box(ACTIONS, 5.0)))
    obs = source.observations()["policy"]
    assert largest_difference(agent.predict(obs)[0], source.act({"policy": obs})) < 1e-5


def test_an_import_learns_on_with_no_random_steps(tmp_path):
    source, env = FastSac("holosoma", SCALE, BIAS, normalized=BOTH), robot()
    source.actor.fc_mu[0].bias.data += 30
    agent = imported(source, tmp_path, env, args={"num_updates": 1}, actor={"average": 0.1})
    assert_alike(agent, source)
    before = weights(agent)
    agent.learn(20)
    np.testing.assert_allclose(env.actions, np.tile(np.add(SCALE, BIAS), (20, 1)), atol=1e-4)
    assert agent.metrics["train/n_updates"][-1] == 10
    assert agent.metrics["train/skipped_updates"][-1] == 0
    assert not same_weights(before, agent)
    assert agent.learner.actor.encoder.inputs.normalizers["0"].count == 520


def test_an_import_with_no_environment_learns_once_loaded_with_one(tmp_path):
    imported(FastSac("holosoma", SCALE, BIAS), tmp_path, num_envs=4, run_dir=tmp_path / "run").close()
    agent = supple.Agent.load(tmp_path / "run", gymnasium.vector.SyncVectorEnv([robot] * 4, autoreset_mode="SameStep"))
    assert agent.learn(44).metrics["train/n_updates"][-1] == 8  # those of one vector step, after the first ten


def test_a_critic_that_had_no_normaliser_keeps_reading_raw_values(tmp_path):
    source = FastSac(normalized=["policy"])
    agent = imported(source, tmp_path, robot(), updates_per_step=0).learn(20)
    obs, action = source.observations(), source.experience(1)[0].action
    assert largest_difference(agent.value(obs, action), source.value(obs, action)) < 1e-5


def test_another_optimiser_starts_afresh(tmp_path):
    source = FastSac()
    source.update(*source.experience(1))
    agent = imported(source, tmp_path, actor={"optimizer": "RMSprop"})
    assert update_with(agent, *source.experience(2))["actor_ok"]
    assert agent.learner.optimizer("actor").moments()["head.bias"]["step"] == 1


def test_a_narrower_action_space_is_warned_of(tmp_path):
    with pytest.warns(supple.SuppleWarning, match="clipped"):
        imported(FastSac("holosoma", SCALE), tmp_path, robot(box(ACTIONS, 1.0)))


@pytest.mark.parametrize(
    ("env", "overrides", "error", "message"),
    [
        (robot(policy=OBS), {}, SpaceError, "critic reads 8 values.*gives it 5.*group named 'critic'"),
        (robot(policy=6, critic=8), {}, SpaceError, r"actor reads 5 values.*gives it 6.*'policy': 6"),
        (robot(), {"critic": {"observations": ["critc"]}}, SpaceError, "'critc'.*Did you mean 'critic'"),
        (robot(box(4)), {}, SpaceError, r"gives 3 continuous actions.*\(4,\)"),
        (robot(gymnasium.spaces.Discrete(3)), {}, SpaceError, "gives 3 continuous actions.*Discrete"),
        (Sampled(gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8), box(3)), {}, SpaceError, "reads vectors"),
        (None, {"normalize_observations": True}, SettingError, "trained on raw observations"),
        (None, {"recipe": "sac"}, SettingError, "the recipe fast_sac"),
        (None, {"gama": 0.9}, SettingError, "Did you mean 'gamma'"),
        (None, {"actor": {"hidden": (16, 8, 8)}}, supple.SuppleError, "do not fit.*size mismatch"),
    ],
)
def test_a_misfit_is_named_and_leaves_no_folder(env, overrides, error, message, tmp_path):
    with pytest.raises(error, match=message):
        imported(FastSac(), tmp_path, env, run_dir=tmp_path / "run", **overrides)
    assert not (tmp_path / "run").exists()


def test_the_environment_is_made_once(tmp_path):
    made = []
    imported(FastSac(), tmp_path, lambda: made.append(robot()) or made[-1])
    assert len(made) == 1
