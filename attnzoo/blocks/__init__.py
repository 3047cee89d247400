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
from .overlapping import OverlappingAttention
from .rectangle import RectangleAttention
from .permuted import PermutedAttention
from .anchored import AnchoredAttention
from .grid import GridAttention
from .category import CategoryAttention
from .topk import TopKAttention
from .linear import LinearAttention
from .none import NoAttention
from .conv import ConvMixer

BUILT_IN.update(info(name).cls for name in names())

__all__ = [
    "AdaptiveAttention",
    "AnchoredAttention",
    "Attention",
    "CategoryAttention",
    "ChannelAttention",
    "ConvMixer",
    "DownsampledAttention",
    "GlobalAttention",
    "GridAttention",
    "GroupAttention",
    "GroupLayer",
    "LiftingLayer",
    "LinearAttention",
    "NoAttention",
    "OverlappingAttention",
    "PermutedAttention",
    "QKVAttention",
    "QKVOptions",
    "RectangleAttention",
    "SlidingAttention",
    "TEAttention",
    "TopKAttention",
    "WindowAttention",
]
