"""The weight of the entropy bonus."""

import math

import torch
from torch import Tensor, nn

from supple.config import Temperature as Settings
from supple.spaces import ActionMap


class Temperature(nn.Module):
    def __init__(self, settings: Settings, actions: ActionMap) -> None:
        super().__init__()
        self.is_learned = settings.learn and settings.initial > 0
        initial = torch.tensor(math.log(settings.initial) if settings.initial else -math.inf)
        self.log_alpha = nn.Parameter(initial, requires_grad=self.is_learned)
        ratio = settings.entropy_ratio
        if settings.target_entropy is not None:
            self.target_entropy = settings.target_entropy
        elif actions.discrete:
            self.target_entropy = (0.5 if ratio is None else ratio) * math.log(actions.size)
        else:
            self.target_entropy = -(1.0 if ratio is None else ratio) * actions.size

    def alpha(self) -> Tensor:
        return self.log_alpha.detach().exp()
