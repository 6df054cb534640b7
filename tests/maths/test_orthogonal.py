import pytest
import torch

from supple.maths.orthogonal import orthogonalized

EPS = 1e-8


def with_singular_values(values, rows):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, len(values))).Q for size in (rows, len(values)))
    return left * values @ right.T, left, right


@pytest.mark.parametrize("size", [1e-5, 1.0, 1e15])
def test_singular_values_a_hundredfold_apart_end_within_twofold_in_any_units(size):
    matrix, left, right = with_singular_values(size * torch.logspace(0, -2, 16), rows=40)
    result = orthogonalized(matrix, EPS)
    values = (left.T @ result @ right).diagonal()
    torch.testing.assert_close(result, left * values @ right.T, rtol=0, atol=0.02)
    assert 0 < values.max() < 2 * values.min()
    assert result.square().mean() == pytest.approx(1, abs=0.01)


def test_the_direction_is_that_of_pytorchs_muon():
    matrix, weight = with_singular_values(torch.logspace(0, -2.5, 16), rows=40)[0], torch.zeros(40, 16)
    weight.grad = matrix
    torch.optim.Muon([weight], ns_steps=4, weight_decay=0).step()  # in bfloat16
    assert torch.cosine_similarity(orthogonalized(matrix, EPS).flatten(), -weight.flatten(), 0) > 0.99
    assert torch.cosine_similarity(matrix.flatten(), -weight.flatten(), 0) < 0.7


@pytest.mark.parametrize(("columns", "group"), [(48, 16), (50, 10), (17, 1), (5, 5)])
def test_members_and_groups_of_columns_are_treated_apart(columns, group):
    torch.manual_seed(0)
    matrices = torch.randn(2, 20, columns) * torch.logspace(0, 3, columns)
    apart = [torch.cat([orthogonalized(part, EPS) for part in own.split(group, 1)], 1) for own in matrices]
    torch.testing.assert_close(orthogonalized(matrices, EPS), torch.stack(apart), rtol=0, atol=1e-3)


def test_a_group_with_next_to_no_gradient_stays_small_and_one_of_low_rank_keeps_its_direction():
    assert not orthogonalized(torch.zeros(3, 16), EPS).any()
    assert orthogonalized(torch.full((3, 16), 1e-20), EPS).abs().max() < 1e-6
    torch.testing.assert_close(orthogonalized(torch.full((3, 16), 7.0), EPS), torch.ones(3, 16), rtol=0, atol=1e-2)
