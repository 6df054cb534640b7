"""Random shifts of sampled images (DrQ, Kostrikov et al. 2020)."""

import torch
from torch import Tensor

from supple.data import Random
from supple.spaces import Group


def shift_images(images: Tensor, group: Group, most: int, random: Random) -> Tensor:
    """Moves each sample of [sample, ..., *image] by up to `most` pixels, repeating the edge. Its frames move as one."""
    height_axis = images.ndim - (3 if group.channels_last else 2)
    for axis in (height_axis, height_axis + 1):
        size = images.shape[axis]
        reach = min(most, size // 8)  # a small grid would lose its meaning
        offset = random.integers(2 * reach + 1, len(images), 1) - reach
        index = (torch.arange(size, device=images.device) + offset).clamp(0, size - 1)
        shape = [len(images), *(size if other == axis else 1 for other in range(1, images.ndim))]
        images = images.gather(axis, index.view(shape).expand_as(images))
    return images
