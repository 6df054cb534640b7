"""Each setting of the learner does what it says, checked on one update's own terms."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import supple
from supple.config.tree import merge
from supple.core.learn.update import Rates
from tests.support.agents import same_weights, tiny, trainer_of, weights
from tests.support.envs import Sampled


class Probe:
    """An agent with a filled replay and one batch, before its first update."""

    def __init__(self, recipe="sac", **settings):
        self.agent = tiny(Sampled(), recipe, **settings).learn(20)
        self.learner, self.updater = self.agent.learner, trainer_of(self.agent).updater
        self.batch = trainer_of(self.agent).replay.sample(1)[0]

    def update(self):
        return self.updater(self.batch, 20, with_terms=True)

    def moves(self, updates, *names):
        """For each named network, the updates in which it changed."""
        moved = {name: [] for name in names}
        for index in range(updates):
            before = {name: [weight.clone() for weight in getattr(self.learner, name).parameters()] for name in names}
            self.update()
            for name in names:
                if not all(map(torch.equal, before[name], getattr(self.learner, name).parameters())):
                    moved[name].append(index)
        return list(moved.values())


@torch.no_grad()
def set_outputs(net, bias):
    net.head.weight.zero_()
    net.head.bias.copy_(torch.tensor(bias).view_as(net.head.bias))


@pytest.mark.parametrize("count", [1, 3])
def test_any_number_of_critics(count):
    values = Probe(critic={"count": count}).update()["q"]
    assert values.shape == (count, 16, 1)
    assert len(values[:, 0].unique()) == count


@pytest.mark.parametrize(
    ("loss", "criterion"),
    [("mse", functional.mse_loss), ("huber", functional.smooth_l1_loss), (nn.L1Loss, functional.l1_loss)],
)
def test_the_critics_criterion_is_a_batch_mean_summed_over_critics(loss, criterion):
    probe = Probe(critic={"loss": loss}, reward_scale=3)
    terms = probe.update()
    assert (probe.batch.weight == 1).all()
    torch.testing.assert_close(terms["critic_loss"], sum(criterion(q, terms["backup"][0]) for q in terms["q"]))


@pytest.mark.parametrize(("rule", "next_values"), [("min", [1.0]), ("mean", [3.0]), ("own", [2.0, 1.0, 6.0])])
def test_the_backup_has_its_rule_reward_scale_gamma_and_entropy_bonus(rule, next_values):
    probe = Probe(critic={"count": 3, "target_rule": rule}, reward_scale=5, gamma=0.8, temperature={"initial": 0.3})
    set_outputs(probe.learner.target_critic, [2.0, 1.0, 6.0])
    terms = probe.update()
    soft = torch.tensor(next_values)[:, None] + 0.3 * terms["next_entropy"]
    torch.testing.assert_close(terms["backup"][..., 0], 5 * probe.batch.reward[:, 0] + 0.8 * soft)


def test_entropy_that_is_left_out_of_the_backup_still_counts_for_the_actor():
    probe = Probe(gamma=0.8, temperature={"initial": 0.3, "learn": False, "in_backup": False})
    set_outputs(probe.learner.target_critic, [2.0, 1.0])
    terms = probe.update()
    torch.testing.assert_close(terms["backup"][0, :, 0], probe.batch.reward[:, 0] + 0.8)
    torch.testing.assert_close(terms["actor_loss"], (0.3 * terms["log_prob"] - terms["policy_q"]).mean())


def test_a_random_subset_is_drawn_anew_for_each_update():
    probe = Probe("redq", critic={"count": 3}, tau=0, gamma=1, temperature={"initial": 0})
    set_outputs(probe.learner.target_critic, [1.0, 2.0, 3.0])
    assert {round(float((probe.update()["backup"] - probe.batch.reward).mean())) for _ in range(15)} == {1, 2}


@pytest.mark.parametrize(("reduction", "value"), [("min", 1), ("mean", 3), ("first", 2)])
def test_the_actor_maximises_its_reduction_of_the_critics(reduction, value):
    probe = Probe(critic={"count": 3, "learn": False}, actor={"reduction": reduction}, temperature={"initial": 0.5})
    set_outputs(probe.learner.critic, [2.0, 1.0, 6.0])
    terms = probe.update()
    torch.testing.assert_close(terms["actor_loss"], 0.5 * terms["log_prob"].mean() - value)


def test_the_actor_maximises_the_mean_of_the_discount_heads():
    probe = Probe("ddpg", critic={"discount_heads": 2, "learn": False})
    set_outputs(probe.learner.critic, [1.0, 4.0])
    assert probe.update()["actor_loss"] == -2.5


def test_dropout_acts_in_the_update_and_not_in_value():
    probe = Probe("droq", critic={"dropout": 0.5, "lr": 0})
    assert not torch.equal(probe.update()["q"], probe.update()["q"])
    np.testing.assert_array_equal(*(probe.agent.value(np.zeros(3), np.zeros(2)) for _ in range(2)))


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"learn": False}, 0),
        ({"entropy_ratio": 1}, -0.1),
        ({"entropy_ratio": -5}, 0.1),
        ({"entropy_ratio": 1, "target_entropy": 10}, 0.1),
    ],
)
def test_alpha_starts_where_it_is_set_and_is_fixed_or_moves_towards_the_target_entropy(settings, change):
    alpha = Probe(temperature={"initial": 0.2, "lr": 0.1, **settings}).update()["alpha"]
    assert alpha.item() == pytest.approx(0.2 * math.exp(change))


def test_fast_sacs_target_entropy_is_zero_in_the_environments_units():
    learner = tiny(Sampled(), "fast_sac", action_bounds=([-2, 0], [2, 6])).learner
    assert learner.temperature.target_entropy == pytest.approx(-math.log(2) - math.log(3))


@pytest.mark.parametrize(("squash", "log_std"), [(False, [-3, 0.5]), (True, [-3, -3 + 2 * (math.tanh(0.5) + 1)])])
def test_log_std_is_clamped_or_squashed_into_its_bounds(squash, log_std):
    probe = Probe(actor={"log_std_bounds": (-3, 1), "log_std_squash": squash, "squash": False})
    set_outputs(probe.learner.actor, [2.0, 0, -30, 0.5])
    proposal = probe.learner.actor.propose(probe.batch.obs, torch.ones(16, 2))
    torch.testing.assert_close(proposal.action[0, 0], torch.tensor([2, 0]) + torch.tensor(log_std).exp())
    assert proposal.log_prob[0, 0].item() == pytest.approx(-1 - sum(log_std) - math.log(2 * math.pi), abs=1e-5)
    np.testing.assert_array_equal(probe.agent.predict(np.zeros(3))[0], [1, 0])  # clipped only at the environment


def test_a_zero_head_starts_with_the_middle_action():
    assert not tiny(Sampled(), actor={"zero_head": True}).predict(np.ones(3))[0].any()


@pytest.mark.parametrize("norm", [None, "layer", "rms"])
def test_hidden_blocks_are_linear_norm_activation(norm):
    body, x = (
        tiny(Sampled(), critic={"hidden": [5], "norm": norm, "activation": "silu"}).learner.critic.body,
        torch.randn(2, 4, 5),
    )
    linear = x @ body.linears[0].weight + body.linears[0].bias
    normed = (
        {"layer": functional.layer_norm, "rms": functional.rms_norm}[norm](linear, [5], eps=1e-5) if norm else linear
    )
    torch.testing.assert_close(body(x), functional.silu(normed))


def test_observations_are_normalised_by_their_running_moments():
    agent = tiny(Sampled(), normalize_observations=True).learn(18)
    buffer = trainer_of(agent).replay.buffer
    seen = buffer.obs["obs"][buffer.is_transition]
    expected = (seen - seen.mean(0)) / (seen.std(0, correction=0) + 0.01)
    for net in (agent.learner.actor, agent.learner.critic):
        torch.testing.assert_close(net.encoder({"obs": seen})[0], expected)


def test_each_network_has_its_own_update_and_target_periods():
    probe = Probe(actor={"delay": 3, "target": True, "target_period": 4}, critic={"delay": 2, "target_period": 5})
    moved = probe.moves(7, "actor", "target_actor", "critic", "target_critic")
    assert moved == [[0, 3, 6], [0, 4], [0, 2, 4, 6], [0, 5]]


def test_td3s_targets_move_only_when_its_actor_does():
    assert Probe("td3").moves(4, "actor", "target_actor", "target_critic") == [[0, 2]] * 3


@pytest.mark.parametrize(("frozen", "moved"), [("actor", [[], [0, 1]]), ("critic", [[0, 1], []])])
def test_only_the_actor_or_only_the_critic_is_updated(frozen, moved):
    assert Probe(**{frozen: {"learn": False}}).moves(2, "actor", "critic") == moved


def test_each_network_has_its_own_rate_and_tau():
    probe = Probe(tau=0.25, actor={"lr": 0.1, "target": True, "tau": 0.5, "average": 0.1}, critic={"lr": 0.01})
    before = weights(probe.agent)
    probe.update()
    after = weights(probe.agent)
    # Adam's first step is the rate itself.
    steps = {"actor": 0.1, "target_actor": 0.05, "average_actor": 0.01, "critic": 0.01, "target_critic": 0.0025}
    for name, step in steps.items():
        assert (after[f"{name}.head.bias"] - before[f"{name}.head.bias"]).abs().max() == pytest.approx(step, rel=1e-3)
    assert probe.agent.policy.actor is probe.learner.average_actor


@pytest.mark.parametrize(
    ("span", "count", "rate"), [(None, 0, 0.01), (0.1, 0, 1), (0.1, 400, 0.05), (0.1, 1000, 0.02), (0.1, 10**6, 0.01)]
)
def test_the_average_spans_a_share_of_the_run_until_it_reaches_its_own_rate(span, count, rate):
    probe = Probe(actor={"lr": 0.1, "delay": 2, "average": 0.01, "average_span": span})
    probe.updater.count = count
    before = weights(probe.agent)
    probe.update()
    moved = {
        name: (weight - before[name]).abs().max() for name, weight in weights(probe.agent).items() if "bias" in name
    }
    assert moved["average_actor.head.bias"] / moved["actor.head.bias"] == pytest.approx(rate, rel=1e-3)


def test_the_backup_takes_its_action_from_the_target_actor_with_clipped_noise():
    probe = Probe("td3", actor={"target_noise": 0.3, "target_noise_clip": 0.4})
    set_outputs(probe.learner.target_actor, [0.0, 20.0])
    noise = torch.tensor([[1.0, 1.0], [-9, -9]]).repeat(8, 1)
    action = probe.learner.backup_actor().propose(probe.batch.next_obs, noise, smooth=True).action
    torch.testing.assert_close(action[0, :2], torch.tensor([[0.3, 1], [-0.4, 0.6]]))


def test_each_network_has_its_own_optimiser_and_clipping_and_logs_the_norm_before_it():
    probe = Probe(actor={"optimizer": "SGD", "lr": 1, "max_grad_norm": 1e-3}, critic={"optimizer": "sgd", "lr": 0.1})
    before = [nn.utils.parameters_to_vector(net.parameters()) for net in (probe.learner.actor, probe.learner.critic)]
    probe.update()
    after = [nn.utils.parameters_to_vector(net.parameters()) for net in (probe.learner.actor, probe.learner.critic)]
    metrics = probe.updater.metrics(20)
    assert (after[0] - before[0]).norm().item() == pytest.approx(1e-3, rel=1e-2)
    assert (after[1] - before[1]).norm().item() == pytest.approx(0.1 * metrics["train/critic_grad_norm"], rel=1e-3)
    assert metrics["train/actor_grad_norm"] > 0.01


@pytest.mark.parametrize(
    ("schedule", "at_three_quarters"), [("linear", 0.4), ("cosine", 0.3172), ("exponential", 0.2991)]
)
def test_a_schedule_counts_steps_and_then_holds_its_end_value(schedule, at_three_quarters):
    agent = tiny(Sampled(), steps=40, log_every=10, actor={"lr": 1e-3, "schedule": schedule, "end_factor": 0.2}).learn(
        50
    )
    assert agent.metrics["train/learning_rate"] == pytest.approx([1e-3 * at_three_quarters, 2e-4, 2e-4], rel=1e-3)
    assert agent.metrics["train/critic_learning_rate"] == [3e-4] * 3
    assert Rates(*trainer_of(agent).updater.rates(40)).actor_lr.item() == pytest.approx(2e-4)


@pytest.mark.parametrize(
    ("updates", "share"), [(0, 1), (128_000, 1), (256_000, 0.5), (512_999, 0.25), (1_280_000, 0.1), (10**8, 0.1)]
)
def test_the_default_recipe_lowers_its_rates_late_in_a_run_of_any_length(updates, share):
    updater = trainer_of(tiny(Sampled(), "sprint")).updater
    updater.count = updates
    rates = Rates(*updater.rates(0).tolist())
    assert (rates.actor_lr, rates.critic_lr, rates.temperature_lr) == pytest.approx(
        (1.5e-3 * share, 1.5e-3 * share, 1.5e-3)
    )


def test_the_recurrent_part_has_its_own_rate():
    probe = Probe(recurrent={"memory": True, "length": 4, "lr": 1e-4}, critic={"lr": 1e-2})
    before = weights(probe.agent)
    probe.update()
    change = {name: (tensor - before[name]).abs().max() for name, tensor in weights(probe.agent).items()}
    assert change["critic.encoder.readers.0.memory.cell.weight_hh_l0"] == pytest.approx(1e-4, rel=1e-2)
    assert change["critic.head.bias"] == pytest.approx(1e-2, rel=1e-2)


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_an_extra_loss_joins_its_networks(role):
    def pull(learner, batch, terms):
        return 1000 * getattr(learner, role).head.bias.sum()

    probe = Probe(**{role: {"extra_loss": pull, "optimizer": "SGD", "lr": 1e-3}})
    before = getattr(probe.learner, role).head.bias.clone()
    probe.update()
    torch.testing.assert_close(getattr(probe.learner, role).head.bias, before - 1, atol=0.01, rtol=0)


def test_the_log_holds_every_metric_of_the_update():
    probe = Probe()
    terms = probe.update()
    expected = {
        "critic_loss": terms["critic_loss"] / 2,
        "actor_loss": terms["actor_loss"],
        "ent_coef_loss": terms["temperature_loss"],
        "ent_coef": terms["alpha"],
        "entropy": -terms["log_prob"].mean(),
        "std": terms["std"],
        "q_mean": terms["q"].mean(),
        "target_min": terms["backup"].min(),
        "target_max": terms["backup"].max(),
        "n_updates": 1,
        "skipped_updates": 0,
    }
    metrics = probe.updater.metrics(20)
    assert {name: metrics[f"train/{name}"] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}
    )


def test_the_seed_decides_the_weights_and_the_run_whatever_the_global_stream_holds():
    def run(seed, global_seed):
        torch.manual_seed(global_seed)
        agent = tiny(Sampled(), seed=seed).learn(30)
        assert torch.equal(torch.get_rng_state(), torch.manual_seed(global_seed).get_state())
        return agent

    assert same_weights(run(1, 1), run(1, 2))
    assert not same_weights(run(1, 1), run(2, 1))


def test_a_batch_of_one_keeps_its_axis():
    assert Probe(batch_size=1).update()["q"].shape == (2, 1, 1)


def test_the_callers_settings_are_not_changed():
    settings = {"critic": {"count": 3}, "actor.hidden": [4]}
    config = supple.Config(**merge({}, settings))
    agent = supple.Agent(Sampled(), config, critic={"lr": 0.5})
    assert (agent.config.critic.count, agent.config.critic.lr, config.critic.lr) == (3, 0.5, 3e-4)
    assert settings == {"critic": {"count": 3}, "actor.hidden": [4]}
