"""Acting and recording for users who step the environment themselves."""

import torch
from torch import Tensor

from supple.data import Obs, Step, map_tensors
from supple.train.loop import Loop


def act(loop: Loop, obs: Obs, starts: Tensor | None) -> Tensor:
    loop.trainer.action_ahead = None  # that one was for the environment's observation, not for this
    if starts is not None:
        loop.cut(starts)
    if loop.awaits_action and loop.expected is not None:
        loop.trainer.explorer.restart(~_same_rows(obs, loop.expected))
    loop.awaits_action = False
    return loop.trainer.act(obs)


def observe(loop: Loop, obs: Obs, action: Tensor, step: Step) -> None:
    follows = torch.zeros_like(step.real) if loop.expected is None else _same_rows(obs, loop.expected)
    loop.awaits_action = True
    loop.trainer.ring.cut(~follows)
    if (cut := (~follows).cpu().numpy()).any():
        loop.settle_episodes()
        loop.episodes.forget(cut)
    loop.envs.obs, loop.expected, loop.has_unsaved_observations = None, step.successor, True
    loop.trainer.explorer.took(action.to(loop.trainer.device))
    loop.record(obs, action, step)


def _same_rows(obs: Obs, other: Obs) -> Tensor:
    """For each environment, whether `other` agrees in all the groups of `obs`."""
    same = map_tensors(lambda x, y: (x == y.to(x.device)).reshape(len(x), -1).all(1), obs, other)
    return torch.stack(list(same.values())).all(0)
