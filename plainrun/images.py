"""The way of images into a network: their scale, their place beside other parts, and their memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plainrun.arrays import Array
from plainrun.cameras import Camera
from plainrun.spaces import Spaces


class ScalePixels(nn.Module):
    """Turns images into floats of about unit size, by each channel's bounds.

    Where those are infinite or far too wide, the first images set the scale, and asinh tames brighter ones.
    """

    def __init__(self, camera: Camera) -> None:
        super().__init__()
        self.set_extra_state(torch.from_numpy(camera.scales()))

    def get_extra_state(self) -> Tensor:
        return self.scales

    def set_extra_state(self, state: Tensor) -> None:
        self.scales = state.float().reshape(3, -1)  # each channel's darkest value, span and looseness
        if (self.scales == self.scales[:, :1]).all():
            self.scales = self.scales[:, :1]  # one for all is quicker
        self.shifted, _, self.loose = self.scales.any(1).tolist()

    def forward(self, image: Tensor) -> Tensor:
        darkest, span, loose = self.scales.to(image.device)[:, :, None, None]
        image = torch.stack(image.unbind(-3), -1).movedim(-1, -3)  # channels last in memory, which is quicker
        image = (image - darkest if self.shifted else image.float()).div_(span)
        return torch.where(loose > 0, image.asinh(), image) if self.loose else image


class SideBySide(nn.Module):
    """Gives each camera to a network of its own, and joins their outputs to the observation's other parts."""

    vector_columns: Tensor

    def __init__(self, cameras: Sequence[Camera], is_vector: Array, layers: Callable[[Camera], Any]) -> None:
        super().__init__()
        self.cameras = cameras
        self.branches = nn.ModuleList(nn.Sequential(*layers(camera)) for camera in cameras)
        self.register_buffer("vector_columns", torch.from_numpy(np.flatnonzero(is_vector)), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        seen = [branch(camera.take(obs)) for camera, branch in zip(self.cameras, self.branches, strict=True)]
        return torch.cat([*seen, obs[:, self.vector_columns]], -1)


def trunk(spaces: Spaces, convolutions: Callable[[Camera], list[nn.Module]]) -> tuple[list[nn.Module], int]:
    """The layers that turn an observation into a vector, and its size. A vector needs none."""
    layers: list[nn.Module] = []
    if spaces.image:
        layers = convolutions(spaces.cameras[0])
    elif spaces.cameras:
        layers = [SideBySide(spaces.cameras, spaces.is_vector, convolutions)]
    with torch.no_grad():
        return layers, nn.Sequential(*layers)(torch.zeros(1, *spaces.obs_shape)).shape[-1]


@torch.no_grad()
def in_pieces(function: Callable[..., Sequence[Tensor]], *rows: Tensor) -> list[Tensor]:
    """`function` of a whole rollout, whose images would fill the memory if all became floats at once."""
    size = max(2**23 // rows[0][0].numel(), 1)
    pieces = [function(*piece) for piece in zip(*(field.split(size) for field in rows), strict=True)]
    return [torch.cat(results) for results in zip(*pieces, strict=True)]
