"""The emitted C against PyTorch."""

import math
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from supple.accel.build import toolchain
from supple.accel.decompose import DECOMPOSITIONS
from supple.accel.ir import Matmul
from supple.accel.lower import LOWERINGS
from supple.accel.optimize import optimize
from supple.accel.program import Program
from supple.accel.trace import trace
from tests.support import programs


def natively(function, *inputs):
    program = Program(trace(function, inputs), toolchain())
    return program.returned(iter(program.run([x.contiguous() for x in inputs], None))), program.left_to_pytorch


@pytest.mark.parametrize("seed", range(60))
def test_a_random_function_and_its_gradient_agree_with_pytorch_on_any_number_of_threads(seed):
    programs.check(seed)


def operands():
    """Floats with the awkward values among them, integers of both signs, and flags."""
    generator = torch.Generator().manual_seed(0)
    x, y = 3 * torch.randn(2, 5, 19, generator=generator)
    x[1, :6] = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 3e38, 1e-40])
    i, j = torch.randint(-(2**40), 2**40, (2, 5, 19), generator=generator)
    return x, y, i, j, torch.rand(5, 19, generator=generator) < 0.7


def arithmetic(x, y, i, j, b):
    mixed = x * i, i / j, b / i, x * b, i + ~b, i * 0.1, x + i[0, 0], i.sum() / 7, b + b, b * b, x.double() + y
    whole = i % 7, i % -7, i // j, i // -3, i * j, -i, i.abs(), i.sign(), i.int() + 1, i.byte() * 3, (y * 9).long()
    compound = torch.addcmul(x, y, y, value=2), torch.addcdiv(x, y, y + 9), torch.add(x, y, alpha=0.3), x.lerp(y, 0.7)
    powers = x**2, x**3, y.abs() ** 0.5, y.abs() ** -0.5, y**-1, y**1, y.abs() ** 0.3, 0.9 ** i.remainder(9).double()
    return x - 0.1, 1 - x, x / 3, y / x, x.abs(), x.sgn(), 1 / x, *mixed, *whole, *compound, *powers


def functions(x, y, i, j, b):
    names = ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "floor", "ceil", "sigmoid")
    plain = [getattr(torch, name)(z) for name in names for z in (x, x.double())]
    return *plain, y.sin(), y.cos(), torch.special.log_ndtr(10 * y), x.hardshrink(1), x.nan_to_num(), x.isinf()


def logic(x, y, i, j, b):
    compared = x < y, x > 0.1, i == j, i >= 0, i <= 0.5, i != j, i > y, b == 1, x.bool(), x.isfinite()
    chosen = torch.where(b, x, 0), torch.where(b, i, j), torch.where(b[0], i, y), x.masked_fill(b, 2), x.clamp(y, y + 1)
    bits = b & (x > 0), b | (x > 0), b ^ (x > 0), ~b, ~i, i & j
    truths = x.logical_and(b), x.logical_or(b), x.logical_xor(b), x.logical_not()
    return *compared, *chosen, *bits, *truths, x.maximum(y), x.minimum(y), i.clamp(min=0)


def reductions(x, y, i, j, b):
    sums = (
        i.sum(-1),
        b.sum(),
        b.sum(0, keepdim=True),
        y.sum(),
        x.sum(1),
        i.sum((0, 1)),
        y.mean(0),
        y[:0].sum(0),
        y.abs().expand(99, 5, 19).sum(),
    )
    extremes = x.amax(1), x.amin(0), i.amax(), x.max(), *b.max(0), *x.min(1), x.argmin(1), x.argmax(0)
    scans = *b.cummin(-1), i.cumsum(0), *x.sort(stable=True), torch.bucketize(x, y[0].sort().values, right=True)
    return *sums, *extremes, *scans, b.any(-1, keepdim=True), b.all(0), i.any(), y @ y[0], y[0] @ y[1]


