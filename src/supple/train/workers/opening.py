"""From the settings to a pool of workers, here or on a cluster."""

from dataclasses import replace
from functools import partial
from typing import Any

from supple.config import Config
from supple.errors import CodeError
from supple.spaces import Spaces
from supple.train.workers.cluster import RayLink
from supple.train.workers.messages import Link
from supple.train.workers.pool import Pool
from supple.train.workers.process import ProcessLink


def open_pool(
    env: Any, config: Config, shipped_count: int, known: Spaces | None, trusts_cluster: bool
) -> tuple[Pool, Spaces]:
    """With the spaces of all its environments. Where those are `known`, no worker starts yet."""
    pool = Pool(env, config, shipped_count, partial(_make_link, config, trusts_cluster))
    if known is not None:
        return pool, known
    spaces = pool.open()
    return pool, replace(spaces, num_envs=spaces.num_envs * config.workers)


def _make_link(config: Config, trusts_cluster: bool) -> Link:
    if config.cluster is None:
        return ProcessLink()
    if not trusts_cluster:
        raise CodeError(
            f"The stored run names the cluster {config.cluster}, and a cluster can run code in this process. Pass "
            "`cluster` again (None runs the workers here), or load the run with trust_code=True (--trust-code)."
        )
    return RayLink(config.cluster, config.workers)
