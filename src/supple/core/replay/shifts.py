"""Random shifts of the images in a batch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from supple.core.record import Batch
from supple.spaces import Group
from supple.system.seeds import Random

# For each group, where each sample's window lies in its padded image: on both axes, and then on its successor's.
Offsets = dict[str, tuple[Tensor, ...]]


class Shifts:
    """Each sample's images move by up to `most` pixels, and repeat their edge (DrQ, Kostrikov et al. 2020)."""

    def __init__(self, groups: Iterable[Group], most: int) -> None:
        self.most = most
        self.axes = {  # height and width, counted from the end
            group.name: {axis: group.shape[axis] for axis in group.image_axes}
            for group in groups
            if group.kind == "image" and most
        }

    def draw(self, random: Random, samples: int) -> Offsets:
        return {
            name: tuple(random.integers(2 * self._reach(size) + 1, samples) for size in 2 * [*sizes.values()])
            for name, sizes in self.axes.items()
        }

    def augment(self, batch: Batch, offsets: Offsets) -> Batch:
        obs, next_obs = dict(batch.obs), dict(batch.next_obs)
        for name, own in offsets.items():
            obs[name] = self._shifted(obs[name], self.axes[name], own[:2])
            next_obs[name] = self._shifted(next_obs[name], self.axes[name], own[2:])
        return batch._replace(obs=obs, next_obs=next_obs)

    def _reach(self, size: int) -> int:
        return min(self.most, size // 8)  # a small grid would lose its meaning

    def _shifted(self, images: Tensor, sizes: dict[int, int], offsets: tuple[Tensor, ...]) -> Tensor:
        """`images` is [sample, ..., *image]. The frames of a sample move as one.

        Each sample picks a window of its padded image, which moves whole rows at a time.
        """
        for (axis, size), offset in zip(sizes.items(), offsets, strict=True):
            reach = self._reach(size)
            padded = torch.cat(
                [*[images.narrow(axis, 0, 1)] * reach, images, *[images.narrow(axis, -1, 1)] * reach], axis
            )
            windows = padded.unfold(axis, size, 1).movedim(-1, axis).movedim(axis - 1, 0)
            images = windows.gather(0, offset.view(1, -1, *[1] * (images.ndim - 1)).expand(1, *images.shape))[0]
        return images
