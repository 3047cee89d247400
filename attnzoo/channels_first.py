"""Blocks in code whose maps are (B, C, H, W)."""

from torch import Tensor, nn


class ChannelsFirst(nn.Module):
    """Wraps a block so that it takes and returns (B, C, H, W).

    The result is contiguous, or `channels_last` if the input is, which then costs no copy.

    Args:
        block: A module for (B, H, W, C) maps.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        if not isinstance(block, nn.Module):
            raise TypeError(f"ChannelsFirst wraps a block from attnzoo.build, not {block!r}")
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        dim = getattr(self.block, "dim", None)
        if x.ndim != 4 or dim not in (None, x.shape[1]):
            raise ValueError(f"expected (B, {dim or 'C'}, H, W), but got {tuple(x.shape)}")
        y = self.block(x.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
        return y.contiguous() if x.is_contiguous() else y
