import math

import pytest
import torch
from torch.distributions import Normal

from supple.maths.distributional import project, quantile_huber
from supple.maths.gaussian import log_density, log_tanh_jacobian
from supple.maths.moments import merge_moments
from supple.maths.returns import head_discounts, n_step_return


@pytest.mark.parametrize("mean", [-20.0, 0.3, 20.0])
def test_log_prob_matches_float64_even_at_a_mean_of_20(mean):
    noise, log_std = torch.linspace(-2, 2, 12).view(4, 3), torch.tensor([-1.0, 0.0, 0.5])
    u = mean + log_std.exp() * noise
    exact = (
        Normal(mean, log_std.double().exp()).log_prob(mean + log_std.double().exp() * noise)
        + 2 * u.double().cosh().log()
    )
    ours = log_density(noise, log_std) - log_tanh_jacobian(u)
    torch.testing.assert_close(ours.double(), exact.sum(-1), rtol=1e-6, atol=1e-5)


def test_projection_on_worked_numbers():
    projected = project(torch.tensor([-7.0, 0.25, 1.0]), torch.tensor([0.2, 0.4, 0.4]), -1, 1)
    torch.testing.assert_close(projected, torch.tensor([0.2, 0.3, 0.5]))


@pytest.mark.parametrize(("edge", "atoms"), [(53, 101), (9, 501), (20, 101), (5, 2), (0.3, 51)])
@pytest.mark.parametrize("seed", range(3))
def test_projection_conserves_each_rows_mass_and_inside_the_support_its_mean(edge, atoms, seed):
    torch.manual_seed(seed)
    support = torch.linspace(-edge, edge, atoms)
    masses = (3 * torch.randn(256, atoms)).softmax(-1)
    reward, discount = 2 * edge * torch.randn(256, 1), torch.rand(256, 1)
    reward[:100] = (1 - discount[:100]) * edge * (2 * torch.rand(100, 1) - 1)  # these rows stay inside
    reward[100:104], discount[100:104] = torch.tensor([[edge], [-edge], [0], [0]]), torch.tensor([[0], [0], [0], [1.0]])
    values = reward + discount * support

    projected = project(values, masses, -edge, edge)

    assert projected.min() >= 0
    torch.testing.assert_close(projected.sum(-1), torch.ones(256), rtol=0, atol=1e-5)
    expected = (masses.double() * values.clamp(-edge, edge)).sum(-1)
    assert values[:104].abs().max() <= edge * (1 + 1e-6)
    torch.testing.assert_close((projected.double() * support).sum(-1), expected, rtol=0, atol=1e-5 * edge)


def test_quantile_loss_on_worked_numbers():
    # Levels 1/4 and 3/4. The errors are +0.5 (Huber 0.125) and −2.5 (Huber 2).
    loss = quantile_huber(torch.tensor([0.0, 3.0]), torch.tensor([0.5]))
    assert loss.item() == pytest.approx((0.25 * 0.125 + 0.25 * 2) / 2)


def test_head_discounts_follow_the_hyperbolic_spacing_and_end_at_gamma():
    base = math.sqrt(1 - 0.9**10)
    assert head_discounts(0.9, 2, 0.1) == pytest.approx([(1 - base) ** 0.1, 0.9])
    assert head_discounts(0.99, 1, 0.1) == [0.99]


def test_n_step_return_on_worked_numbers():
    rewards = torch.tensor([[1.0, 2, 4]] * 3)
    taken = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0]]).bool()
    terminated = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 1]]).bool()
    reward, discount, steps = n_step_return(rewards, terminated, taken, 0.5 ** torch.arange(4.0)[:, None])
    assert (reward.flatten().tolist(), discount.flatten().tolist()) == ([3, 2, 1], [0.125, 0, 0.5])
    assert steps.tolist() == [3, 2, 1]


def test_running_moments_equal_those_of_the_used_rows_at_an_offset_of_1000():
    torch.manual_seed(0)
    x, used = 1000 + torch.randn(40, 5, 3), torch.rand(40, 5) < 0.7
    used[0] = False
    state = torch.zeros(3), torch.ones(3), torch.tensor(0)
    for rows, mask in zip(x, used, strict=True):
        state = merge_moments(*state, rows, mask)
    torch.testing.assert_close(state[0], x[used].mean(0))
    torch.testing.assert_close(state[1], x[used].double().var(0, correction=0).float(), rtol=1e-3, atol=0)
