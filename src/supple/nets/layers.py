"""Layers that hold all members of an ensemble on a leading axis, so that one matrix product serves them all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from supple.config import Network
from supple.errors import CodeError
from supple.nets.frozen import note_modes
from supple.system.user_code import import_path, resolve

NORM_EPS = 1e-5
BATCH_NORM_RATE = 0.1


class Linear(nn.Module):
    """[member, batch, in] to [member, batch, out], or with `members=None` no member axis. Weights are [in, out]."""

    def __init__(self, inputs: int, outputs: int, members: int | None) -> None:
        super().__init__()
        bound = max(inputs, 1) ** -0.5  # as `nn.Linear` starts
        leading = () if members is None else (members,)
        self.weight = nn.Parameter(torch.empty(*leading, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(_per_feature(outputs, members)).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            return torch.addmm(self.bias, x, self.weight)
        # A separate addition merges with the activation; `baddbmm` would copy the bias out first.
        return torch.bmm(x, self.weight) + self.bias


class Norm(nn.Module):
    """LayerNorm or RMSNorm, with a gain (and for LayerNorm a bias) for each member."""

    def __init__(self, kind: str, size: int, members: int | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_per_feature(size, members)))
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if kind == "layer" else None

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        if self.bias is None:
            return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + NORM_EPS) * self.weight
        return torch.addcmul(self.bias, functional.layer_norm(x, x.shape[-1:], eps=NORM_EPS), self.weight)


class BatchNorm(nn.Module):
    """On [member, batch, features]: by the batch's own mean and variance, or by their running averages."""

    running: Tensor
    latest: Tensor

    def __init__(self, size: int, members: int | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_per_feature(size, members)))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        self.register_buffer("running", torch.stack([self.bias, self.weight]).detach())
        self.register_buffer("latest", self.running.clone(), persistent=False)

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        if by_batch:
            mean = x.float().mean(-2, keepdim=True)
            variance = (x - mean).square().mean(-2, keepdim=True)
            self.latest.copy_(torch.stack([mean, variance]).detach())
        else:
            mean, variance = self.running
        return torch.addcmul(self.bias, x - mean, self.weight * torch.rsqrt(variance + NORM_EPS))

    def keep_latest(self, ok: Tensor) -> None:
        """Apart from `forward`, because a step that is skipped has to leave the averages as they were."""
        self.running.copy_(torch.where(ok, self.running.lerp(self.latest, BATCH_NORM_RATE), self.running))


def _per_feature(size: int, members: int | None) -> tuple[int, ...]:
    return (size,) if members is None else (members, 1, size)


class MLP(nn.Module):
    """Hidden blocks of linear, dropout, normalisation and activation."""

    def __init__(self, inputs: int, settings: Network, members: int | None, dropout: float = 0.0) -> None:
        super().__init__()
        self.widths, self.dropout = settings.hidden, dropout
        self.size = (inputs, *self.widths)[-1]
        self.activation: Callable[[Tensor], Tensor] = getattr(torch, settings.activation, None) or getattr(
            functional, settings.activation
        )
        pairs = zip((inputs, *self.widths), self.widths, strict=False)
        self.linears = nn.ModuleList(Linear(before, after, members) for before, after in pairs)
        self.norms = nn.ModuleList(
            BatchNorm(width, members) if settings.norm == "batch" else Norm(settings.norm, width, members)
            for width in self.widths
            if settings.norm
        )

    def matrices(self, prefix: str) -> list[str]:
        """The names of the linear layers' weights."""
        return [name for name, _ in self.linears.named_parameters(f"{prefix}.linears") if name.endswith(".weight")]

    def forward(self, x: Tensor, uniform: Tensor | None = None, by_batch: bool = False) -> Tensor:
        """`uniform` is the dropout's noise, [member, batch, Σ widths]. Without it nothing is dropped."""
        norms = list(self.norms)
        draws = None if uniform is None else uniform.split(list(self.widths), -1)
        for index, linear in enumerate(self.linears):
            x = linear(x)
            if draws is not None:
                x = x * (draws[index] >= self.dropout) / (1 - self.dropout)
            x = self.activation(norms[index](x, by_batch) if norms else x)
        return x


class UserNetwork(nn.Module):
    """The user's module in place of the MLP, with a copy for each member."""

    def __init__(self, inputs: int, settings: Network, members: int | None, name: str) -> None:
        super().__init__()
        self.stacked = members is not None
        build, setting = (settings.network, inputs, settings.network_kwargs), f"{name}.network"
        self.copies = nn.ModuleList(build_user_module(*build, setting) for _ in range(members or 1))
        self.size = output_size(self.copies[0], torch.zeros(2, inputs), setting)

    def forward(self, x: Tensor, uniform: None = None) -> Tensor:
        if not self.stacked:
            return self.copies[0](x)
        return torch.stack([copy(rows) for copy, rows in zip(self.copies, x, strict=True)])


def build_body(inputs: int, settings: Network, members: int | None, name: str) -> MLP | UserNetwork:
    if settings.network is not None:
        return UserNetwork(inputs, settings, members, name)
    return MLP(inputs, settings, members, getattr(settings, "dropout", 0.0))


def build_user_module(code: Any, argument: Any, keywords: dict[str, Any], setting: str) -> nn.Module:
    if isinstance(code, nn.Module):
        raise CodeError(f"`{setting}` is an instance. Give its class, so that each network can have its own.")
    try:
        module = resolve(code, setting)(argument, **keywords)
    except TypeError as error:
        raise CodeError(f"`{setting}`: {import_path(code)} cannot be built with {setting}_kwargs: {error}") from error
    if not isinstance(module, nn.Module):
        raise CodeError(f"`{setting}` should make a torch.nn.Module, but made a {type(module).__name__}.")
    note_modes(module)
    return module


def output_size(module: nn.Module, two_rows: Any, setting: str) -> int:
    try:
        with torch.no_grad():
            output = module.eval()(two_rows)
    except RuntimeError as error:
        if "'indices'" not in str(error):
            raise
        raise CodeError(
            f"`{setting}` is given floats, and an embedding takes whole numbers. Convert the ids with `.long()`, and "
            "set normalize_observations=False so that they arrive as they are."
        ) from error
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise CodeError(f"`{setting}` should return [batch, features], but for a batch of 2 it returned {got}.")
    return output.shape[1]
