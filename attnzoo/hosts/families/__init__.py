"""One adapter for each family of hosts. The first that matches a module takes it."""

from ..adapter import Adapter
from .dat import DATChannel, DATSpatial
from .hat import HAT, Overlapping
from .own import Own
from .restormer import Restormer
from .swin import SRFormer, Swin2SR, SwinIR
from .timm import TimmSwin

ADAPTERS: tuple[type[Adapter], ...] = (
    Own,
    SwinIR,
    Swin2SR,
    SRFormer,
    HAT,
    Overlapping,
    TimmSwin,
    DATSpatial,
    DATChannel,
    Restormer,
)