def moves(x, y, i, j, b):
    rows, written = i[:3, 0] % 5, y.clone()
    written.index_copy_(0, rows[:1], x[:1]).index_fill_(0, rows[1:], 2).index_fill_(1, rows[:1] % 4, 3)
    written[0].copy_(i[1])
    written[1, 2] = 5
    written[2, :3].zero_()
    picked = x.take(i % 20), x.T.take(i % 20), x.index_select(1, rows), x[rows - 5], x[:, rows], x.flip(0, 1)
    made = torch.eye(3), torch.arange(2, 11, 3), torch.zeros(2), torch.ones(2), torch.full((2,), 7), torch.tensor([1.5])
    like = torch.ones_like(b), torch.zeros_like(i), x.new_ones(2), x.new_zeros(2), x.new_full((2,), -math.inf)
    return written.relu_(), *picked, *made, *like, torch.stack([i, j], -1), x.scatter(1, i[:, :1] % 19, 1.0)


@torch.enable_grad()
def layers(x, y, i, j, b):
    y = (y / 3).requires_grad_()
    names = ("relu", "silu", "elu", "tanh", "gelu", "leaky_relu", "mish", "sigmoid", "softplus", "hardtanh")
    values = [getattr(functional, name)(y) for name in names]
    values += [y.softmax(1), y.log_softmax(0), functional.layer_norm(y, (19,), y[0], y[1]), y[:, 2:9:3]]
    values += [torch.addmm(y[0, :5], y, y.T), torch.baddbmm(y[None, :1, :5], y[None], y.T[None]), y.gather(1, i % 19)]
    values.append(functional.conv1d(y[None], y[:3, :10].reshape(3, 5, 2), y[0, :3], 2, 1) / 4)
    values.append(functional.embedding(i[:2, :3] % 5, y, padding_idx=1))
    return *values, *(torch.autograd.grad((value / 4).sin().sum(), y)[0] for value in values)


TABLES = [arithmetic, functions, logic, reductions, moves, layers]


@pytest.mark.parametrize("function", TABLES)
def test_each_operation_runs_in_c_and_agrees_with_pytorch(function):
    got, left_to_pytorch = natively(function, *operands())
    torch.testing.assert_close(got, function(*operands()), rtol=1e-5, atol=1e-5, equal_nan=True)
    assert not left_to_pytorch


def test_those_functions_use_every_known_operation(monkeypatch):
    used = set()
    for name, lowering in LOWERINGS.items():
        monkeypatch.setitem(LOWERINGS, name, lambda *given, name=name, own=lowering: used.add(name) or own(*given))
    monkeypatch.setattr("supple.accel.trace._decomposition", spied_on(used))
    for function in TABLES:
        trace(function, operands())
    trace(nn.BatchNorm1d(19), operands()[1:2])
    assert {*LOWERINGS, *DECOMPOSITIONS} - used == set()


def spied_on(used):
    from supple.accel.trace import _decomposition

    return lambda operation: used.add(operation.overloadpacket.__name__) or _decomposition(operation)


