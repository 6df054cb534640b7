"""Apple's GPUs have no float64, and lack some operations. PyTorch's own dispatch table says which."""

import re
from importlib.resources import files

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.agents import tiny
from tests.support.envs import Sampled
from tests.support.goals import Line

TABLE = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
ENTRIES = {re.match(r"[\w.]+", entry)[0]: entry for entry in TABLE.split("\n- func: ")[1:]}


def mps_has(name):
    entry = ENTRIES[name]
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return mps_has(delegate[1]) or "MPS" in re.findall(r"\w+", entry)
    return "dispatch:" not in entry or bool(re.search(r"^    [\w, ]*\b(MPS|Composite\w+)\b[\w, ]*:", entry, re.M))


class Lacking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **(kwargs or {})), operation.name().removeprefix("aten::")
        self.found |= set() if mps_has(name) else {name}
        self.found |= {"float64"} if getattr(result, "dtype", None) == torch.float64 else set()
        return result


def test_what_mps_lacks_would_be_caught():
    with Lacking() as lacking:
        torch.ones(2).double().take(torch.tensor([0])).exp()
    assert lacking.found == {"take", "float64"}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *((Sampled, {"recipe": recipe}) for recipe in ("sprint", "frugal", "fast_sac", "tqc", "redq", "droq")),
        (Sampled, {"recipe": "recurrent_sac", "batch_size": 32}),
        (Sampled, {"recipe": "td3", "history": 3, "replay.priority": 0.6}),
        (Line, {"replay.hindsight": 0.8, "replay.hindsight_draws": 2}),
        (lambda: Sampled(action_space=spaces.Discrete(3)), {}),
        (lambda: Sampled(spaces.Box(0, 255, (16, 16, 3), np.uint8)), {}),
        (lambda: Sampled(spaces.Sequence(spaces.Box(-1, 1, (2,), np.float32))), {}),
    ],
)
def test_training_uses_only_operations_that_mps_has(monkeypatch, env, settings):
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    agent = tiny(env, **settings)
    with Lacking() as lacking:
        agent.learn(24).evaluate(1)
    assert agent.metrics["train/n_updates"] == [2]
    assert not lacking.found
    assert torch.float64 not in {tensor.dtype for tensor in [*agent.learner.buffers(), *agent.policy.buffers()]}
