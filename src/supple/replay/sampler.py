"""Batches from the ring. Returns, histories and sequences are built here, with no read-back."""

import torch
from torch import Tensor

from supple.config import Config
from supple.data import HISTORY_MASK, PREVIOUS_ACTION, ROWS, Batch, Obs, Random, leaves, where_rows, with_leaves
from supple.maths.returns import head_discounts, n_step_return
from supple.replay.ring import Ring
from supple.replay.shifts import shift_images
from supple.replay.symmetry import Symmetry
from supple.spaces import Groups

# A draw may land on a row that is no transition, so each sample takes the first of several that does not.
# Moving to a neighbouring row would favour episodes' ends, and bias the value of a chance termination.
CANDIDATES = 4


class Sampler:
    def __init__(self, ring: Ring, groups: Groups, symmetry: Symmetry | None, config: Config) -> None:
        self.ring, self.symmetry, self.config = ring, symmetry, config
        self.images = [group for group in groups if group.kind == "image" and config.images.shift]
        self.random = Random(config.seed, "replay", ring.device)
        gammas = head_discounts(config.gamma, config.critic.discount_heads, config.critic.hyperbolic_k)
        self.powers = torch.tensor(
            [[gamma**j for gamma in gammas] for j in range(config.n_step + 1)], device=ring.device
        )
        self.draws = config.batch_size // (1 + len(config.symmetry))
        if config.recurrent.memory:
            self.draws //= config.recurrent.length

    def sample(self, count: int) -> list[Batch]:
        """`count` fresh batches. They are gathered together, which costs little more than gathering one."""
        row, env = self.draw(count * self.draws)
        joined = self.sequences(row, env) if self.config.recurrent.memory else self.transitions(row, env)
        for group in self.images:
            for obs in (joined.obs, joined.next_obs):
                obs[group.name] = shift_images(obs[group.name], group, self.config.images.shift, self.random)
        weight = joined.weight.view(count, -1)
        joined = joined._replace(weight=(weight / weight.mean(1, keepdim=True).clamp(min=1e-9)).flatten())
        batches = [joined] if count == 1 else _split(joined, count)
        return batches if self.symmetry is None else [self.symmetry.augment(batch) for batch in batches]

    def draw(self, size: int) -> tuple[Tensor, Tensor]:
        """Row numbers and environments of stored transitions."""
        ring = self.ring
        env = self.random.integers(ring.envs, CANDIDATES, size)
        newest = ring.newest.take(env)
        # Once the ring has wrapped, its oldest rows have lost their history.
        stored = torch.where(newest < ring.rows, newest, ring.rows - self.config.history)
        position = self.random.uniform(CANDIDATES, size)
        if self.config.replay.recency:
            position = position ** (1 / (1 + self.config.replay.recency))
        row = newest - stored + (position * stored).long()
        first = ring.is_transition.take(ring.slot(row, env)).max(0, keepdim=True).indices
        return row.gather(0, first)[0], env.gather(0, first)[0]

    def transitions(self, row: Tensor, env: Tensor) -> Batch:
        reward, discount, steps = self._returns(row, env)
        action = self.ring.action.index_select(0, self.ring.slot(row, env))
        obs, next_obs = self._observations(row, env), self._observations(row + steps, env)
        return Batch(obs, action, reward, discount, next_obs, (steps > 0).float())

    def sequences(self, row: Tensor, env: Tensor) -> Batch:
        """From each row on, `length` rows to learn from, after up to `burn_in` rows that warm up the state.

        A sequence starts no earlier than its segment, so all padding lies at the end, where it changes nothing.
        """
        ring, settings = self.ring, self.config.recurrent
        earlier = self._linked(row, env, max(settings.length, settings.burn_in)).sum(-1)
        warm = earlier.clamp(max=settings.burn_in)
        start, env = (row - warm)[:, None], env[:, None]
        times = start + self._range(settings.burn_in + settings.length + self.config.n_step)
        previous = ring.slot(times - 1, env)
        obs = self._gather(ring.slot(times, env))
        obs[PREVIOUS_ACTION] = where_rows(ring.is_transition[previous], ring.action[previous], 0)

        rows = warm[:, None] + self._range(settings.length)
        slots = ring.slot(start + rows, env)
        # Fewer sequences cover a segment's first rows. Their weight makes up for it, so that all rows count alike.
        covering = (earlier[:, None] + 1 + self._range(settings.length)).clamp(max=settings.length)
        weight = ring.is_transition[slots].cummin(1).values / covering
        reward, discount, steps = self._returns(start + rows, env)
        action, reward, discount = (x.flatten(0, 1) for x in (ring.action[slots], reward, discount))
        return Batch(obs | {ROWS: rows}, action, reward, discount, obs | {ROWS: rows + steps}, weight.flatten())

    def _returns(self, row: Tensor, env: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ring = self.ring
        slots = ring.slot(row[..., None] + self._range(self.config.n_step), env[..., None])
        taken = ring.is_transition.take(slots).cummin(-1).values
        return n_step_return(ring.reward.take(slots), ring.terminated.take(slots), taken, self.powers)

    def _observations(self, row: Tensor, env: Tensor) -> Obs:
        history = self.config.history
        if history == 1:
            return self._gather(self.ring.slot(row, env))
        earlier = self._linked(row, env, history - 1).flip(-1)
        mask = torch.cat([earlier, torch.ones_like(earlier[:, :1])], 1)
        frames = self._gather(self.ring.slot(row[:, None] + 1 - history + self._range(history), env[:, None]))
        return {name: where_rows(mask, x, x.new_zeros(())) for name, x in frames.items()} | {HISTORY_MASK: mask}

    def _linked(self, row: Tensor, env: Tensor, count: int) -> Tensor:
        """[row, count]: whether the rows 1, 2, … before each lie in its segment."""
        slots = self.ring.slot(row[:, None] - 1 - self._range(count), env[:, None])
        return self.ring.is_transition.take(slots).cummin(-1).values

    def _gather(self, slots: Tensor) -> Obs:
        flat = slots.flatten()
        return {name: field.index_select(0, flat).unflatten(0, slots.shape) for name, field in self.ring.obs.items()}

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.ring.device)


def _split(joined: Batch, count: int) -> list[Batch]:
    parts = [tensor.chunk(count) for tensor in leaves(joined)]
    return [with_leaves(joined, own) for own in zip(*parts, strict=True)]
