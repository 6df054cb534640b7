"""Soft Actor-Critic's update and its three losses (Haarnoja et al. 2018, "Algorithms and Applications").

Every recipe runs this, eagerly or compiled. Noise and rates come in as tensors, and nothing is read back.
Shapes: K proposed actions, C critics, B rows, H discount heads, Z atoms.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from supple.core.learn.networks import Learner
from supple.core.record import Batch

Terms = dict[str, Tensor]


class Noise(NamedTuple):
    next_action: Tensor  # [B, action], standard normal
    action: Tensor  # [B, action], standard normal
    subset: Tensor | None = None  # [C], uniform: picks the critics of a random-subset target
    target_dropout: Tensor | None = None  # [C, B, hidden units], uniform, for each pass through the critics
    critic_dropout: Tensor | None = None
    actor_dropout: Tensor | None = None
    own: dict[str, Tensor] = {}  # noqa: RUF012 (never changed in place). [B, size], by objective, standard normal


class Rates(NamedTuple):
    critic_lr: Tensor
    temperature_lr: Tensor
    actor_lr: Tensor
    critic_tau: Tensor  # 0 where the target is not due
    actor_tau: Tensor
    average_tau: Tensor  # of the actor that is deployed


def update(learner: Learner, batch: Batch, noise: Noise, rates: Rates, critic_due: bool, actor_due: bool) -> Terms:
    """Critic, temperature, actor, targets. The actor sees the critic and α as just updated."""
    terms: Terms = {}
    batch = learner.prepared(batch)
    if critic_due:
        with learner.autocast():
            loss, terms = critic_loss(learner, batch, noise)
        terms |= learner.step_critic(loss, batch, terms, noise.own, rates.critic_lr)
        if learner.temperature.is_learned:
            loss = temperature_loss(learner, batch, terms["next_entropy"])
            terms |= learner.step_temperature(loss, terms, rates.temperature_lr)
    if actor_due:
        with learner.autocast():
            loss, actor_terms = actor_loss(learner, batch, noise)
        terms |= actor_terms | learner.step_actor(loss, batch, terms | actor_terms, noise.own, rates.actor_lr)
    learner.move_targets(terms, rates.critic_tau, rates.actor_tau, rates.average_tau)
    return {name: term.detach() for name, term in terms.items()}


def critic_loss(learner: Learner, batch: Batch, noise: Noise) -> tuple[Tensor, Terms]:
    """Eq. 5: each critic moves towards r + γ·E_a′[Q̄(s′, a′) − α·log π(a′|s′)]."""
    head, alpha = learner.head, learner.temperature.in_backup()
    with torch.no_grad():
        proposal = learner.backup_actor().propose(batch.next_obs, noise.next_action, smooth=True)
        next_atoms = head.decode(learner.target_critic.at_successors(batch, proposal.action, noise.target_dropout))
        next_atoms = learner.target_rule(next_atoms, head.mean(next_atoms), noise.subset)  # [K, C or 1, B, H, Z]
        entropy_bonus = -alpha * proposal.log_prob[:, None, :, None]  # [K, 1, B, 1]
        soft_reward = learner.reward_scale.factor * batch.reward + batch.discount * entropy_bonus
        target = proposal.expect(head.backup(next_atoms, soft_reward, batch.discount))  # [C or 1, B, H, Z]

    output = learner.critic.at_steps(batch, proposal.action, noise.critic_dropout)  # [C, B, H, Z]
    loss = batch_mean(head.loss(output, target).mean(-1), batch).sum()
    terms = {"q": head.mean(head.decode(output)), "backup": head.mean(target), "next_entropy": proposal.entropy()}
    terms |= {"next_action": proposal.action, "next_weight": proposal.weight}
    return loss, terms | head.metrics(target)


def temperature_loss(learner: Learner, batch: Batch, entropy: Tensor) -> Tensor:
    """Eq. 18, in log α: −log α·(log π + target entropy)."""
    target = learner.temperature.target(learner.open_choices(batch.next_obs))
    return learner.temperature.log_alpha * batch_mean(entropy - target, batch)


def actor_loss(learner: Learner, batch: Batch, noise: Noise) -> tuple[Tensor, Terms]:
    """Eq. 7: E_a[α·log π(a|s) − Q(s, a)]."""
    head, alpha = learner.head, learner.temperature.alpha()
    proposal = learner.actor.propose(batch.obs, noise.action)
    values = head.mean(head.decode(learner.critic(batch.obs, proposal.action, noise.actor_dropout)))  # [K, C, B, H]
    q = learner.actor_reduction(values).mean(-1)  # [K, B]
    loss = batch_mean((proposal.weight * (alpha * proposal.log_prob - q)).sum(0), batch)
    terms = {"policy_action": proposal.action, "policy_weight": proposal.weight, "policy_q": q}
    return loss, terms | {"log_prob": -proposal.entropy(), "std": proposal.std}


def batch_mean(x: Tensor, batch: Batch) -> Tensor:
    """Over the last axis. Padding has no weight."""
    return (x * batch.weight).mean(-1)
