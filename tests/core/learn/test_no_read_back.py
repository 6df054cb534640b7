"""Acting, storing, sampling and updating never make the host wait for a GPU. This shows it without one.

Meta and fake tensors have shapes but no values, so reading one back raises. So does mixing meta and CPU tensors.
"""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import supple
from supple.core.learn.networks import Learner
from supple.features import adaptation
from supple.system import machine
from supple.system.seeds import Random
from supple.system.tensors import leaves
from tests.support import simulators as sim
from tests.support.agents import tiny, trainer_of

MIRROR = {"observations": {"obs": {"index": [1, 0]}}, "action": {"sign": [-1]}}
FAST_SAC = {"recipe": "fast_sac", "symmetry": [MIRROR], "actor": {"delay": 2, "max_grad_norm": 1}}
SETTINGS = {
    "fast_sac": FAST_SAC,
    "fast_sac, fp16's loss scale": FAST_SAC | {"precision": "fp16"},
    "sprint": {"recipe": "sprint"},
    "frugal": {"recipe": "frugal"},
}


class Ended(Exception):
    pass


class EndBeforeLogging(supple.Callback):
    def on_end(self, run, event):
        raise Ended


class NoUploads(TorchFunctionMode):
    """A plain copy from the host waits for the GPU as well."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        index = args[1] if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) else ()
        from_host = (
            function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
            or any(isinstance(part, list) for part in (index if isinstance(index, tuple) else (index,)))
            or any(tensor.is_cpu for tensor in leaves((args, kwargs)))
        )
        assert not from_host, f"{function} takes values from the host"
        return function(*args, **(kwargs or {}))


@pytest.fixture
def meta(monkeypatch):
    """Lets `meta` stand for a GPU. It has no random generator, autocast or compiler of its own."""
    monkeypatch.setattr(
        Random, "__init__", lambda self, seed, name, device: vars(self).update(device=device, generator=None)
    )
    monkeypatch.setattr(torch, "compile", lambda graph, **options: graph)
    monkeypatch.setattr(Learner, "autocast", lambda self: nullcontext())
    monkeypatch.setattr(machine, "_has", lambda device: True)
    monkeypatch.setattr(machine, "_missing_compiler", lambda device: None)
    # Checking a mirror against the bounds reads them, once, as the agent is made.
    monkeypatch.setattr("supple.features.symmetry._check_bounds", lambda *arguments: None)
    # The settings that are `auto` read replay, once, before the first update.
    monkeypatch.setattr(adaptation, "measure", lambda *arguments: adaptation.Measured(4, can_fail=False))


def learn_on_meta(env, **settings):
    """Three vector steps, after three that set everything up."""
    settings |= {"learning_starts": 3, "updates_per_step": 1 / 3, "log_info": ["t"]}
    agent = tiny(env, device="meta", callbacks=[EndBeforeLogging()], **settings)
    for guard in (nullcontext(), NoUploads()):
        with guard, pytest.raises(Ended):
            agent.learn(9)
    return trainer_of(agent)


@pytest.mark.usefixtures("meta")
@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in SETTINGS), ("fast_sac", True)])
def test_the_loop_reads_nothing_back(name, compile):
    trainer = learn_on_meta(sim.TensorEnv("meta"), compile=compile, **SETTINGS[name])
    assert (trainer.clock.now, trainer.updater.count, trainer.updater.is_compiled) == (18, 5, compile)
    assert (trainer.explorer.forward is not trainer.learner.actor) == compile


@pytest.mark.usefixtures("meta")
@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda x: x.sum().item(), "meta"),
        (lambda x: bool(x.any()), "meta"),
        (lambda x: x.cpu(), "meta"),
        (lambda x: x.tolist(), "meta"),
        (lambda x: x[x > 0], "nonzero"),
        (lambda x: torch.ones(3).to(x.device), "host"),
        (lambda x: torch.tensor([1.0], device=x.device), "host"),
        (lambda x: x[:, [0, 1]], "host"),
    ],
)
def test_a_read_back_or_an_upload_would_be_caught(slip, message, monkeypatch):
    observe = Learner.observe
    monkeypatch.setattr(Learner, "observe", lambda self, obs, real: (slip(obs["obs"]), observe(self, obs, real)))
    with pytest.raises((RuntimeError, AssertionError), match=message):
        learn_on_meta(sim.TensorEnv("meta"), normalize_observations=True)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.bmm.default:
            self.types.add(args[0].dtype)
        return operation(*args, **(kwargs or {}))


def update_on_fake_tensors(**settings):
    """Returns the types of the critics' matrix products."""
    trainer = trainer_of(tiny(sim.TensorEnv(), **settings).learn(24))
    with FakeTensorMode(allow_non_fake_inputs=True), Products() as products:
        for batch in trainer.batches(2):
            trainer.updater(batch, trainer.clock.now)
    return products.types


@pytest.mark.parametrize("recipe", [FAST_SAC, {"recipe": "sprint"}], ids=["fast_sac", "sprint"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("muon", [False, True])
def test_an_update_in_half_precision_reads_nothing_back_and_only_muons_products_are_not_cast(
    recipe, precision, dtype, muon
):
    settings = recipe | {"actor.muon": muon, "critic.muon": muon}
    assert update_on_fake_tensors(precision=precision, **settings) == ({dtype, torch.float32} if muon else {dtype})


def test_a_read_back_in_the_update_would_be_caught():
    with pytest.raises(DataDependentOutputException):  # `torch.optim`'s step is skipped by an `if`
        update_on_fake_tensors(critic={"optimizer": "SGD"})
