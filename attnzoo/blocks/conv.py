from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..registry import register
from .base import odd
from .none import NoAttention


@register("conv", aliases=("dwconv",), complexity="O(N·w²)", symmetries={"translation"})
class ConvMixer(NoAttention):
    """A control with fixed weights: a depthwise convolution of the values.

    Args:
        dim: The channels.
        kernel_size: The convolution's side, an odd number.
    """

    def __init__(self, dim: int, *, kernel_size: int = 3) -> None:
        super().__init__(dim)
        self.kernel_size = odd("kernel_size", kernel_size)
        self.depthwise = nn.Conv2d(
            dim, dim, kernel_size, padding=kernel_size // 2, groups=dim, bias=False
        )

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.depthwise(self.value(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))

    def _macs(self, height: int, width: int) -> int:
        return super()._macs(height, width) + height * width * self.depthwise.weight.numel()
