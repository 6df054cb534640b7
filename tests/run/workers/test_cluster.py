"""A real Ray cluster, with no route out. Its processes have a PID namespace of their own, and so end with the test."""

import os
import secrets
import shlex
import subprocess
import sys

import pytest

from tests.support.cluster import HOSTS
from tests.support.durability import ROOT

UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def isolated(script):
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    variables |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(ROOT), "PATH": f"{os.environ['PATH']}:/usr/sbin"}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    command = [*UNSHARE, "sh", "-ec", HOSTS + script]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600, check=False)


@pytest.mark.slow
def test_collectors_on_another_host_learn_pendulum_and_are_replaced_when_lost():
    try:
        isolated("true").check_returncode()
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}")
    result = isolated(f"{shlex.quote(sys.executable)} -m tests.support.cluster")
    assert result.returncode == 0, result.stdout + result.stderr
    print(next(line for line in result.stdout.splitlines() if line.startswith("Learned")))
