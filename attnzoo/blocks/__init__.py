"""The blocks. Importing this package registers them, in the order in which they are listed."""

# isort: skip_file
from .base import Attention, add_attention
from .qkv import QKVAttention
from .global_ import GlobalAttention
from .window import WindowAttention
from .sliding import SlidingAttention
from .adaptive import AdaptiveAttention
from .downsampled import DownsampledAttention
from .tea import TEAttention
from .channel import ChannelAttention

__all__ = [
    "AdaptiveAttention",
    "Attention",
    "ChannelAttention",
    "DownsampledAttention",
    "GlobalAttention",
    "QKVAttention",
    "SlidingAttention",
    "TEAttention",
    "WindowAttention",
    "add_attention",
]
