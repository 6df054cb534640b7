"""All critics as one module, stacked on a leading axis."""

import gymnasium
import torch
from torch import Tensor, nn

from supple.config import Config
from supple.data import Obs
from supple.nets.encoders import Encoder
from supple.nets.layers import BatchNorm, Linear, build_body
from supple.spaces import ActionMap


class Critics(nn.Module):
    """Continuous critics read [features, action]. Discrete ones read the features, and give every action's value."""

    def __init__(self, observation_space: gymnasium.Space, actions: ActionMap, atoms: int, config: Config) -> None:
        super().__init__()
        self.count, self.discrete = config.critic.count, actions.discrete
        self.value_shape = (config.critic.discount_heads, atoms)
        self.encoder = Encoder("critic", observation_space, actions.size, config)
        inputs, choices = (0, actions.size) if self.discrete else (actions.size, 1)
        self.body = build_body(self.encoder.size + inputs, config.critic, self.count, "critic")
        self.batch_norms = [module for module in self.body.modules() if isinstance(module, BatchNorm)]
        self.head = Linear(self.body.size, choices * config.critic.discount_heads * atoms, self.count)

    def forward(
        self, obs: Obs, action: Tensor, dropout: Tensor | None = None, beside: tuple[Obs, Tensor] | None = None
    ) -> Tensor:
        """For actions [K, batch, action], the outputs [K, critic, batch, discount head, atom].

        BatchNorm takes its statistics from these rows joined with those `beside`, so that steps and their successors
        are normalised alike (Bhatt et al. 2024). With no rows beside, it uses its running averages.
        """
        x = self._inputs(obs, action)
        rows = x.shape[1]
        if beside is not None and self.batch_norms:
            features = self.body(torch.cat([x, self._inputs(*beside)], 1), by_batch=True)[:, :rows]
        else:
            features = self.body(x, dropout)
        table = self.head(features).float().view(self.count, rows, -1, *self.value_shape).movedim(2, 0)
        if not self.discrete:
            return table
        return table.gather(0, action.argmax(-1)[:, None, :, None, None].expand(-1, *table.shape[1:]))

    def _inputs(self, obs: Obs, action: Tensor) -> Tensor:
        x = self.encoder(obs)[0]
        if not self.discrete:
            x = torch.cat([x, action[0].expand(*x.shape[:-1], -1)], -1)
        return x.expand(self.count, -1, -1)
