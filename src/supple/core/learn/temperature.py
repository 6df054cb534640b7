"""The weight of the entropy bonus."""

import math

import torch
from torch import Tensor, nn

from supple.config import Temperature as Settings
from supple.spaces import ActionMap


class Temperature(nn.Module):
    sizes: Tensor  # of the discrete entries

    def __init__(self, settings: Settings, actions: ActionMap) -> None:
        super().__init__()
        self.is_learned, self.is_in_backup = settings.learn and settings.initial > 0, settings.in_backup
        initial = torch.tensor(math.log(settings.initial) if settings.initial else -math.inf)
        self.log_alpha = nn.Parameter(initial, requires_grad=self.is_learned)
        ratio, choices = settings.entropy_ratio, actions.choices
        self.share = 0.5 if ratio is None or actions.continuous else ratio  # of the discrete entries' largest entropy
        of_amounts = -(1.0 if ratio is None else ratio) * actions.continuous
        self.largest = sum(map(math.log, choices))
        self.target_entropy = self.share * self.largest + of_amounts
        if settings.target_entropy is not None:
            self.target_entropy = settings.target_entropy
            self.share = 1.0 if actions.continuous or not self.largest else self.target_entropy / self.largest
        self.register_buffer("sizes", torch.tensor(choices, dtype=torch.int64), persistent=False)

    def alpha(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def in_backup(self) -> Tensor | float:
        """α as the critics' target weighs the entropy."""
        return self.alpha() if self.is_in_backup else 0.0

    def switch_off(self) -> None:
        self.is_learned = False
        self.log_alpha.detach().fill_(-math.inf)

    def target(self, allowed: Tensor | None) -> Tensor | float:
        """Given how many values each discrete entry has open, [batch, entry], only those count towards the largest."""
        if allowed is None:
            return self.target_entropy
        # An episode's last state may allow nothing. π is uniform there, which should not move α.
        each = torch.where(allowed > 0, self.share * allowed.log(), self.sizes.float().log())
        return self.target_entropy - self.share * self.largest + each.sum(-1)
