"""Environments that the learner's own process steps."""

from typing import Any

import torch
from torch import Tensor

from supple.config import Config
from supple.core.collect.exploration import Explorer
from supple.core.collect.source import WORKERS_ARE_CUT, Clock, Demand, Source
from supple.core.record import Arrival
from supple.envs.adapter import Adapter
from supple.envs.info import keys_read
from supple.errors import warn
from supple.system.seeds import derive_seed
from supple.system.tensors import Obs


class Local(Source):
    def __init__(self, envs: Adapter, explorer: Explorer, clock: Clock, config: Config, seed: int) -> None:
        self.envs, self.explorer, self.clock, self.config, self.seed = envs, explorer, clock, config, seed
        self.env, self.random_steps = envs.env, config.random_steps or 0
        self.obs: Obs | None = None  # None where the environments have to be reset
        self.is_paused = False

    def start(self, demand: Demand) -> None:
        self.envs.narrow_info(None if demand.whole_info else keys_read(self.config.log_info))
        self._take_up_episodes()

    def calm_down(self, sigma: float) -> None:
        self.random_steps = 0
        self.explorer.calm_down(sigma)

    def collect(self) -> Arrival:
        return self.step(*self.act())

    def act(self, planned: Tensor | None = None) -> tuple[Obs, Tensor, Tensor, Tensor | None]:
        """The first half of `collect`. It gives the arguments of `step`."""
        obs, cut, self.obs = self.obs, None, None  # if anything raises from here on, the next step resets
        self.is_paused = False
        if obs is None:
            cut, planned = torch.ones(self.envs.spaces.num_envs, dtype=torch.bool), None
            self.explorer.restart(cut)
            obs = self.envs.reset(derive_seed(self.seed, "environment", self.clock.now))
        if planned is None:
            action, executed = self.explorer.act(obs, self.clock.now < self.random_steps)
        else:
            action, executed = planned, self.explorer.actions.to_env(planned)
        if self.is_paused:  # while the explorer's code was built
            return self.act()
        if executed.is_cpu and self.envs.device is None:
            return obs, action, executed, cut
        # Moved now, or the copy to the host would wait for the updates that `overlap` queues on a GPU.
        return obs, action, executed.to(self.envs.device or "cpu"), cut

    def hand_out(self) -> Any:
        return None if self.env is None else self.envs.hand_out()

    def step(self, obs: Obs, action: Tensor, executed: Tensor, cut: Tensor | None) -> Arrival:
        step = self.envs.step(executed)
        self.obs = step.obs
        return Arrival.of(obs, action, step, cut)

    def plan(self) -> Tensor | None:
        """The next action, for a later `act`."""
        return None if self.obs is None else self.explorer.act(self.obs, self.clock.now < self.random_steps)[0].clone()

    def lend(self) -> None:
        """Someone else will step the environments."""
        self._take_up_episodes()
        self.interrupt()

    def pause(self) -> None:
        try:
            has_ended = self.envs.pause()
        except BaseException:
            self.interrupt()
            raise
        if has_ended:
            self.is_paused = True
            self.interrupt()

    def interrupt(self) -> None:
        super().interrupt()
        self.obs = None

    def _take_up_episodes(self) -> None:
        if self.stored is None:
            return
        state, obs = self.stored["state"], self.stored["obs"]
        self.obs = obs if self.envs.resume(state.get("workers", [state])[0] or {}, obs) else None
        self.stored = None
        if state.get("has_stepped"):
            warn(WORKERS_ARE_CUT)
        elif obs is not None and self.obs is None:
            reason = "did not repeat the same steps" if self.config.resume_episodes else "cannot be put back as it was"
            warn(f"The environment {reason}, so its unfinished episodes are cut and it is reset. Nothing else is lost.")

    def take_metrics(self) -> dict[str, float]:
        return self.explorer.metrics()

    def state_dict(self) -> dict[str, Any] | None:
        if self.stored is not None or self.env is None:
            return self.stored
        return {"state": self.envs.state_dict(), "obs": self.obs}

    def close(self) -> None:
        super().close()
        self.env = None
        self.envs.close()
