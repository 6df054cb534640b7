import copy

import pytest
import torch

import supple
from supple.config import Network
from supple.core.learn import target_rules
from supple.core.learn.optim import Adam, make_optimizer
from tests.support.agents import same_weights, tiny, trainer_of, weights
from tests.support.envs import Constant, Sampled


def problem():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2), torch.randn(8, 3)


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({}, torch.optim.Adam),
        ({"betas": (0.5, 0.9), "eps": 1e-2, "weight_decay": 0.3}, torch.optim.Adam),
        ({"weight_decay": 0.3, "max_grad_norm": 0.1}, torch.optim.AdamW),
        ({"optimizer_kwargs": {"momentum": 0.9}, "max_grad_norm": 0.1}, torch.optim.SGD),
        ({"eps": 1e-2}, torch.optim.RMSprop),
    ],
)
@pytest.mark.parametrize("scale_loss", [False, True])
def test_steps_equal_pytorchs_optimisers(settings, reference, scale_loss):
    ours, x = problem()
    theirs = copy.deepcopy(ours)
    own = make_optimizer(
        dict(ours.named_parameters()), Network(optimizer=reference.__name__, **settings), {}, scale_loss
    )
    assert isinstance(own, Adam) == reference.__name__.startswith("Adam")
    keywords = {name: settings[name] for name in ("betas", "eps", "weight_decay") if name in settings}
    optimizer = reference(theirs.parameters(), 0.01, **keywords, **settings.get("optimizer_kwargs", {}))
    for _ in range(5):
        _, norm = own(ours(x).square().mean(), dict(ours.named_parameters()), torch.tensor(0.01))
        optimizer.zero_grad()
        theirs(x).square().mean().backward()
        torch.testing.assert_close(
            norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), settings.get("max_grad_norm", 1e9))
        )
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_muon_moves_the_hidden_layers_by_a_fixed_amount_and_all_else_as_adam_does(role):
    changes = {}
    for muon in (False, True):
        agent = tiny(Sampled(), **{role: {"muon": muon, "hidden": (32, 16)}})
        named = dict(getattr(agent.learner, role).named_parameters())
        before, generator = copy.deepcopy(named), torch.Generator().manual_seed(0)
        loss = sum((weight * torch.randn(weight.shape, generator=generator)).sum() for weight in named.values())
        agent.learner.optimizer(role)(loss, named, torch.tensor(0.1))
        changes[muon] = {name: (named[name] - before[name]).detach() for name in named}
    differing = [name for name, change in changes[True].items() if not torch.equal(change, changes[False][name])]
    assert differing == ["body.linears.0.weight", "body.linears.1.weight"]
    for name in differing:
        assert changes[True][name].square().mean().sqrt() == pytest.approx(0.025, rel=0.01)
        assert torch.cosine_similarity(changes[True][name].flatten(), changes[False][name].flatten(), 0) > 0.5


def test_the_moments_of_a_dead_unit_reach_zero_and_are_never_subnormal():
    named = {"weight": torch.ones(2, requires_grad=True)}
    optimizer = make_optimizer(named, Network(betas=(0.6, 0.7)), {}, False)
    for step in range(300):
        optimizer(named["weight"] @ torch.tensor([1.0, float(step == 0)]), named, torch.tensor(0.01))
        moments = torch.stack([optimizer.exp_avg, optimizer.exp_avg_sq])
        assert (moments[moments != 0] >= torch.finfo().tiny).all()
    torch.testing.assert_close(moments, torch.tensor([[1.0, 0.0], [1.0, 0.0]]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_a_finite_loss_with_a_bad_gradient_is_skipped_and_halves_the_loss_scale(optimizer):
    net, _ = problem()
    before = copy.deepcopy(net.state_dict())
    optimizer = make_optimizer(dict(net.named_parameters()), Network(optimizer=optimizer, weight_decay=0.5), {}, True)
    ok, _ = optimizer((net.bias - net.bias.detach()).sqrt().sum(), dict(net.named_parameters()), torch.tensor(0.1))
    assert not ok
    assert (int(optimizer.skipped), float(optimizer.loss_scale)) == (1, 2.0**15)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_the_loss_scale_grows_after_2000_good_steps_and_is_saved(tmp_path):
    agent = tiny(Sampled(), precision="fp16")
    optimizer = agent.learner.optimizer("critic")
    optimizer.loss_scale.fill_(4)
    optimizer.good_in_a_row.fill_(1999)
    agent.learn(24).save(tmp_path)
    assert supple.Agent.load(tmp_path).learner.optimizer("critic").loss_scale == 8


@pytest.mark.parametrize("recipe", ["sprint", "frugal", "fast_sac", "td3"])
def test_a_skipped_update_freezes_weights_moments_targets_and_is_counted(recipe):
    agent = tiny(Sampled(), recipe).learn(36)  # 8 updates, so the actor is due next
    trainer, optimizer = trainer_of(agent), agent.learner.optimizer("critic")
    batch = trainer.replay.sample(1)[0]
    batch.obs["obs"][3] = torch.nan
    before, moments = weights(agent), copy.deepcopy(optimizer.moments())
    trainer.updater(batch, 36)
    changed = {name for name, tensor in weights(agent).items() if not torch.equal(tensor, before[name])}
    assert {name.rpartition(".")[2] for name in changed} == {"skipped", "skipped_in_a_row"}
    torch.testing.assert_close(optimizer.moments(), moments, rtol=0, atol=0)
    assert agent.learn(4).metrics["train/skipped_updates"][-1] == 2
    assert optimizer.skipped_in_a_row == 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_under_autocast_the_networks_are_cast_and_gamma_does_not_round(precision):
    agent = tiny(Constant(reward=0.0), precision=precision, temperature={"initial": 0}).learn(20)
    trainer, head = trainer_of(agent), agent.learner.target_critic.head
    head.weight.zero_()
    head.bias.fill_(1)
    terms = trainer.updater(trainer.replay.sample(1)[0], 0, with_terms=True)
    torch.testing.assert_close(terms["backup"].max(), torch.tensor(0.99), rtol=0, atol=1e-7)
    assert not same_weights(
        *(tiny(Sampled(), precision=name).learn(60).learner.critic.state_dict() for name in (precision, "float32"))
    )


def test_target_rules_on_worked_numbers():
    atoms = torch.tensor([[0.0, 8], [1, 3], [5, 7]]).view(1, 3, 1, 1, 2)
    means = atoms.mean(-1)
    assert target_rules.lowest(atoms, means, None).flatten().tolist() == [1, 3]
    assert target_rules.lowest(atoms[..., :1], atoms[..., 0], None).flatten().tolist() == [0]
    assert target_rules.lowest_of_subset(atoms, means, torch.tensor([0.5, 0.9, 0.1]), 2).flatten().tolist() == [0, 8]
    assert target_rules.mean(atoms, means, None).flatten().tolist() == [2, 6]
    assert target_rules.truncated(atoms, means, None, 1).flatten().tolist() == [0, 1, 3]
