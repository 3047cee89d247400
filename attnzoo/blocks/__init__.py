"""The blocks. Importing this package registers them, in the order in which they are listed."""

# isort: skip_file
from ..registry import BUILT_IN, info, names
from .base import Attention
from .heads import QKVOptions
from .qkv import QKVAttention
from .global_ import GlobalAttention
from .window import WindowAttention
from .sliding import SlidingAttention
from .adaptive import AdaptiveAttention
from .downsampled import DownsampledAttention
from .tea import TEAttention
from .channel import ChannelAttention
from .group import GroupAttention
from .group_layers import GroupLayer, LiftingLayer
from .none import NoAttention
from .conv import ConvMixer

BUILT_IN.update(info(name).cls for name in names())

__all__ = [
    "AdaptiveAttention",
    "Attention",
    "ChannelAttention",
    "ConvMixer",
    "DownsampledAttention",
    "GlobalAttention",
    "GroupAttention",
    "GroupLayer",
    "LiftingLayer",
    "NoAttention",
    "QKVAttention",
    "QKVOptions",
    "SlidingAttention",
    "TEAttention",
    "WindowAttention",
]
