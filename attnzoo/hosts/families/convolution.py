"""The convolutions of any model, outside the layers that another adapter takes."""

from typing import Any

import torch
from torch import Tensor, nn

from ...fusion import Conv
from ...fusion.weights import read
from .. import steps
from ..adapter import FastPath

FEWEST_PIXELS = 1024  # with fewer, preparing the weights takes as long as using them


class Convolution(FastPath):
    """On a CPU. A GPU's own library already chooses among such methods."""

    exact_class = True

    @staticmethod
    def matches(layer: Any) -> bool:
        if not steps.is_convolution(layer) or layer.groups > 1:
            return False
        return layer.kernel_size in ((1, 1), (3, 3)) and layer.stride == layer.dilation == (1, 1)

    def forward(self, input: Tensor) -> Tensor:
        if self._gains(input):
            return steps.convolve(input.permute(0, 2, 3, 1), self.layer).permute(0, 3, 1, 2)
        return nn.Conv2d.forward(self.layer, input)

    def _gains(self, x: Tensor) -> bool:
        """Only where the result is laid out as torch's is, for the code that may `view` it."""
        if torch.compiler.is_compiling() or not (x.is_cpu and x.ndim == 4):
            return False
        if x.shape[1] != self.layer.in_channels or x.shape[2] * x.shape[3] < FEWEST_PIXELS:
            return False
        last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
        if steps.is_pointwise(self.layer):  # whose kernel has no second derivatives
            return last and not torch.is_grad_enabled()
        first = x.is_contiguous() and self.layer.weight.is_contiguous()
        return (last or first) and read(self.layer, Conv) is not None
