"""The modules that sit between a host's layer and a block. They keep no state between calls."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Bridge(nn.Module):
    """Takes the place of a host's attention, and answers its calls with `block`."""

    def __init__(self, block: nn.Module, replaced: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.proj_drop = getattr(replaced, "proj_drop", nn.Identity())
        self.training = replaced.training

    def on_tokens(self, x: Tensor, height: int, width: int) -> Tensor:
        y = self.block(x.reshape(-1, height, width, x.shape[-1]))
        return self.proj_drop(y).contiguous().view(x.shape)


class MapSize(NamedTuple):
    """Travels from a Swin layer to its attention in place of the mask."""

    height: int
    width: int

    def to(self, *_: Any, **__: Any) -> "MapSize":
        return self


class WindowBridge(Bridge):
    """For a Swin layer whose window is set to one pixel, so that it hands over the whole map."""

    def forward(self, x: Tensor, mask: Any = None, rpi: Any = None) -> Tensor:
        return self.on_tokens(x, *(rpi if mask is None else mask))


class TokenBridge(Bridge):
    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        return self.on_tokens(x, height, width)


class MapBridge(Bridge):
    def forward(self, x: Tensor) -> Tensor:
        return self.block(x.contiguous())


class ChannelsFirstBridge(Bridge):
    def forward(self, x: Tensor) -> Tensor:
        return self.block(x.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
