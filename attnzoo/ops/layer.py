"""An attention with both its projections, so that a kernel may keep q, k and v to itself."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from .box import Box
from .dispatch import operator
from .linear import linear_add, norm_linear
from .packing import unpack_qkv
from .padding import Padding


class Windows(NamedTuple):
    """The arguments of a `window_attention`."""

    box: Box
    bias: Tensor | None
    scale: float


@operator("fusion")
def attention_layer(
    x: Tensor,
    norm: nn.Module | None,
    qkv: nn.Module,
    proj: nn.Module,
    dim: int,
    num_heads: int,
    heads: Padding,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    windows: Windows | None,
) -> Tensor:
    """proj(attend(*qkv(x))), or given a `norm`, x + the same of norm(x).

    `windows` promises that `attend` is no more than that attention.
    """
    packed, x = norm_linear(x, norm, qkv, dim, heads)
    out = attend(*unpack_qkv(packed.unflatten(3, (3, num_heads, heads.padded))))
    return linear_add(out.flatten(3), heads, False, proj, None if norm is None else x)
