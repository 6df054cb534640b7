"""An adapter around another, for what holds for every kind of environment."""

from collections.abc import Set
from typing import Any

from torch import Tensor

from supple.config import Config
from supple.envs.adapter import Adapter
from supple.envs.step import Step
from supple.spaces import Groups
from supple.system.tensors import Obs


class Around(Adapter):
    """It passes everything on to `inner`. Override what is to differ."""

    def __init__(self, inner: Adapter) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    @property
    def innermost(self) -> Adapter:
        return self.inner.innermost

    def bind(self, groups: Groups, config: Config) -> None:
        self.inner.bind(groups, config)

    def reset(self, seed: int) -> Obs:
        return self.inner.reset(seed)

    def step(self, action: Tensor) -> Step:
        return self.inner.step(action)

    def send(self, action: Tensor) -> None:
        self.inner.send(action)

    def pause(self) -> bool:
        return self.inner.pause()

    def hand_out(self) -> Any:
        return self.inner.hand_out()

    def narrow_info(self, keys: Set[str] | None) -> None:
        self.inner.narrow_info(keys)

    def rest(self, index: int) -> None:
        self.inner.rest(index)

    def close(self) -> None:
        self.inner.close()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def resume(self, state: dict[str, Any], obs: Obs | None) -> bool:
        return self.inner.resume(state, obs)
