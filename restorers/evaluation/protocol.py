"""How a restored image is compared with its original."""

from dataclasses import dataclass

import numpy as np

from restorers.data.pairs import Pair
from restorers.evaluation.metrics import PEAK, SSIM_WINDOW, luma, psnr, ssim


@dataclass(frozen=True)
class Protocol:
    """The output is clamped and rounded to 8 bits, and `border` pixels are cut off each side."""

    border: int = 0
    on_luma: bool = False

    @classmethod
    def super_resolution(cls, scale: int) -> "Protocol":
        if scale == 1:  # the model would be handed the original itself
            raise ValueError(
                "training and scoring are for super-resolution, but this model's scale is 1"
            )
        return cls(border=scale, on_luma=True)

    def check(self, pair: Pair) -> None:
        least = SSIM_WINDOW + 2 * self.border
        if min(pair.clean.shape[:2]) < least:
            raise ValueError(f"{pair.path} is too small to score: it needs {least} pixels a side")

    def score(self, restored: np.ndarray, clean: np.ndarray) -> tuple[float, float]:
        """PSNR and SSIM of a float image in [0, 1] against an 8-bit one, both (H, W, C)."""
        image = self._scored_part(np.rint(restored.clip(0, 1) * PEAK))
        reference = self._scored_part(clean)
        return psnr(image, reference), ssim(image, reference)

    def _scored_part(self, image: np.ndarray) -> np.ndarray:
        inner = slice(self.border, -self.border or None)
        return luma(image[inner, inner]) if self.on_luma else image[inner, inner]

    def __str__(self) -> str:
        return f"{'Y' if self.on_luma else 'RGB'}, 8 bits, {self.border}-pixel border cut"
