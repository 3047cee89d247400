from typing import Unpack

from torch import Tensor

from ..dispatch.fusable import fusable
from ..ops import window_attention
from ..ops.box import Box
from ..registry import register
from .base import positive, switch, whole
from .bias import relative_bias
from .heads import MultiHead, QKVOptions
from .order import padded, round_up
from .qkv import last_outputs, swin_linear


@register(
    "permuted",
    aliases=("srformer", "psa"),
    paper="Zhou et al. 2023 (SRFormer)",
    complexity="O(N·w²/4)",
    departures="No convolution in the feed-forward. An odd side is mirrored by one pixel",
)
class PermutedAttention(MultiHead):
    """Window attention in which 2×2 pixels each give a quarter of one key and value (SRFormer).

    Args:
        dim, num_heads, **options: As for `QKVAttention`.
        window_size: The window's side, an even number.
        shifted: Whether windows start half a window in. By default, if `layer_index` is odd.
        rel_pos_bias, layer_index: As for `WindowAttention`.
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 16,
        shifted: bool | None = None,
        rel_pos_bias: bool | str = True,
        layer_index: int = 0,
        **options: Unpack[QKVOptions],
    ) -> None:
        super().__init__(dim, num_heads=num_heads, **options)
        self.window_size = self.multiple = positive("window_size", window_size)
        if window_size % 2:
            raise ValueError(f"a key is 2×2 pixels, so window_size must be even, not {window_size}")
        self.layer_index = whole("layer_index", layer_index)
        self.shifted = switch("shifted", layer_index % 2 == 1 if shifted is None else shifted)
        self.shift = window_size // 4 * 2 * self.shifted
        Box.fixed(window_size, self.shift).check()
        self.rel_pos_bias = rel_pos_bias
        bias = self.qkv_options["qkv_bias"]
        # Drawn as in `QKVAttention`, so that for one seed `proj` starts as it does there.
        self.q = last_outputs(swin_linear(dim, 3 * dim, bias), dim)
        self.proj = swin_linear(dim, dim)
        self.kv = swin_linear(dim, round_up(dim, 4) // 2, bias)
        self.coarse_bias = relative_bias(rel_pos_bias, self.num_heads, window_size // 2)

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        order = padded(x, 2)
        x = order.apply(x)
        q, (k, v) = self.q(x).unflatten(3, (self.num_heads, self.head_dim)), self.join(self.kv(x))
        out = self.attend(*self.apply_qk_norm(q, k), v)
        return self.apply_proj_drop(order.undo(self.proj(out.flatten(3))))

    def join(self, kv: Tensor) -> tuple[Tensor, ...]:
        """k and v at half the resolution. Unless 4 divides `dim`, their last channels are cut."""
        batch, height, width, channels = kv.shape
        cells = kv.reshape(batch, height // 2, 2, width // 2, 2, 2, channels // 2)
        joined = cells.permute(0, 1, 3, 5, 2, 4, 6).flatten(4)[..., : self.dim]
        return joined.unflatten(4, (self.num_heads, self.head_dim)).unbind(3)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        size, shift = self.window_size, self.shift
        return window_attention(q, k, v, size, shift, self.coarse_bias, scale=self.scale)

    def _macs(self, height: int, width: int) -> int:
        height, width = round_up(height, 2), round_up(width, 2)
        keys = Box.fixed(self.window_size).keys_per_query(height, width) // 4
        return height * width * self.dim * (2 * self.dim + round_up(self.dim, 4) // 2 + 2 * keys)
