"""A stored policy, with the environment that it was trained in."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from supple.envs.adapter import Adapter
from supple.errors import EnvError
from supple.policy import Policy, load_policy
from supple.settings.tree import from_stored, override
from supple.train.setup import open_for_evaluation


@contextmanager
def policy_in_env(
    path: Path, env: str | None, best: bool, trust_code: bool, **env_kwargs: Any
) -> Iterator[tuple[Policy, Adapter]]:
    policy = load_policy(path, best=best, trust_code=trust_code)
    stored = dict(policy.trained_in)
    if env is not None and env != stored["env"]:
        stored |= {"env": None, "env_kwargs": {}}
    made = from_stored(stored, {} if env is None else {"env": env}, trust_code=trust_code)
    if made.env is None:
        raise EnvError("This policy was trained on an instance, which cannot be made again. Name one with --env.")
    settings = {"env": made.env, "env_kwargs": made.env_kwargs | env_kwargs, "wrappers": made.wrappers}
    with closing(open_for_evaluation(made.env, policy.spaces, override(policy.config, settings))) as envs:
        yield policy, envs
