"""Random distortions of a whole batch of images, on the device that holds it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

# How far each entry of the 2 x 3 affine matrix may stray from the identity's. The diagonal
# stays positive and larger than the rest, so that no image is mirrored.
_AFFINE_RANGE = ((0.15, 0.2, 0.15), (0.2, 0.15, 0.15))
# A warp also moves each point of a coarse grid, by this deviation in half sides.
_KNOTS, _BEND = 4, 0.05


def augment(images: Tensor, kind: str, mirror: bool) -> Tensor:
    """Return ``images (B, C, H, W)``, each distorted on its own.

    Args:
        images: Pixels of any dtype.
        kind: ``none``; ``shift``, by whole pixels up to an eighth of each side; ``affine``,
            a slight rotation, shear, stretch and shift; or ``warp``, which also bends grey
            images smoothly. That suits strokes, and harms photographs.
        mirror: Whether to flip half of them left to right.
    """
    count, device = len(images), images.device
    if mirror:
        flipped = torch.rand(count, 1, 1, 1, device=device) < 0.5
        images = torch.where(flipped, images.flip(3), images)
    if kind == "none":
        return images
    noise = torch.rand(count, 2, 3, device=device) * 2 - 1
    matrices = torch.eye(2, 3, device=device).repeat(count, 1, 1)
    for axis, side in enumerate((images.shape[3], images.shape[2])):
        if kind == "shift":
            matrices[:, axis, 2] = (noise[:, axis, 2] * (side // 8 + 0.5)).round() * (2 / side)
        else:
            for column, reach in enumerate(_AFFINE_RANGE[axis]):
                matrices[:, axis, column] += reach * noise[:, axis, column]
    # A half-precision grid would be off by whole pixels in a large image.
    with torch.autocast(device.type, enabled=False):
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        if kind == "warp" and images.shape[1] == 1:
            knots = _BEND * torch.randn(count, 2, _KNOTS, _KNOTS, device=device)
            bends = F.interpolate(knots, images.shape[2:], mode="bilinear", align_corners=True)
            grid += bends.permute(0, 2, 3, 1)
        return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)


def embed_turned(embed: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Embed the images, about half of them turned, and turn those embeddings back.

    A turned character is a new one, so the net learns from four times as many classes. Their
    weights are the upright class's with its four quarters in another order, so the head needs no
    more rows, and a 9 may still be a turned 6.
    """
    count, device = len(images), images.device
    turns = torch.randint(-2, 4, (count,), device=device).relu()
    quarters, shifts = torch.arange(4, device=device), turns.unsqueeze(1)
    if images.shape[2] == images.shape[3]:
        views, order = [images.rot90(k, (2, 3)) for k in range(4)], (quarters + shifts) % 4
    else:  # A quarter turn would not fit, so these are flipped about either axis or both.
        views, order = [images.flip(axes) for axes in ((), (2,), (3,), (2, 3))], quarters ^ shifts
    rows = torch.arange(count, device=device)
    embeddings = embed(torch.stack(views)[turns, rows])
    return embeddings.unflatten(1, (4, -1))[rows.unsqueeze(1), order].flatten(1)
