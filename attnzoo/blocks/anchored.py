import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..dispatch.fusable import fusable
from ..ops import normalize_heads
from ..ops.attention import attend_within
from ..ops.box import Box, Size, pair
from ..ops.precision import no_autocast, wide_dtype
from ..registry import register
from .base import positive, whole
from .heads import MultiHead, QKVOptions
from .order import padded, round_up
from .qkv import swin_linear

HIDDEN = 512  # of the network that makes a bias


class CosineStripes(nn.Module):
    """Swin V2's attention within stripes, between the map and its anchors in either direction."""

    def __init__(self, heads: int, stripe: tuple[int, int], shifted: bool, stride: int) -> None:
        super().__init__()
        self.stripe, self.stride = stripe, stride
        shift = [side // stride // 2 * stride * shifted for side in stripe]
        # The bias is built by axes, as kernels read it: `window_bias` would cost two more copies.
        self.box = Box(*(span._replace(paired=True) for span in Box.fixed(stripe, shift)))
        self.logit_scale = nn.Parameter(torch.full((heads,), math.log(10)))
        self.position = nn.Sequential(
            nn.Linear(2, HIDDEN), nn.ReLU(inplace=True), nn.Linear(HIDDEN, heads, bias=False)
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, from_anchors: bool) -> Tensor:
        q = normalize_heads(q, self.logit_scale.clamp(max=math.log(100)).exp())
        bias = self.table()
        for axis, side in ((2, self.stripe[1]), (1, self.stripe[0])):
            counts = (side // self.stride, side) if from_anchors else (side, side // self.stride)
            query, key = (torch.arange(count, device=q.device) for count in counts)
            index = query[:, None] - key + counts[1] - 1
            bias = bias.index_select(axis, index.flatten())
        return attend_within(self.box, q, normalize_heads(k), v, bias, scale=1.0)

    def table(self) -> Tensor:
        """By a query's place in its stripe minus a key's, each counted on its own map."""
        like, axes = self.logit_scale, []
        for side in self.stripe:
            anchors = side // self.stride
            reach = side - 1 - (side - anchors) // 2
            steps = torch.arange(reach + 2 - side - anchors, reach + 1, device=like.device)
            offsets = steps.to(wide_dtype(like)) * 8 / max(reach, 1)
            axes.append(offsets.sign() * offsets.abs().log1p() / math.log(8))
        pairs = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 1)
        with no_autocast(like):
            table = self.position(pairs.to(like))
        return 16 * table.T.to(wide_dtype(like)).sigmoid().unflatten(1, [len(x) for x in axes])

    def table_macs(self) -> int:
        entries = math.prod(side + side // self.stride - 1 for side in self.stripe)
        return entries * HIDDEN * (2 + len(self.logit_scale))


@register(
    "anchored",
    aliases=("grl",),
    paper="Li et al. 2023 (GRL)",
    complexity="O(N·h·w/stride²)",
    departures=(
        "All channels take stripes, where GRL gives half to windows and adds a convolution. "
        "The default stripe is smaller than GRL's 64×64"
    ),
)
class AnchoredAttention(MultiHead):
    """Coarse anchors attend to a stripe, and then the stripe to its anchors (GRL).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size: A stripe's (rows, columns), which odd layers exchange.
        anchor_stride: The side of the cell of pixels whose mean makes an anchor.
        layer_index: The layer's place in its group. The last two of every four are shifted.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: Size = (16, 32),
        anchor_stride: int = 2,
        layer_index: int = 0,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        Box.fixed(window_size).check()
        self.window_size = pair("window", window_size)
        self.layer_index = whole("layer_index", layer_index)
        self.anchor_stride = self.multiple = positive("anchor_stride", anchor_stride)
        if any(side % anchor_stride for side in self.window_size):
            raise ValueError(
                f"window_size {window_size} must be a multiple of anchor_stride ({anchor_stride})"
            )
        self.qkv = swin_linear(dim, 3 * dim, self.qkv_options["qkv_bias"])
        self.proj, self.anchor = swin_linear(dim, dim), swin_linear(dim, dim)
        self.stripe = self.window_size[::-1] if layer_index % 2 else self.window_size
        stripes = (self.num_heads, self.stripe, layer_index % 4 >= 2, anchor_stride)
        self.gather, self.scatter = CosineStripes(*stripes), CosineStripes(*stripes)

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        order, heads = padded(x, self.anchor_stride), (self.num_heads, self.head_dim)
        x = order.apply(x)
        q, k, v = self.qkv(x).unflatten(3, (3, *heads)).unbind(3)
        anchors = self.anchor(self.pool(x)).unflatten(3, heads)
        out = self.attend(*self.apply_qk_norm(q, k), v, anchors)
        return self.apply_proj_drop(order.undo(self.proj(out.flatten(3))))

    def pool(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x.permute(0, 3, 1, 2), self.anchor_stride).permute(0, 2, 3, 1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, anchors: Tensor) -> Tensor:
        summaries = self.gather(anchors, k, v, from_anchors=True)
        return self.scatter(q, anchors, summaries, from_anchors=False)

    def _macs(self, height: int, width: int) -> int:
        height, width = (round_up(side, self.anchor_stride) for side in (height, width))
        anchors = height * width // self.anchor_stride**2
        each = self.dim + 4 * Box.fixed(self.stripe).keys_per_query(height, width)
        tables = 2 * self.gather.table_macs()
        return self.dim * (4 * height * width * self.dim + anchors * each) + tables
