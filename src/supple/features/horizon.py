"""Whether a short horizon suits a task, told from the latest steps that replay holds.

A failure or a goal can lie far ahead of what leads to it, and so can a reward that seldom changes. Without those, a
long horizon in a brief episode adds little but the noise of what happens later.
"""

import torch
from torch import Tensor

from supple.core.replay.buffer import ReplayBuffer

BRIEF = 500  # steps of an episode, at most


def can_tell(buffer: ReplayBuffer) -> bool:
    return int(buffer.newest.max()) > BRIEF


def has_brief_episodes(buffer: ReplayBuffer) -> bool:
    """Whether they all end at a short time limit."""
    is_step = buffer.is_transition[_latest(buffer)]
    if is_step.shape[1] <= BRIEF or buffer.terminated.any():
        return False
    return not is_step.unfold(1, BRIEF + 1, 1).all(2).any()


def has_dense_rewards(buffer: ReplayBuffer) -> bool:
    """Whether most differ from the one before."""
    slots = _latest(buffer)
    is_step = buffer.is_transition[slots]
    changes = buffer.reward[slots].diff()[is_step[:, 1:] & is_step[:, :-1]]
    return 2 * int(changes.count_nonzero()) > len(changes)


def _latest(buffer: ReplayBuffer) -> Tensor:
    """[environment, row]: slots for two brief episodes, of some of the environments that are furthest."""
    newest, envs = buffer.newest.topk(min(buffer.envs, 16))
    count = min(2 * BRIEF, int(newest.max()), buffer.rows - 1)
    return buffer.slot(newest[:, None] - count + torch.arange(count, device=buffer.device), envs[:, None])
