"""One adapter for each family of hosts. The first that matches a module takes it."""

from ..adapter import Adapter, FastPath
from .convolution import Convolution
from .dat import DATChannel, DATSpatial
from .hat import HAT, Overlapping, ShiftMask
from .own import Own
from .restormer import Restormer
from .scunet import SCUNet
from .swin import SRFormer, Swin2SR, SwinIR
from .timm import TimmSwin
from .uformer import Uformer

ADAPTERS: tuple[type[Adapter], ...] = (
    Own,
    SwinIR,
    Swin2SR,
    SRFormer,
    HAT,
    Overlapping,
    TimmSwin,
    Uformer,
    SCUNet,
    DATSpatial,
    DATChannel,
    Restormer,
)
OTHER_PARTS: tuple[type[FastPath], ...] = (ShiftMask, Convolution)
"""What `accelerate` also looks for, outside the layers that those take."""
