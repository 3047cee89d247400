"""The condition number of the neural tangent kernel (Chen et al. 2021)."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean

import torch
from torch import Tensor, nn

from attnzoo.seeding import seeded
from restorers.diagnostics.probe import Probe, measuring
from restorers.diagnostics.samples import patches, photos

REPEATS, SAMPLES, SIDE = 3, 16, 32
_COLUMNS_AT_ONCE = 2**18  # of the gradients, in float64

Fresh = Callable[[int], nn.Module]
"""Builds a model untrained, from a seed."""


@torch.inference_mode(False)
def ntk_condition(net: nn.Module, inputs: Tensor) -> float:
    """λ_max / λ_min of GGᵀ, where row i of G is the gradient of the summed output for input i.

    Args:
        net: Run in eval mode. The gradient is that of its parameters with "weight" in their name.
        inputs: A batch.
    """
    weights = named_weights(net)
    if not weights:
        raise ValueError('the NTK needs parameters with "weight" in their name: the model has none')
    rows = weights[0].new_empty(len(inputs), sum(weight.numel() for weight in weights))
    with measuring(net, rows.device), torch.enable_grad(), ExitStack() as undo:
        for frozen in (weight for weight in weights if not weight.requires_grad):
            frozen.requires_grad_(True)
            undo.callback(frozen.requires_grad_, False)
        for row, sample in zip(rows, inputs, strict=True):
            total = net(sample[None].to(rows, copy=True)).sum()
            gradients = torch.autograd.grad(total, weights, materialize_grads=True)
            torch.cat([gradient.flatten() for gradient in gradients], out=row)
    kernel = rows.new_zeros(len(rows), len(rows), dtype=torch.float64)
    for part in rows.split(_COLUMNS_AT_ONCE, 1):
        wide = part.double()
        kernel += wide @ wide.T
    if not kernel.isfinite().all():
        raise FloatingPointError("the model's gradients are not finite")
    smallest, largest = torch.linalg.eigvalsh(kernel)[[0, -1]].tolist()
    return largest / smallest if smallest > 1e-14 * largest else math.inf


@torch.inference_mode(False)
def mean_ntk_condition(probe: Probe, fresh: Fresh | None = None) -> float:
    """The mean over three draws of 16 patches, and of the weights if `fresh` can build them."""
    images, conditions = photos(probe.channels), []
    for seed in range(REPEATS):
        with seeded(seed):
            net = probe.net if fresh is None else fresh(seed).to(probe.device, probe.dtype)
        conditions.append(ntk_condition(net, patches(images, SAMPLES, SIDE, seed)))
    return fmean(conditions)


def named_weights(net: nn.Module) -> list[nn.Parameter]:
    return [weight for name, weight in net.named_parameters() if "weight" in name]
