"""Sizes that cannot fit are refused at once, with the size and the setting."""

import math
import sys

import numpy as np
import pytest
import torch

from supple import memory
from supple.errors import SettingError
from tests.support.agents import tiny
from tests.support.envs import Sampled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's accounts of memory")


@pytest.fixture
def _two_gigabytes():
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory.in_use()[0] + 2 * 10**9, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("env", ["Pendulum-v1", "envpool:Pendulum-v1"])
def test_a_million_environments_are_refused(env):
    with pytest.raises(SettingError, match=r"`num_envs` is 1,000,000.*65,536"):
        tiny(env, num_envs=1e6)


@pytest.mark.usefixtures("_two_gigabytes")
def test_environments_that_would_not_fit_are_refused_after_a_few():
    made = []

    def heavy():
        made.append(np.ones(5 * 10**6))
        return Sampled()

    with pytest.raises(SettingError, match=r"1,000 environments would take [34]\d\.\d GB.*`num_envs`"):
        tiny(heavy, num_envs=1000)
    assert len(made) < 20


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, math.inf),
        ("0::/", {"memory.max": "500"}, 500),
        ("0::/slurm/job/task", {"slurm/job/memory.max": "300", "slurm/job/task/memory.max": "max"}, 300),
        ("3:cpu:/a\n2:memory:/docker/id", {"memory/memory.limit_in_bytes": "700"}, 700),
    ],
)
def test_a_containers_or_a_jobs_limit_counts(tmp_path, groups, files, limit):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory._group_limit(tmp_path / "own", tmp_path) == limit


def test_what_pytorch_keeps_for_reuse_on_a_gpu_is_room(monkeypatch):
    for name, answer in {"mem_get_info": (1, 16), "memory_reserved": 14, "memory_allocated": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert memory.room_on(torch.device("cuda")) == 13
