"""LPIPS (Zhang et al. 2018), version 0.1 with AlexNet, from the `lpips` package."""

import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from restorers.data.images import as_floats, with_channels
from restorers.devices import true_float32


@cache
def network() -> nn.Module:
    """The first call ever has torchvision download AlexNet."""
    try:
        from lpips import LPIPS
    except ImportError as error:
        raise ValueError("LPIPS needs an extra: pip install 'attnzoo[lpips]'") from error
    try:
        # Standard output is for results, and the package calls torchvision in an old way.
        with (
            redirect_stdout(sys.stderr),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
        ):
            return LPIPS(net="alex", verbose=False)
    except (OSError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"LPIPS needs AlexNet's weights, which could not be loaded ({error}): put "
            "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth in "
            f"{Path(torch.hub.get_dir(), 'checkpoints')}"
        ) from error


@torch.no_grad()
def lpips(image: np.ndarray, reference: np.ndarray, device: torch.device) -> float:
    x, y = (
        torch.tensor(with_channels(as_floats(each / 255), 3), device=device).permute(2, 0, 1)[None]
        for each in (image, reference)
    )
    with true_float32(device):
        return network().to(device)(y, x, normalize=True).item()
