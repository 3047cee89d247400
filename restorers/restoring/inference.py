"""One image through a model, whole or in tiles, within the memory at hand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from attnzoo.devices import is_out_of_memory
from restorers.acceleration import unoptimized
from restorers.data.images import as_floats
from restorers.devices import free_memory, peak_memory, true_float32
from restorers.models.opening import ModelDescriptor
from restorers.restoring.tiling import blended_bands, cut

SMALLEST_SIDE = 64
"""Tiles that memory forces on an image are never smaller."""

_AMPLE_BYTES = 100_000  # for each pixel; with this much to spare, a model is not measured
_PROBE_SIDE = 64


@dataclass(frozen=True)
class Output:
    pixels: np.ndarray
    tiles: int


@dataclass(frozen=True)
class Inference:
    """`side` and `budget` (bytes, on a CPU) make tiles smaller than memory alone would."""

    model: ModelDescriptor
    device: torch.device
    side: int | None = None
    overlap: int | None = None
    budget: float = math.inf

    def __call__(
        self,
        image: np.ndarray,
        *,
        exact: bool = True,
        finish: Callable[[np.ndarray], np.ndarray] = lambda band: band,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Output:
        """An (H, W, C) image of 8 or 16 bits, or of floats with 1 for white, restored.

        `finish` converts the result's floats, band by band.
        With `exact`, the model runs in float32 even if it was optimised.
        """
        side = self._first_side(*image.shape[:2])
        while True:
            try:
                return self._in_tiles(image, side, exact, finish, progress)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or side <= SMALLEST_SIDE:
                    raise
            side = max(SMALLEST_SIDE, side // 2)

    def _first_side(self, height: int, width: int) -> int:
        """A GPU says when it is out of memory, but a CPU's process is just killed."""
        side = min(max(height, width), self.side or max(height, width))
        if self.device.type != "cpu":
            return side
        pixels = min(height, side) * min(width, side)
        room = min(self.budget, free_memory() / 2)  # the rest is for the result, and fragmentation
        if pixels * _AMPLE_BYTES <= room or pixels * self._bytes_per_pixel <= room:
            return side
        steps = math.isqrt(int(room / self._bytes_per_pixel)) // SMALLEST_SIDE
        return min(side, max(1, steps) * SMALLEST_SIDE)

    @cached_property
    def _bytes_per_pixel(self) -> float:
        side = math.ceil(_PROBE_SIDE / self.model.multiple) * self.model.multiple
        probe = np.zeros((side, side, self.model.in_channels or 3), np.uint8)
        self._forward(probe, True)  # what a first call sets up is not needed for each pixel
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # each has scratch memory, and tiles must not depend on them
        try:
            return max(1, peak_memory(lambda: self._forward(probe, True), self.device) / side**2)
        finally:
            torch.set_num_threads(threads)

    def _in_tiles(
        self,
        image: np.ndarray,
        side: int,
        exact: bool,
        finish: Callable[[np.ndarray], np.ndarray],
        progress: Callable[[int, int], object],
    ) -> Output:
        height, width = image.shape[:2]
        overlap = self.overlap and min(self.overlap, side // 2)
        rows, columns = (cut(n, side, self.model.multiple, overlap) for n in (height, width))
        tiles, done = len(rows.starts) * len(columns.starts), 0

        def forward(tile: np.ndarray) -> np.ndarray:
            nonlocal done
            progress(done, tiles)
            done += 1
            return self._forward(tile, exact)

        pixels: Any = None
        top = 0
        for band in blended_bands(forward, image, rows, columns, self.model.scale):
            if not np.isfinite(band).all():
                raise FloatingPointError("the model's output is not finite")
            band = finish(band)
            if pixels is None:
                pixels = np.empty((height * self.model.scale, *band.shape[1:]), band.dtype)
            pixels[top : top + len(band)] = band
            top += len(band)
        return Output(pixels, tiles)

    @torch.no_grad()
    def _forward(self, tile: np.ndarray, exact: bool) -> np.ndarray:
        values = torch.tensor(np.ascontiguousarray(as_floats(tile)), device=self.device)
        image = values.permute(2, 0, 1)[None]
        if exact:
            with true_float32(self.device):
                restored = unoptimized(self.model.net)(image)
        else:
            restored = self.model.net(image)
        restored = restored[0].permute(1, 2, 0)
        channels = self.model.out_channels or tile.shape[2]
        scale = self.model.scale
        expected = (len(tile) * scale, tile.shape[1] * scale, channels)
        if restored.shape != expected:
            raise ValueError(
                f"at a scale of {scale}, the model should turn (H, W, C) = {tile.shape} "
                f"into {expected}, but it gave {tuple(restored.shape)}"
            )
        return restored.float().contiguous().cpu().numpy()
