"""Tasks whose inputs come from files."""

from restorers.data.datasets import Dataset, Split
from restorers.data.decoding import Decoding
from restorers.data.layouts import find_pairs
from restorers.tasks.base import DUAL_CHANNELS, Task
from restorers.tasks.protocol import Protocol


class Pairs(Task):
    name = "pairs"
    enlarges = None
    synthetic = False

    def find(self, source: str, split: Split) -> Dataset:
        return find_pairs(source, split, self.scale)

    def __str__(self) -> str:
        what = f"×{self.scale} super-resolution" if self.scale > 1 else "restoration"
        return f"{what} from pairs"


class Defocus(Task):
    """DPDD, as Restormer's scripts read and score it."""

    name = "defocus"
    title = "single-image defocus deblurring"
    synthetic = False

    def find(self, source: str, split: Split) -> Dataset:
        return find_pairs(source, split, defocus=True)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.channels, "high byte")

    @property
    def protocol(self) -> Protocol:
        return Protocol(rounded=False, metrics=("psnr", "ssim", "mae", "lpips"))


class DualPixel(Defocus):
    name = "dual-pixel"
    title = "dual-pixel defocus deblurring"
    usual_channels = DUAL_CHANNELS

    def find(self, source: str, split: Split) -> Dataset:
        return find_pairs(source, split, defocus=True, dual=True)

    @property
    def decoding(self) -> Decoding:
        return Decoding(3, "16 bits")

    def check_model(self) -> None:
        super().check_model()
        if self.channels != DUAL_CHANNELS:
            raise ValueError(
                f"dual-pixel needs a model that takes two views, not {self.channels} channels: "
                "a U-shaped one with in_channels: 6 and dual_pixel: true"
            )
