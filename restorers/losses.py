"""The losses that a config's `loss` can name."""

from collections.abc import Callable

from torch import nn

LOSSES: dict[str, Callable[[], nn.Module]] = {"l1": nn.L1Loss, "mse": nn.MSELoss}
"""Each makes a module of (restored, ground truth), both float32 and (B, C, H, W).

It returns a mean over the batch, so that passes and processes can share one.
"""
