"""One adapter for each family of hosts. The first that matches a module takes it."""

from ..adapter import Adapter, FastPath
from .atd import ATD
from .convolution import Convolution
from .craft import CRAFT, HighFrequencies, HybridFusion
from .dat import DATChannel, DATSpatial
from .grl import GRL
from .hat import HAT, Overlapping, ShiftMask
from .omni import OmniGroup, OmniSR
from .own import Own
from .restormer import Restormer
from .rgt import RGTGlobal, RGTLocal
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
    RGTLocal,
    RGTGlobal,
    CRAFT,
    OmniSR,
    GRL,
    ATD,
    Restormer,
)
OTHER_PARTS: tuple[type[FastPath], ...] = (
    ShiftMask,
    OmniGroup,
    HighFrequencies,
    HybridFusion,
    Convolution,
)
"""What `accelerate` also looks for, outside the layers that those take."""
