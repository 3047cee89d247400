"""SCUNet's Swin layer, which takes (B, H, W, C) maps and has names of its own."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...fusion import Norm
from .. import steps
from ..adapter import Adapter, HostAttention, has, holds, noise, other_parts, weights_of
from ..bridge import MapBridge

TABLE = "relative_position_params"


class SCUNet(Adapter):
    looks_for = f"SCUNet: `msa` with embedding_layer, linear and {TABLE}"

    @staticmethod
    def matches(layer: Any) -> bool:
        msa = getattr(layer, "msa", None)
        sizes = ("window_size", "n_heads", "scale", "type")
        return holds(msa, nn.Linear, "embedding_layer", "linear") and has(msa, TABLE, *sizes)

    @property
    def shift(self) -> int:
        return 0 if self.layer.msa.type == "W" else self.layer.msa.window_size // 2

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        x = steps.residual(x.contiguous(), steps.norm(layer.ln1), self.attention, layer.drop_path)
        return steps.residual(x, steps.norm(layer.ln2), self.feed_forward, layer.drop_path)

    def attention(self, x: Tensor, norm: Norm | None) -> Tensor:
        msa = self.layer.msa
        weights = steps.linear(msa.embedding_layer), steps.linear(msa.linear), getattr(msa, TABLE)
        return steps.windows(x, norm, *weights, msa.window_size, self.shift, msa.scale)

    def feed_forward(self, x: Tensor, norm: Norm | None) -> Tensor:
        fc1, act, fc2 = self.layer.mlp
        if not steps.is_gelu(act):
            return steps.called(self.layer.mlp)(x, norm)
        return steps.mlp(x, norm, steps.linear(fc1), steps.linear(fc2))

    def sample(self) -> tuple[Any, ...]:
        msa = self.layer.msa
        return (noise(1, msa.window_size, 2 * msa.window_size, msa.linear.in_features),)

    def read(self) -> HostAttention:
        msa = self.layer.msa
        return HostAttention(
            msa.linear.in_features,
            msa.n_heads,
            "window",
            weights_of(qkv=msa.embedding_layer, proj=msa.linear) | {"bias": getattr(msa, TABLE)},
            {"window_size": msa.window_size, "shift": self.shift},
            scale=msa.scale,
            lost=other_parts(msa, "embedding_layer", "linear", TABLE),
        )

    def place(self) -> Mapping[str, Any]:
        level = re.search(r"m_(?:down|up)(\d)", self.name)
        place = {"level": int(level[1]) - 1 if level else 3 * ("m_body" in self.name)}
        return place | {"layer_index": int(self.shift > 0)}  # each has a parent of its own

    def install(self, block: nn.Module, exact: bool) -> None:
        self.layer.msa = MapBridge(block, self.layer.msa)
