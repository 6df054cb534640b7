"""Mistakes that show in small regressions of what follows a step on what came before it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from supple.diagnose.experience import Experience
from supple.diagnose.findings import Finding, Severity, finding, listed

FEWEST_STEPS, MOST_ENTRIES = 1000, 64
LAGS = (0, 1, 2, 4, 8, 16, 32, 64)  # the edges of windows into the past, for dead times and slow plants
SIGNIFICANT, BLOCK = 4.0, 40  # standard errors; steps
TERMS, FOLDS, MOST_SUSPECTS = 16, 4, 3
UNEXPLAINED, LEFT_BY_THE_PAST = 0.15, 0.1  # shares of the variance, and of that share
FEW_ENTRIES = 12  # among more, a reward or a few entries may be too intricate for the model though nothing is hidden


def can_model(seen: Experience) -> bool:
    return seen.columns.are_vectors and len(seen) >= FEWEST_STEPS and 0 < seen.varies.sum() <= MOST_ENTRIES


def idle_actions(seen: Experience, parts: Mapping[str, slice]) -> tuple[list[str], bool]:
    """The parts of the action that tell nothing of the next observation beyond what the past observations do.

    Also, whether they tell of the reward. Whatever the model misses passes for an effect, and so raises no alarm.
    """
    obs, next_obs = _tensor(seen.obs[:, seen.varies]), _tensor(seen.next_obs[:, seen.varies])
    past = [obs - _earlier(seen, obs, lag) for lag in (1, 4)]
    known = _standard(torch.cat([obs, *past], 1))
    inverse = torch.linalg.inv((known.T @ known).double() + 1e-3 * torch.eye(known.shape[1])).float()

    def surprise(x: Tensor) -> Tensor:
        x = x - x.mean(0)
        return x - known @ (inverse @ (known.T @ x))

    outcomes = surprise(_standard(torch.cat([next_obs - obs, _tensor(seen.reward)[:, None]], 1)))

    def moves(causes: Tensor) -> Tensor:
        """For each outcome, a score test over blocks of steps, since neighbours share what the model misses."""
        blocks = [x[: len(x) // BLOCK * BLOCK].unflatten(0, (-1, BLOCK)) for x in (surprise(causes), outcomes)]
        scores = blocks[0].mT @ blocks[1]
        return (scores.sum(0).square() > SIGNIFICANT**2 * len(scores) * scores.var(0)).any(0)

    idle, pays = [], False
    for name, part in parts.items():
        action = _tensor(seen.action[:, part])
        if surprise(action).std(0).max() < 0.1 or moves(action)[:-1].any():  # too tame to tell, or plainly at work
            continue
        action = action - action.mean(0)
        through_state = (action[:, :, None] * known[:, None, : obs.shape[1]]).flatten(1)
        moved = moves(torch.cat([*_windows(seen, action), action.square(), through_state], 1))
        if not moved[:-1].any():
            idle.append(name)
            pays |= bool(moved[-1])
    return idle, pays


def no_effect(seen: Experience, idle: Sequence[str], severity: Severity, pays: bool, evidence: str) -> Finding:
    """In a bandit, actions change only the reward, and one observation has nothing to do with the last."""
    change = (seen.next_obs - seen.obs).var(0)
    is_bandit = pays and (seen.age.max() == 0 or bool((change >= seen.obs.var(0)).all()))
    return finding(
        "action_has_no_effect",
        "note" if is_bandit else severity,
        f"The observation does not respond to {listed(idle)}{', though the reward does' * pays}: {evidence}.",
        "Check that `step` applies it, in the units of `action_space`, and that a sensor shows its effect.",
    )


def action_has_no_effect(seen: Experience, parts: Mapping[str, slice]) -> Iterator[Finding]:
    idle, pays = idle_actions(seen, parts)
    if idle:
        evidence = f"in {len(seen):,} steps, no effect stood out of the noise, at delays of up to {LAGS[-1]} steps"
        yield no_effect(seen, idle, "warning", pays, evidence)


def hidden_state(seen: Experience) -> Iterator[Finding]:
    """Something is hidden where the past explains what no model of one step can. Sensor noise lets it explain half."""
    used = torch.from_numpy(seen.age >= 2)
    if used.sum() < FEWEST_STEPS or np.unique(seen.segment[seen.age >= 2]).size < 4 * FOLDS:
        return
    obs, next_obs = _tensor(seen.obs[:, seen.varies]), _tensor(seen.next_obs[:, seen.varies])
    action, change = _tensor(seen.action), _standard(next_obs - obs).clamp(-4, 4)
    names = [f"the change in {seen.columns.names[index]}" for index in np.flatnonzero(seen.varies)]
    questions = [(names, change, obs, [action], [_earlier(seen, x, lag) for x in (action, change) for lag in (1, 2)])]
    is_dense = np.unique(seen.reward, return_counts=True)[1].max() < len(seen) / 2
    if is_dense and obs.shape[1] <= FEW_ENTRIES:
        reward = _ranks(seen.reward)[:, None]
        questions.append((["the reward"], reward, next_obs, [action, change], [_earlier(seen, reward, 1)]))
    folds = torch.from_numpy(seen.segment % FOLDS)[used]
    for names, targets, state, others, past in questions:
        inputs = _standard(torch.cat([state, *others], 1)[used]).clamp(-4, 4)
        y, earlier = _standard(targets[used]), _standard(torch.cat(past, 1)[used])
        shares = _unexplained(inputs, earlier, y, folds)
        suspects = _is_hidden(shares).nonzero()[:, 0].tolist()
        if not suspects or (len(names) > FEW_ENTRIES and len(suspects) < len(names) / 2):
            continue
        for index in sorted(suspects, key=lambda index: -float(shares[0, index]))[:MOST_SUSPECTS]:
            terms = _best_terms(inputs, state[used], y[:, index])
            curved = _unexplained(torch.cat([inputs, terms], 1), earlier, y[:, index, None], folds)[:, 0]
            if _is_hidden(best := curved.minimum(shares[:, index])):
                yield _hidden(names[index], *best.clamp(0, 1).tolist())
                return


def _hidden(name: str, now: float, with_past: float) -> Finding:
    return finding(
        "hidden_state",
        "warning",
        f"The observation and the action leave {now:.0%} of {name} unexplained, and with the steps before them only "
        f"{with_past:.0%}. So something matters that the agent cannot see.",
        "Add it to the observation: a set point or goal, a velocity, or actions that are still on their way. "
        "For a velocity, `history=4` also serves.",
    )


def _is_hidden(shares: Tensor) -> Tensor:
    return (shares[0] > UNEXPLAINED) & (shares[1] < shares[0] * (shares[0] / 3).clamp(max=LEFT_BY_THE_PAST))


def _unexplained(inputs: Tensor, past: Tensor, targets: Tensor, folds: Tensor) -> Tensor:
    """[without and with `past`, target]: the share that a linear model misses, on segments that it has not seen."""
    table = torch.cat([torch.ones_like(inputs[:, :1]), inputs, past, targets], 1)
    held_out = torch.stack([(rows := table[folds == fold]).T @ rows for fold in range(FOLDS)]).double()
    fitted, y = held_out.sum(0) - held_out, slice(-targets.shape[1], None)

    def error(size: int) -> Tensor:
        weights = torch.linalg.solve(fitted[:, :size, :size] + torch.eye(size), fitted[:, :size, y])
        explained = (weights * (2 * held_out[:, :size, y] - held_out[:, :size, :size] @ weights)).sum(1)
        return (held_out[:, y, y].diagonal(0, 1, 2) - explained).sum(0) / len(table)

    return torch.stack([error(1 + inputs.shape[1]), error(1 + inputs.shape[1] + past.shape[1])])


def _best_terms(inputs: Tensor, state: Tensor, target: Tensor) -> Tensor:
    """Products of inputs, their sizes and the gaps between entries, chosen one by one as in Friedman's MARS."""
    paired = state.shape[1] if state.shape[1] <= FEW_ENTRIES else 0
    pairs = torch.triu_indices(paired, paired, 1)
    factors = torch.cat([inputs, _standard(torch.cat([inputs, state[:, pairs[0]] - state[:, pairs[1]]], 1).abs())], 1)
    terms = torch.cat([torch.ones_like(inputs[:, :1]), inputs], 1)
    sizes = terms.square().T @ factors.square()
    basis = torch.linalg.qr(terms)[0]
    left = target - basis @ (basis.T @ target)
    for _ in range(TERMS):
        gains = ((terms * left[:, None]).T @ factors).square() / sizes.clamp(min=1e-9)
        parent, factor = divmod(int(gains.argmax()), factors.shape[1])
        new = _standard(terms[:, parent, None] * factors[:, factor, None]).clamp(-6, 6)
        direction = torch.nn.functional.normalize(new - basis @ (basis.T @ new), dim=0)
        left = left - direction @ (direction.T @ left)
        terms, basis = torch.cat([terms, new], 1), torch.cat([basis, direction], 1)
        sizes = torch.cat([sizes, new.square().T @ factors.square()])
        if left.square().mean() < UNEXPLAINED / 4:
            break
    return terms[:, 1 + inputs.shape[1] :]


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, np.float32))


def _standard(x: Tensor) -> Tensor:
    x = x - x.mean(0)
    return x / x.square().mean(0).sqrt().clamp(min=1e-18)


def _ranks(values: np.ndarray) -> Tensor:
    """A reward that is steep in a distance is smooth in its ranks."""
    return _standard(_tensor(np.searchsorted(np.sort(values), values)))


def _earlier(seen: Experience, x: Tensor, lag: int) -> Tensor:
    """Or the segment's first, where it is too young."""
    return x[torch.from_numpy(np.arange(len(seen)) - np.minimum(seen.age, lag))]


def _windows(seen: Experience, x: Tensor) -> list[Tensor]:
    """The sums of `x` between each two `LAGS`, within the segment."""
    sums, after = torch.cat([torch.zeros_like(x[:1]), x.cumsum(0)]), np.arange(1, len(seen) + 1)
    ends = [sums[torch.from_numpy(after - np.minimum(seen.age + 1, lag))] for lag in LAGS]
    return [near - far for near, far in pairwise(ends)]
