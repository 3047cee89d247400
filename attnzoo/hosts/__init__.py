"""Other people's models: `accelerate` runs them faster, and `swap` changes their attention.

An accelerated layer keeps its modules and weights. Only its class changes, to a subclass whose
`forward` tries an adapter's fast path first (`subclass.py`). An exact swap does the same.

To add a host, write a file in `families/`, list its adapters in `families/__init__.py`, and list
the host in `tests/attnzoo/host_models.py`. Follow `families/swin.py`. An `Adapter` has:

- `matches(layer)`, which knows the layer by its structure, and never by its class.
- `forward(...)`, which takes the layer's arguments and restates its formula on (B, H, W, C) maps,
  from `steps` and `attnzoo.ops`. It reads the weights on each call, and keeps nothing. Where a step
  finds a module that it can't read it raises `Declined`, and the layer's own code runs.
- `sample()`, the arguments of one small call. The fast path is kept only if it then gives the
  layer's own result, in float64, in both modes, and with every weight moved.
- `read()` and `install()`, with which `swap` puts in any other block.

A part with no attention to swap, such as a feed-forward, needs only the first three: a `FastPath`.
No adapter needs to look for hooks, active `nn.Dropout` or parts replaced later: see `subclass.py`.
"""

from .accelerating import accelerate
from .adapter import Adapter, FastPath, HostAttention
from .report import AccelerationReport, LayerReport, SwapReport
from .swapping import swap

__all__ = [
    "AccelerationReport",
    "Adapter",
    "FastPath",
    "HostAttention",
    "LayerReport",
    "SwapReport",
    "accelerate",
    "swap",
]
