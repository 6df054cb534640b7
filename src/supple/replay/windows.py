"""Samples from one ring. Returns, histories and sequences are built here, with no read-back."""

import torch
from torch import Tensor

from supple.config import Config
from supple.data import HISTORY_MASK, PREVIOUS_ACTION, ROWS, Batch, Obs, Random, where_rows
from supple.maths.returns import head_discounts, n_step_return
from supple.replay.hindsight import Hindsight
from supple.replay.ring import Ring

# A draw may land on a row that is no transition, so each sample takes the first of several that does not.
# Moving to a neighbouring row would favour episodes' ends, and bias the value of a chance termination.
CANDIDATES = 4


class Windows:
    def __init__(self, ring: Ring, random: Random, hindsight: Hindsight | None, config: Config) -> None:
        self.ring, self.random, self.hindsight, self.config = ring, random, hindsight, config
        gammas = head_discounts(config.gamma, config.critic.discount_heads, config.critic.hyperbolic_k)
        self.powers = torch.tensor(
            [[gamma**j for gamma in gammas] for j in range(config.n_step + 1)], device=ring.device
        )
        longest = config.history + config.recurrent.burn_in + config.recurrent.length + config.n_step
        self.offsets = torch.arange(longest, device=ring.device)

    def sample(self, size: int) -> Batch:
        """`size` transitions, or with memory that many sequences."""
        row, env = self.draw(size)
        return self.sequences(row, env) if self.config.recurrent.memory else self.transitions(row, env)

    def draw(self, size: int) -> tuple[Tensor, Tensor]:
        """Row numbers and environments of stored transitions."""
        ring = self.ring
        env = ring.draw_envs(self.random, CANDIDATES, size)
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
        if self.hindsight is None:
            outcomes, new_goals = self._outcomes(row, env), None
        else:
            new_goals = self.hindsight.draw_goals(self.ring, row, env, self.random)
            if self.hindsight.draws > 1:
                self.hindsight.redraw_idle(self.ring, row, env, new_goals, self.draw, self.random)
            outcomes = self.hindsight.outcomes(self.ring, row, env, new_goals, *self._outcomes(row, env))
        reward, discount, steps = n_step_return(*outcomes, self.powers)
        action = self.ring.action.index_select(0, self.ring.slot(row, env))
        obs, next_obs = self._observations(row, env), self._observations(row + steps, env)
        if new_goals is not None:
            obs, next_obs = new_goals.shown_in(obs), new_goals.shown_in(next_obs)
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
        reward, discount, steps = n_step_return(*self._outcomes(start + rows, env), self.powers)
        action, reward, discount = (x.flatten(0, 1) for x in (ring.action[slots], reward, discount))
        return Batch(obs | {ROWS: rows}, action, reward, discount, obs | {ROWS: rows + steps}, weight.flatten())

    def _outcomes(self, row: Tensor, env: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[..., n_step] from each row on: the rewards, the terminations, and whether the segment has that step."""
        ring = self.ring
        slots = ring.slot(row[..., None] + self._range(self.config.n_step), env[..., None])
        taken = ring.is_transition.take(slots).cummin(-1).values
        return ring.reward.take(slots), ring.terminated.take(slots), taken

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
        return self.offsets[:count]
