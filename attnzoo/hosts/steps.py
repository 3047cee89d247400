"""The steps that fast paths are written in. They take a host's modules, and (B, H, W, C) maps.

Where a step takes a `Norm` or None, it follows the fusions: given one, it returns x + f(norm(x)),
and otherwise f(x). `residual` makes that choice for a layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..fusion import READERS, Conv, Linear, Norm, operators
from ..fusion.layers import read_depthwise
from ..fusion.padding import Padding, aligned
from ..fusion.weights import read
from ..ops.box import Box, Size
from ..ops.precision import compute_dtype
from .adapter import Declined

Branch = Callable[[Tensor, Norm | None], Tensor]


def as_map(tokens: Tensor, size: Any) -> Tensor:
    """(B, H·W, C) as a dense (B, H, W, C)."""
    return tokens.reshape(tokens.shape[0], size[0], size[1], tokens.shape[2]).contiguous()


def _unusual(module: Any, wanted: str) -> Declined:
    return Declined(f"it has an unusual {type(module).__name__} in place of {wanted}")


def linear(module: Any) -> Linear:
    """The weights of an `nn.Linear`, or of a 1×1 `nn.Conv2d`."""
    if is_pointwise(module):
        return Linear(module.weight.flatten(1), module.bias)
    if (weights := read(module, Linear)) is None:
        raise _unusual(module, "a linear layer")
    return weights


def joined(*modules: Any) -> Linear:
    """Linear layers that take the same input, as one whose outputs are theirs side by side."""
    weights, biases = zip(*map(linear, modules), strict=True)
    return Linear(torch.cat(weights), None if biases[0] is None else torch.cat(biases))


def is_convolution(module: Any) -> bool:
    """Whether it is an `nn.Conv2d`, and of no subclass but ours."""
    return isinstance(module, nn.Conv2d) and type(module) in READERS


def is_pointwise(conv: Any) -> bool:
    plain = is_convolution(conv) and conv.groups == 1 and conv.padding == (0, 0)
    return plain and conv.kernel_size == conv.stride == (1, 1)


def norm(module: Any) -> Norm:
    """The weights of an `nn.LayerNorm`."""
    if (weights := read(module, Norm)) is None:
        raise _unusual(module, "a LayerNorm")
    return weights


def depthwise(module: Any) -> Conv:
    """The weights of a 3×3 depthwise `nn.Conv2d`."""
    if (weights := read_depthwise(module)) is None:
        raise _unusual(module, "a 3×3 depthwise convolution")
    return weights


def is_gelu(module: Any) -> bool:
    return type(module) is nn.GELU and module.approximate == "none"


def drops(drop_path: Any) -> bool:
    """Whether a `DropPath`, or the `nn.Identity` or None in its place, may change its input."""
    idle = drop_path is None or type(drop_path) is nn.Identity or not drop_path.training
    return not idle and getattr(drop_path, "drop_prob", 1) != 0


def residual(x: Tensor, weights: Norm, branch: Branch, drop_path: Any = None) -> Tensor:
    """x + drop_path(branch(norm(x))). Under autocast the sum keeps x's type, as a host's does."""
    dropping = drops(drop_path)
    if not dropping and x.dtype == compute_dtype(x):
        return branch(x, weights)
    y = branch(normalize(x, weights), None)
    return x + (drop_path(y) if dropping else y)


def normalize(x: Tensor, weights: Norm) -> Tensor:
    return operators.layer_norm(x, weights)


def _unpadded(size: int) -> Padding:
    return Padding(size, size)


def project(x: Tensor, weights: Linear, before: Norm | None = None) -> Tensor:
    """linear(x), or linear(before(x))."""
    return operators.norm_linear(x, before, weights, _unpadded(len(weights.weight)))[0]


def project_add(x: Tensor, weights: Linear, onto: Tensor | None, gelu: bool = False) -> Tensor:
    """onto + linear(x), where x may pass through a GELU first."""
    return operators.linear_add(x, _unpadded(x.shape[-1]), gelu, weights, onto)


def convolve(x: Tensor, conv: Any, onto: Tensor | None = None) -> Tensor:
    """onto + conv(x), for any module that takes (B, C, H, W): by a kernel, where there is one."""
    if is_pointwise(conv):
        return project_add(x, linear(conv), onto)
    weights = read(conv, Conv)
    if weights is not None and weights.groups == 1:
        y = operators.convolve_tiles(x, weights)
    elif weights is not None and read_depthwise(conv) is not None:
        y = operators.depthwise_conv(x, weights, _unpadded(x.shape[3]), False)
    else:
        y = conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return y if onto is None else onto + y


def attention(
    x: Tensor,
    before: Norm | None,
    qkv: Linear,
    proj: Linear,
    num_heads: int,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """proj(attend(q, k, v)). On a GPU a head may end in zero channels, so give `attend` a scale."""
    heads = aligned(proj.weight.shape[1] // num_heads, x)
    return operators.attention_layer(x, before, qkv, proj, num_heads, heads, attend)


def windows(
    x: Tensor,
    before: Norm | None,
    qkv: Linear,
    proj: Linear,
    table: Tensor,
    window: Size,
    shift: Size,
    scale: float,
) -> Tensor:
    """`attention` within Swin's windows, with a bias `table` of (heads, rows, columns)."""
    heads, box = aligned(proj.weight.shape[1] // len(table), x), Box.fixed(window, shift)
    return operators.window_layer(x, before, qkv, proj, len(table), heads, table, box, float(scale))


def channels(
    x: Tensor, before: Norm | None, qkv: Linear, conv: Conv, proj: Linear, temperature: Tensor
) -> Tensor:
    """Restormer's attention between channels, with one `temperature` for each head."""
    return operators.channel_layer(x, before, qkv, conv, proj, temperature)


def swin_mask(size: Any, window: int, shift: int, like: Tensor) -> Tensor:
    """(windows, queries, keys): -100 between the parts of a window that a roll has joined."""
    places = torch.arange(window, device=like.device) >= window - shift
    apart = (places[:, None] != places).to(like.dtype) * -100
    rows = apart[:, None, :, None].expand(-1, window, -1, window).reshape(window**2, -1)
    columns = apart.repeat(window, window)
    mask = like.new_zeros(size[0] // window, size[1] // window, window**2, window**2)
    mask[-1], mask[:, -1], mask[-1, -1] = rows, columns, rows.minimum(columns)
    return mask.flatten(0, 1)


def swin_table(flat: Tensor, window: tuple[int, int]) -> Tensor:
    """Swin's (offsets, heads) table, as the `bias` of `ops.window_attention`."""
    return flat.T.contiguous().view(-1, 2 * window[0] - 1, 2 * window[1] - 1)


def mlp(x: Tensor, before: Norm | None, fc1: Linear, fc2: Linear) -> Tensor:
    """fc2(gelu(fc1(x)))"""
    padding = aligned(len(fc1.weight), x)
    if before is not None:
        return operators.mlp(x, before, fc1, fc2, padding)
    hidden = operators.norm_linear(x, None, fc1, padding)[0]
    return operators.linear_add(hidden, padding, True, fc2, None)


def gated_mlp(x: Tensor, before: Norm | None, fc1: Linear, conv: Conv, fc2: Linear) -> Tensor:
    """fc2(gelu(a) · b), where a and b are the halves of conv(fc1(x))."""
    padding = aligned(fc2.weight.shape[1], x)
    if before is not None:
        return operators.gated_mlp(x, before, fc1, conv, fc2, padding)
    hidden = operators.norm_linear(x, None, fc1, padding)[0]
    gated = operators.depthwise_conv(hidden, conv, padding, True)
    return operators.linear_add(gated, padding, False, fc2, None)


def local_mlp(x: Tensor, before: Norm | None, fc1: Linear, conv: Any, fc2: Linear) -> Tensor:
    """fc2(h + gelu(conv(h))), where h is gelu(fc1(x)), for a depthwise `nn.Conv2d` of any size."""
    plain = is_convolution(conv) and conv.groups == conv.in_channels == conv.out_channels
    plain = plain and conv.padding_mode == "zeros" and conv.dilation == conv.stride == (1, 1)
    if not plain:
        raise _unusual(conv, "a depthwise convolution")
    hidden = operators.gelu_and_local(project(x, fc1, before), conv.weight, conv.bias)
    return project_add(hidden, fc2, None if before is None else x)


def feed_forward(module: Any) -> Branch:
    """Swin's `Mlp` as a branch: fused if it is fc1, a GELU and fc2, and otherwise called."""
    idle = (nn.Dropout, nn.Identity)
    parts = [name for name, part in module._modules.items() if not isinstance(part, idle)]
    if sorted(parts) == ["act", "fc1", "fc2"] and is_gelu(module.act):
        return lambda x, before: mlp(x, before, linear(module.fc1), linear(module.fc2))
    return called(lambda x: module(x.flatten(1, 2)).reshape(x.shape))


def called(function: Callable[[Tensor], Tensor]) -> Branch:
    """A branch that has no fusion."""
    return lambda x, before: function(x) if before is None else x + function(normalize(x, before))
