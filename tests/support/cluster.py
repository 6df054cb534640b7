"""Two Ray hosts on one cable: the learner's, which has no CPU to give, and the collectors'.

Ray picks its own addresses and may call out, so this runs only inside the namespaces that `test_cluster.py` makes.
"""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

import supple
from supple.errors import ClusterError

HEAD, COLLECTOR = "10.77.0.1", "10.77.0.2"
CLUSTER = f"{HEAD}:6379"
HOSTS = f"""
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
ip netns add collector
ip link add name near type veth peer name far netns collector
ip address add {HEAD}/24 dev near
ip -n collector address add {COLLECTOR}/24 dev far
ip link set dev near up
ip link set dev lo up
ip -n collector link set dev far up
ip -n collector link set dev lo up
"""


def start_ray():
    assert {name for _, name in socket.if_nameindex()} == {"lo", "near"}, "this is not the test's own network"
    assert "default" not in subprocess.check_output(["ip", "route"], text=True)
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", "--num-gpus=0"]
    ray.append("--object-store-memory=100000000")
    head = ["--head", f"--node-ip-address={HEAD}", "--num-cpus=0", "--include-dashboard=false", "--temp-dir=/run/ray"]
    subprocess.run([*ray, *head], check=True)
    node = [f"--address={CLUSTER}", f"--node-ip-address={COLLECTOR}", "--num-cpus=2"]
    subprocess.run(["ip", "netns", "exec", "collector", *ray, *node], check=True)


class Announced(gymnasium.Wrapper):
    """Notes each process that steps it on the collectors' host."""

    def reset(self, **options):
        if "far" in dict(map(reversed, socket.if_nameindex())):
            Path(f"/run/collector-{os.getpid()}").touch()
        return super().reset(**options)


def collectors():
    return {int(path.name.partition("-")[2]) for path in Path("/run").glob("collector-*")}


def main():
    start_ray()
    with pytest.raises(ClusterError, match="cannot be reached"):
        supple.Agent("Pendulum-v1", workers=1, cluster=f"{HEAD}:1")
    settings = {"num_envs": 2, "threads": 1, "eval_every": 2000, "eval_episodes": 10}
    with supple.Agent(
        "Pendulum-v1", workers=2, cluster=CLUSTER, wrappers=[Announced], stop_at_return=-300, **settings
    ) as agent:
        agent.learn(2000)
        lost = collectors()
        assert len(lost) == 2
        for pid in lost:
            os.kill(pid, signal.SIGKILL)
        with pytest.warns(supple.SuppleWarning, match=r"died.*replaced"):
            agent.learn(40_000)
        assert agent.metrics["workers/restarts"][-1] == 2
        assert collectors() > lost
        assert agent.policy.score >= -300
        print(f"Learned: {agent.policy.score:.0f} after {agent.step_count} steps, fresh {agent.evaluate(20)}")


if __name__ == "__main__":
    main()
