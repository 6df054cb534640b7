"""A tape gives what its function would, bit for bit."""

import copy

import pytest
import torch

from supple import tape
from supple.tape import Tape, twins


def operands(seed):
    """Floats with the awkward values among them, integers of both signs, and flags."""
    generator = torch.Generator().manual_seed(seed)
    x, y = 10 * torch.randn(2, 5, 4, generator=generator)
    x[seed % 5] = torch.tensor([torch.nan, torch.inf, 0.0, 3e38])
    i, j = torch.randint(-(2**26), 2**26, (2, 5, 4), generator=generator)
    return x, y, i, j, torch.rand(5, 4, generator=generator) < 0.7


def arithmetic(x, y, i, j, b):
    mixed = x * i, i / j, b / i, x * b, i + ~b, i * 0.1, x + i[0, 0], i.sum() / 7
    return x + y, x - 0.1, 1 - x, x / 3, y / x, x.square(), x.abs(), i % 7, i % -7, y % 0.3, 1 / x, *mixed


def logic(x, y, i, j, b):
    compared = x < y, x > 0.1, i == j, i > 0, i < 0.5, i.float() == i, i > y, b == 1
    chosen = torch.where(b, x, 0), torch.where(b, i, j), torch.where(b, 0.1, x), torch.where(b[0], i, y)
    return *compared, *chosen, b & (x > 0), b | (x > 0), ~b, ~i, y.long(), b.float()


def reductions(x, y, i, j, b):
    sums = i.sum(-1), b.sum(), b.sum(0, keepdim=True), y.sum(), y.sum(1), i.sum((0, 1)), i.sum(dim=1)
    return *sums, b.any(-1, keepdim=True), b.all(0), i.any(), x.amax(1), *b.max(0), *b.cummin(-1), y.mean(0)


def moves(x, y, i, j, b):
    rows, written = i[:3, 0] % 5, y.clone()
    written.index_copy_(0, rows[:1], x[:1]).index_fill_(0, rows[1:], 2).index_fill_(1, rows[:1] % 4, 3)
    written[0].copy_(i[1])
    written[1, 2] = 5
    picked = x.take(i % 20), x.T.take(i % 20), x.index_select(1, rows % 4), x[rows - 5], x[rows, rows % 4]
    joined = torch.cat([x, i], -1), torch.stack([x, b]), torch.stack([i, j], -1), torch.cat([y, torch.zeros(0)])
    return written.relu_(), *picked, *joined


def other_options(x, y, i, j, b):
    return torch.add(x, y, alpha=0.3), i.div(7, rounding_mode="floor"), x.bfloat16() * 3, x.relu(), x.double() + y


@pytest.mark.parametrize("function", [arithmetic, logic, reductions, moves, other_options])
def test_every_play_equals_pytorch(function):
    own = Tape()
    played = [own.run(function, *operands(seed)) for seed in range(8)]
    for seed, results in enumerate(played):  # afterwards, so that a later play may not have changed an earlier result
        torch.testing.assert_close(results, function(*operands(seed)), rtol=0, atol=0, equal_nan=True)


def test_those_functions_use_every_twin(monkeypatch):
    used = set()
    for name, twin in twins._TWINS.items():

        def spy(*args, name=name, twin=twin, **kwargs):
            call = twin(*args, **kwargs)
            used.add(name)
            return call

        monkeypatch.setitem(twins._TWINS, name, spy)
    for function in (arithmetic, logic, reductions, moves):
        own = Tape()
        for seed in range(2):
            own.run(function, *operands(seed))
    assert used == set(twins._TWINS)


class Counter:
    def __init__(self):
        self.total, self.runs, self.tape = torch.zeros(()), 0, Tape()

    def add(self, x, times=1):
        self.runs += 1
        return self.total.copy_(self.total + times * x.sum())

    def __call__(self, *arguments):
        return float(self.tape.run(self.add, *arguments))


def test_each_call_has_its_effect_once_and_each_form_its_own_recording():
    counter = Counter()
    calls = 4 * [(torch.ones(2),), (torch.ones(3),), (torch.ones(2), 10)]
    assert [counter(*call) for call in calls][-4:] == [75, 77, 80, 100]
    assert counter.runs == 6


def test_large_work_and_ever_new_forms_are_not_kept():
    counter = Counter()
    for size in range(100):
        counter(torch.ones(size))
    assert len(counter.tape.recordings) == tape.MOST_FORMS
    large, made = Tape(), []
    for _ in range(4):
        large.run(lambda: made.append(torch.zeros(2**22)))
    assert len(made) == 4


def test_a_copy_writes_to_its_own_tensors():
    counter = Counter()
    for _ in range(3):
        counter(torch.ones(1))
    twin = copy.deepcopy(counter)
    assert (twin(torch.ones(1)), twin(torch.ones(1)), float(counter.total)) == (4, 5, 3)
