from torch import Tensor

from ..dispatch.fusable import fusable
from ..registry import SYMMETRIES, register
from .base import Attention
from .qkv import last_outputs, swin_linear


@register("none", aliases=("pointwise",), complexity="O(N)", symmetries=SYMMETRIES)
class NoAttention(Attention):
    """A control with no mixing between pixels: each keeps its own value.

    Args:
        dim: The channels.
    """

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        # Drawn as in `QKVAttention`, so that for one seed a control starts with the same weights.
        self.value = last_outputs(swin_linear(dim, 3 * dim), dim)
        self.proj = swin_linear(dim, dim)

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.value(x))

    def _macs(self, height: int, width: int) -> int:
        return 2 * height * width * self.dim**2
