"""MATLAB's bicubic `imresize`, on which every published super-resolution score rests."""

import cv2
import numpy as np
import torch
from torch import Tensor

_BAND = 2**15  # values worked on at a time, so that their sums stay in the processor's cache


def downscale(image: np.ndarray, scale: int) -> np.ndarray:
    """Shrink an 8-bit (H, W, C) image whose sides are multiples of `scale`, as MATLAB does."""
    for _ in range(2):  # height first; each pass ends by swapping the axes
        pixels = torch.from_numpy(np.ascontiguousarray(image))
        taps = _taps(len(pixels), len(pixels) // scale, pixels.device)
        rows = max(1, _BAND // pixels[0].numel())
        bands = (
            _weighted(pixels, 0, *band).add_(0.5).floor_().clamp_(0, 255).byte()
            for band in zip(*(each.split(rows, 1) for each in taps), strict=True)
        )
        image = np.atleast_3d(cv2.transpose(torch.cat(list(bands)).numpy()))
    return image


def upscale(images: Tensor, scale: int) -> Tensor:
    """Enlarge (B, C, H, W) floats, without rounding."""
    for axis in (2, 3):
        sources, weights = _taps(images.shape[axis], images.shape[axis] * scale, images.device)
        images = _weighted(images, axis, sources, weights.to(images.dtype))
    return images


def _weighted(image: Tensor, axis: int, sources: Tensor, weights: Tensor) -> Tensor:
    weights = weights.reshape(*weights.shape, *[1] * (image.ndim - axis - 1))
    # Tap by tap and unfused: the order of the sum decides which way a half rounds.
    resized = image.index_select(axis, sources[0]) * weights[0]
    for source, weight in zip(sources[1:], weights[1:], strict=True):
        resized += image.index_select(axis, source) * weight
    return resized


def _taps(old: int, new: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The input positions and the weights behind each output, both (taps, new)."""
    ratio = new / old
    squeeze = min(ratio, 1.0)  # a wider kernel antialiases when shrinking
    width = round(4 / squeeze)
    outputs = torch.arange(1, new + 1, dtype=torch.float64, device=device)
    centres = outputs / ratio + 0.5 * (1 - 1 / ratio)
    positions = (centres - width / 2).floor() + torch.arange(1, width + 1, device=device)[:, None]
    weights = squeeze * _cubic(squeeze * (centres - positions).abs())
    folded = (positions.long() - 1) % (2 * old)  # symmetric edges
    return torch.minimum(folded, 2 * old - 1 - folded), weights / weights.sum(0)


def _cubic(x: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5, at distances x >= 0."""
    near = 1.5 * x**3 - 2.5 * x**2 + 1
    far = -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2
    return torch.where(x <= 1, near, far * (x <= 2))
