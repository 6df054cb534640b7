"""From a loss to new weights: reduce, unscale, check, clip, apply."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from supple.config import Network
from supple.errors import SettingError, suggest
from supple.maths.orthogonal import orthogonalized
from supple.system.distributed import ALONE

Weights = Mapping[str, Tensor]
LOSS_SCALE, LOSS_SCALE_GROWS_AFTER = 2.0**16, 2000  # as in `torch.amp.GradScaler`
# A dead unit's moments decay into subnormal floats and stay there, and Intel's processors are slow on those.
NEGLIGIBLE_MOMENT = 1e-35
MUON_STEP = 0.25  # in learning rates: about as far as Adam moves a weight on noisy gradients


class Optimizer(nn.Module):
    """A step whose loss or gradient is not finite changes nothing, and is counted.

    `lr_factors` scales the learning rate of the weights that it names. A weight that has been frozen since the
    optimiser was made stays as it is, and so do its moments.
    """

    skipped: Tensor
    skipped_in_a_row: Tensor
    loss_scale: Tensor
    good_in_a_row: Tensor

    def __init__(self, weights: Weights, settings: Network, lr_factors: Mapping[str, float], scale_loss: bool) -> None:
        super().__init__()
        self.settings, self.scale_loss, self.ranks = settings, scale_loss, ALONE
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.lr_factors = [lr_factors.get(name, 1.0) for name in weights]
        for counter in ("skipped", "skipped_in_a_row", "good_in_a_row"):
            self.register_buffer(counter, torch.zeros((), dtype=torch.int64))
        self.register_buffer("loss_scale", torch.tensor(LOSS_SCALE))

    def forward(self, loss: Tensor, weights: Weights, lr: Tensor) -> tuple[Tensor, Tensor]:
        """Whether the step was taken, and the gradient's norm before clipping."""
        return self.step_with(self.gradients(loss, weights), loss, weights, lr)

    def gradients(self, loss: Tensor, weights: Weights, *, is_shared: bool = False) -> tuple[Tensor, ...]:
        """Where the loss `is_shared`, another optimiser still has to take its own, before any weight moves."""
        scaled = loss * self.loss_scale if self.scale_loss else loss
        live = {name: weight for name, weight in weights.items() if weight.requires_grad and loss.requires_grad}
        found = live and torch.autograd.grad(scaled, [*live.values()], retain_graph=is_shared, materialize_grads=True)
        by_name: dict[str, Any] = dict(zip(live, found, strict=True))
        return tuple(by_name[name] if name in live else torch.zeros_like(weight) for name, weight in weights.items())

    def step_with(
        self, gradients: tuple[Tensor, ...], loss: Tensor, weights: Weights, lr: Tensor
    ) -> tuple[Tensor, Tensor]:
        tensors = list(weights.values())
        with torch.no_grad():
            gradient, loss = self._reduced([part.reshape(-1) for part in gradients], loss)
            if self.scale_loss:
                gradient = gradient / self.loss_scale
            squared_norm = gradient.square().sum()
            norm, ok = squared_norm.sqrt(), (squared_norm + loss).isfinite()
            if self.settings.max_grad_norm is not None:
                gradient = gradient * (self.settings.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            self.apply_gradient(gradient, tensors, lr, ok)
            self._count(ok)
        return ok, norm

    def _reduced(self, parts: list[Tensor], loss: Tensor) -> tuple[Tensor, Tensor]:
        """The ranks' mean gradient and loss. The loss rides along, so that all ranks take or skip the step alike."""
        if self.ranks.size == 1:
            return torch.cat(parts), loss
        flat = self.ranks.average(torch.cat([*parts, loss.reshape(1).to(parts[0].dtype)]))
        return flat[:-1], flat[-1]

    def _count(self, ok: Tensor) -> None:
        self.skipped.add_(~ok)
        self.skipped_in_a_row.copy_((self.skipped_in_a_row + 1) * ~ok)
        if self.scale_loss:
            grows = self.good_in_a_row + 1 >= LOSS_SCALE_GROWS_AFTER
            self.good_in_a_row.copy_((self.good_in_a_row + 1) * (ok & ~grows))
            self.loss_scale.copy_((self.loss_scale * torch.where(ok, 1.0 + grows, 0.5)).clamp(2.0**-14, 2.0**40))

    def by_weight(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def apply_gradient(self, gradient: Tensor, weights: list[Tensor], lr: Tensor, ok: Tensor) -> None:
        raise NotImplementedError

    def moments(self) -> dict[str, dict[str, Any]]:
        """The optimiser's state by weight, under the names that `torch.optim` gives it."""
        raise NotImplementedError

    def load_moments(self, moments: Mapping[str, Mapping[str, Any]]) -> None:
        raise NotImplementedError


class Adam(Optimizer):
    """Adam and AdamW as plain tensor operations, which can be traced into the update's graph."""

    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    corrections: Tensor

    def __init__(self, weights: Weights, settings: Network, lr_factors: Mapping[str, float], scale_loss: bool) -> None:
        super().__init__(weights, settings, lr_factors, scale_loss)
        self.decoupled = settings.optimizer.casefold() == "adamw"
        size = sum(weight.numel() for weight in weights.values())
        self.register_buffer("step", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("exp_avg", torch.zeros(size), persistent=False)
        self.register_buffer("exp_avg_sq", torch.zeros(size), persistent=False)
        self.register_buffer("corrections", self._next_corrections(), persistent=False)

    def _next_corrections(self) -> Tensor:
        """1 / (1 − β₁ᵗ) and 1 / √(1 − β₂ᵗ) for the next step.

        They are kept from the step before, or the compiler would take the powers anew for every weight.
        In float64, so that eager and compiled code round them alike.
        """
        step = (self.step + 1).to(torch.float32 if self.step.is_mps else torch.float64)  # MPS has no float64
        first, second = (1 - beta**step for beta in self.settings.betas)
        return torch.stack([1 / first, second.rsqrt()]).float()

    def apply_gradient(self, gradient: Tensor, weights: list[Tensor], lr: Tensor, ok: Tensor) -> None:
        (beta1, beta2), decay = self.settings.betas, self.settings.weight_decay
        if decay and not self.decoupled:
            gradient = gradient + decay * torch.cat([weight.reshape(-1) for weight in weights])
        # A skipped step has a zero gradient and rates of zero, so nothing moves.
        gradient, taken = torch.where(ok, gradient, 0), ok.float()
        lr = lr * taken
        if not all(weight.requires_grad for weight in weights):
            taken = torch.cat([(taken * weight.requires_grad).expand(weight.numel()) for weight in weights])
        rate1, rate2 = (1 - beta1) * taken, (1 - beta2) * taken
        self.step.add_(ok)
        # In place, because eagerly each temporary of this size costs more than the arithmetic.
        self.exp_avg.mul_(1 - rate1).addcmul_(gradient, rate1)
        self.exp_avg_sq.mul_(1 - rate2).addcmul_(gradient.square_(), rate2)
        for moment in (self.exp_avg, self.exp_avg_sq):
            moment.copy_(moment.hardshrink(NEGLIGIBLE_MOMENT))
        first, second = self.corrections
        direction = (self.exp_avg * first).div_(self.exp_avg_sq.sqrt().mul_(second).add_(self.settings.eps))
        self.corrections.copy_(self._next_corrections())
        for weight, change, factor in zip(weights, self.changes(direction).values(), self.lr_factors, strict=True):
            if weight.requires_grad:
                weight.addcmul_(change + decay * weight if decay and self.decoupled else change, lr, value=-factor)

    def changes(self, direction: Tensor) -> dict[str, Tensor]:
        """What the learning rate multiplies, by weight."""
        return self.by_weight(direction)

    def moments(self) -> dict[str, dict[str, Any]]:
        first, second = self.by_weight(self.exp_avg), self.by_weight(self.exp_avg_sq)
        return {name: {"step": self.step, "exp_avg": first[name], "exp_avg_sq": second[name]} for name in self.shapes}

    def load_moments(self, moments: Mapping[str, Mapping[str, Any]]) -> None:
        for name, own in self.moments().items():
            for key, tensor in own.items() if name in moments else ():
                tensor.copy_(moments[name][key])
        self.corrections.copy_(self._next_corrections())


class Muon(Adam):
    """The `hidden` weights move along their orthogonalised momentum (Jordan et al. 2024), and all else as under Adam.

    They keep Adam's second moment too, so that a stored run can go on under either rule.
    """

    def __init__(
        self,
        weights: Weights,
        settings: Network,
        lr_factors: Mapping[str, float],
        scale_loss: bool,
        hidden: Collection[str],
    ) -> None:
        super().__init__(weights, settings, lr_factors, scale_loss)
        self.hidden = hidden

    def changes(self, direction: Tensor) -> dict[str, Tensor]:
        momentum, eps = self.by_weight(self.exp_avg), self.settings.eps
        own = {name: MUON_STEP * orthogonalized(momentum[name], eps) for name in momentum if name in self.hidden}
        return super().changes(direction) | own


class TorchOptimizer(Optimizer):
    """Any optimiser of `torch.optim`. It reads `ok` and the rate back, so it runs eagerly."""

    def __init__(self, weights: Weights, settings: Network, lr_factors: Mapping[str, float], scale_loss: bool) -> None:
        super().__init__(weights, settings, lr_factors, scale_loss)
        optimizer = _optimizer_class(settings.optimizer)
        accepted = inspect.signature(optimizer).parameters
        # Each optimiser has defaults of its own, which stand unless a setting departs from Adam's.
        changed = {name: getattr(settings, name) for name in ("betas", "eps")}
        changed = {name: value for name, value in changed.items() if value != Network.model_fields[name].default}
        if settings.weight_decay or "weight_decay" in accepted:
            changed["weight_decay"] = settings.weight_decay
        keywords = {name: value for name, value in changed.items() if name in accepted or name == "weight_decay"}
        keywords |= settings.optimizer_kwargs
        try:
            self.optimizer = optimizer([{"params": [weight]} for weight in weights.values()], settings.lr, **keywords)
        except (TypeError, ValueError) as error:
            raise SettingError(f"The optimiser {settings.optimizer} cannot be made with {keywords}: {error}") from error

    def apply_gradient(self, gradient: Tensor, weights: list[Tensor], lr: Tensor, ok: Tensor) -> None:
        if not ok:
            return
        parts = zip(self.optimizer.param_groups, self.by_weight(gradient).values(), self.lr_factors, strict=True)
        for group, part, factor in parts:
            (weight,), group["lr"] = group["params"], float(lr) * factor
            weight.grad = part if weight.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()

    def moments(self) -> dict[str, dict[str, Any]]:
        state = self.optimizer.state_dict()["state"]
        return {name: state[index] for index, name in enumerate(self.shapes) if index in state}

    def load_moments(self, moments: Mapping[str, Mapping[str, Any]]) -> None:
        state = {index: dict(moments[name]) for index, name in enumerate(self.shapes) if name in moments}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})


def is_traceable(settings: Network) -> bool:
    return settings.optimizer.casefold() in ("adam", "adamw") and not settings.optimizer_kwargs


def make_optimizer(
    weights: Weights, settings: Network, lr_factors: Mapping[str, float], scale_loss: bool, hidden: Collection[str] = ()
) -> Optimizer:
    """`hidden` names the weight matrices of hidden layers, which are [..., inputs, units]."""
    if not is_traceable(settings):
        return TorchOptimizer(weights, settings, lr_factors, scale_loss)
    if settings.muon and hidden:
        return Muon(weights, settings, lr_factors, scale_loss, hidden)
    return Adam(weights, settings, lr_factors, scale_loss)


def _optimizer_class(name: str) -> Any:
    classes = {key: value for key, value in vars(torch.optim).items() if isinstance(value, type) and key != "Optimizer"}
    for key, optimizer in classes.items():
        if key.casefold() == name.casefold():
            return optimizer
    raise SettingError(f"`torch.optim` has no optimiser {name!r}.{suggest(name, classes)}")
