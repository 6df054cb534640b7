"""Your own encoder is a plain module. This one gives the networks Fourier features of the observation."""

import torch
from torch import nn

import supple


class FourierFeatures(nn.Module):
    def __init__(self, space, frequencies=16):
        super().__init__()
        self.project = nn.Linear(space.shape[0], frequencies)

    def forward(self, obs):
        phases = self.project(obs)
        return torch.cat([obs, phases.sin(), phases.cos()], dim=1)


def main():
    own = {"encoder": FourierFeatures, "encoder_kwargs": {"frequencies": 8}}
    agent = supple.Agent("Pendulum-v1", actor=own, critic=own).learn(15_000)
    print(f"Mean return: {agent.evaluate(3).mean_return:.0f}")


if __name__ == "__main__":
    main()