def test_long_sums_and_functions_of_integers_and_flags_are_as_in_pytorch():
    def function(x, i, b):
        return x.sum(), x.mean(), x.view(-1, 2).sum(0), torch.special.log_ndtr(i), functional.hardtanh(i), b.isinf()

    inputs = torch.full((10**6,), 0.1), torch.arange(-3, 4), torch.tensor([True, False])
    torch.testing.assert_close(natively(function, *inputs)[0], function(*inputs))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_a_convolution_and_its_gradients_run_in_c_and_agree_with_pytorch(seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    axes, inputs, outputs = pick.choice((1, 2, 2, 2, 3)), pick.choice((1, 3, 8)), pick.choice((1, 5, 16))
    taps, stride, padding = ([pick.randint(*ends) for _ in range(axes)] for ends in ((1, 4), (1, 3), (0, 2)))
    shapes = (pick.choice((1, 6)), inputs, *(pick.randint(4, 9) for _ in taps)), (outputs, inputs, *taps), (outputs,)

    @torch.enable_grad()
    def function(*given):
        given = [x.detach().requires_grad_() for x in given]
        y = getattr(functional, f"conv{axes}d")(*given, stride, padding)
        return y.detach(), *torch.autograd.grad((y / 8).sin().sum(), given)

    given = [torch.randn(shape, generator=generator) for shape in shapes]
    got, left_to_pytorch = natively(function, *given)
    torch.testing.assert_close(got, function(*given), rtol=1e-4, atol=1e-4)
    assert not left_to_pytorch


@pytest.mark.parametrize(("rows", "inner", "columns"), [(21, 64, 64), (300, 192, 128), (128, 512, 64)])
def test_skipping_zeros_changes_no_bit_of_a_product(rows, inner, columns):
    def products(a, a_turned, b, b_turned):
        return torch.stack([a @ b, a_turned.T @ b, a @ b_turned.T])

    def of(a, b):
        return natively(products, a, a.T.contiguous(), b, b.T.contiguous())[0]

    a, b = torch.randn(rows, inner).relu(), torch.randn(inner, columns)
    among_dense_rows = torch.cat([a[:, None], torch.randn(rows, 3, inner)], 1).flatten(0, 1)
    assert torch.equal(of(a, b), of(among_dense_rows, b)[:, ::4])
    b[-1, -1], a[0, 0] = math.inf, math.nan
    torch.testing.assert_close(of(a, b), (a @ b).expand(3, -1, -1), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_product_computes_only_the_columns_that_are_read():
    def function(a, b):
        return (a @ b).sum(0)[:, 30:35].tanh()

    given = torch.randn(2, 9, 7), torch.randn(2, 7, 40)
    steps = optimize(trace(function, given).statements)
    assert [step.sizes for step in steps if isinstance(step, Matmul)] == [(2, 9, 7, 5)]
    torch.testing.assert_close(natively(function, *given)[0], function(*given))


def test_an_unknown_operation_stays_with_pytorch_and_the_rest_does_not():
    layer, x = nn.Conv2d(2, 4, 3, groups=2), torch.randn(2, 2, 5, 5)

    def function(x):
        return (layer(x).relu().bfloat16() * 3).float().sum(1), x.atan()

    got, left_to_pytorch = natively(function, x)
    torch.testing.assert_close(got, function(x))
    assert [operation.overloadpacket.__name__ for operation in left_to_pytorch] == [
        *("convolution", "_to_copy", "mul", "_to_copy", "atan")
    ]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
def test_vector_maths_is_within_four_units_in_the_last_place(name):
    x = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)  # all over the range, NaN and subnormals too
    x = x[x.isnan() | (x > -87)] if name == "sigmoid" else x  # below, the result is subnormal, and becomes zero
    got, right = natively(getattr(torch, name), x)[0], getattr(torch, name)(x.double()).float()
    assert torch.equal(got.isnan(), right.isnan())
    assert (got.view(torch.int32).long() - right.view(torch.int32))[~right.isnan() & (got != right)].abs().max() <= 4


@pytest.mark.parametrize("index", [-1, 3, 2**62])
def test_an_index_from_data_cannot_leave_its_buffer(index):
    guarded = torch.zeros(9)
    inside = guarded[3:6]

    def function(index):
        inside.scatter_(0, index, 1.0)
        return inside.gather(0, index)

    program = Program(trace(function, (torch.tensor([0]),)), toolchain())
    assert program.run([torch.tensor([index])], None)[0].tolist() == [1]
    assert guarded.sum() == inside.sum() == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs GCC")
def test_the_c_is_clean_under_the_sanitizers(tmp_path):
    runtime = subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    variables = {
        "CC": "gcc -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "SUPPLE_CACHE_DIR": str(tmp_path),
    }
    files = ["tests/accel/test_emitter.py", "tests/accel/test_tiles.py", "tests/core/learn/test_compiled.py"]
    tests = [*files, "-k", "agree or leave or product"]
    subprocess.run([sys.executable, "-m", "pytest", "-qx", *tests], env=os.environ | variables, check=True)
