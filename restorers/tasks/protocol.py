"""How a restored image is compared with its ground truth."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from restorers.metrics import METRICS, Metric
from restorers.metrics.fidelity import PEAK, luma

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Protocol:
    """A published way of scoring. The output is always clamped.

    Args:
        border: The pixels cut off each side.
        on_luma: Whether Y is compared, or all channels.
        rounded: To 8 bits, with Wang et al.'s SSIM; else as floats, with scikit-image's.
        metrics: The names of those that tables show.
    """

    border: int = 0
    on_luma: bool = False
    rounded: bool = True
    metrics: tuple[str, ...] = ("psnr", "ssim")

    @property
    def computed(self) -> dict[str, Metric]:
        return {name: it for name, it in METRICS.items() if it.always or name in self.metrics}

    def check(self, path: Path, shape: tuple[int, ...]) -> None:
        least = max(metric.smallest_side for metric in self.computed.values()) + 2 * self.border
        if min(shape[:2]) < least:
            raise ValueError(f"{path} is too small to score: it needs {least} pixels a side")

    def score(
        self, restored: np.ndarray, ground_truth: np.ndarray, device: torch.device = _CPU
    ) -> dict[str, float]:
        """Of floats in [0, 1] against an image of 8 or 16 bits, both (H, W, C)."""
        inner = slice(self.border, -self.border or None)
        image, reference = restored[inner, inner].clip(0, 1) * PEAK, ground_truth[inner, inner]
        image = np.rint(image) if self.rounded else image
        reference = reference / 257 if reference.dtype == np.uint16 else reference
        compared = (luma(image), luma(reference)) if self.on_luma else (image, reference)

        def measure(metric: Metric) -> float:
            if metric.network:
                return metric.function(image, reference, device)
            if metric.unrounded and not self.rounded:
                return metric.unrounded(*compared)
            return metric.function(*compared)

        return {name: measure(metric) for name, metric in self.computed.items()}

    def __str__(self) -> str:
        words = [
            "Y" if self.on_luma else "all channels",
            "8 bits" if self.rounded else "not rounded, scikit-image's SSIM",
            f"{self.border}-pixel border cut" if self.border else "no border cut",
        ]
        return ", ".join(words + [it.version for it in self.computed.values() if it.version])
