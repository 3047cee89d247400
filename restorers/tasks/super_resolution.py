"""Classical super-resolution, from MATLAB's bicubic."""

from typing import Any

import numpy as np

from restorers.data.decoding import Decoding
from restorers.data.resize import downscale
from restorers.tasks.base import Task


class SuperResolution(Task):
    name = title = "super-resolution"
    enlarges = True

    def degrade(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return downscale(image, self.scale)

    @property
    def decoding(self) -> Decoding:
        """Each image is shrunk whole and once, so patches have no edge effects."""
        return Decoding(self.channels, scale=self.scale, shrunk=True)

    def identity(self) -> dict[str, Any]:
        return {}  # the default task
