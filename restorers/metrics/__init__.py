"""The metrics, in the order of their columns. An entry here reaches every table and file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from restorers.metrics import fidelity, perceptual


@dataclass(frozen=True)
class Metric:
    """A full-reference metric.

    Args:
        function: Scores an image against its ground truth, both (H, W, C) on the scale 0 to 255.
        digits: The decimals that tables print.
        better: The direction in which rows are ranked.
        always: Whether it is computed even where no table shows it.
        smallest_side: The pixels that it needs.
        unrounded: Replaces `function` in protocols that don't round to 8 bits.
        network: Loads its network, or raises ValueError. Such a metric gets colour and a third
            argument, the device, and validation leaves it out.
        version: What the protocol's description says of it.
    """

    function: Callable[..., float]
    digits: int = 4
    better: Literal["higher", "lower"] = "higher"
    always: bool = False
    smallest_side: int = 1
    unrounded: Callable[..., float] | None = None
    network: Callable[[], object] | None = None
    version: str = ""


METRICS = {
    "psnr": Metric(fidelity.psnr, digits=3, always=True),
    "ssim": Metric(
        fidelity.ssim, always=True, smallest_side=fidelity.SSIM_WINDOW, unrounded=fidelity.box_ssim
    ),
    "mae": Metric(fidelity.mae, better="lower", always=True),
    "lpips": Metric(
        perceptual.lpips,
        better="lower",
        smallest_side=31,
        network=perceptual.network,
        version="LPIPS 0.1 with AlexNet",
    ),
}
