"""A network's steps, on anyone's modules: fused where those are plain, and called where not."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..dispatch.fusable import FUSIONS, fusing
from ..ops.precision import compute_dtype
from . import operators
from .padding import Padding, aligned
from .weights import Conv, Linear, Norm, has_hooks, read


def register(forward: Callable[..., Tensor], fusion: Callable[..., Tensor | None]) -> None:
    """Offers `residual` a faster way through the modules that have this `forward`.

    Args:
        forward: A class's method, such as `Mlp.forward`.
        fusion: Given the module, x and `norm=`, returns x + module(norm(x)), or None to decline.
    """
    FUSIONS[forward] = fusion


def stream(x: Tensor) -> Tensor:
    """A map as the residual stream: in the type that layers compute in, and as wide as pays."""
    return aligned(x.shape[-1], x).pad(x.to(compute_dtype(x)))


def residual(x: Tensor, norm: nn.Module, module: nn.Module, dim: int) -> Tensor:
    """x + module(norm(x)), on a stream of `dim` real channels."""
    fusion = FUSIONS.get(type(module).forward) if fusing() and not has_hooks(module) else None
    weights = None if fusion is None else read(norm, Norm)
    if fusion is not None and weights is not None and len(weights.weight) == dim:
        fused = fusion(module, x, norm=weights)
        if fused is not None:
            return fused
    padding = Padding(dim, x.shape[-1])
    real = norm(padding.crop(x))
    y, name = module(real), type(module).__name__
    if not isinstance(y, Tensor):
        raise ValueError(f"{name} must return one tensor, not a {type(y).__name__}")
    if y.shape != real.shape:
        raise ValueError(
            f"{name} must keep the shape (B, H, W, C), but turned "
            f"{tuple(real.shape)} into {tuple(y.shape)}"
        )
    return x + padding.pad(y).to(x.dtype)


def normalize(x: Tensor, norm: nn.Module, dim: int) -> Tensor:
    """norm(x), on a stream of `dim` real channels."""
    weights, padding = read(norm, Norm), Padding(dim, x.shape[-1])
    if weights is not None and len(weights.weight) == dim:
        return operators.layer_norm(x, weights)
    return padding.pad(norm(padding.crop(x)).to(x.dtype))


def convolve(
    x: Tensor, conv: Any, *, shuffle: int = 1, residual: Tensor | None = None, exact: bool = False
) -> Tensor:
    """Applies an `nn.Conv2d` to a (B, H, W, C) map or stream.

    Args:
        x: The input.
        conv: The convolution.
        shuffle: The factor of a pixel shuffle that follows.
        residual: What is added last.
        exact: Keeps the result out of mixed precision, for a convolution that touches the image.
    """
    weights = read(conv, Conv)
    if weights is None or (shuffle > 1 and residual is not None):
        return operators.convolve.__wrapped__(x, conv, shuffle, residual, exact)  # type: ignore[attr-defined]
    return operators.convolve(x, weights, shuffle, residual, exact)


def mlp(x: Tensor, norm: Norm, fc1: nn.Module, fc2: nn.Module) -> Tensor | None:
    """x + fc2(gelu(fc1(norm(x)))), or None if a layer has to be called."""
    first, second = read(fc1, Linear), read(fc2, Linear)
    if first is None or second is None:
        return None
    return operators.mlp(x, norm, first, second, aligned(len(first.weight), x))


def gated_mlp(
    x: Tensor, norm: Norm, fc1: nn.Module, conv: nn.Module, fc2: nn.Module
) -> Tensor | None:
    """x + Restormer's gated feed-forward of norm(x), or None if a layer has to be called."""
    first, depthwise, second = read(fc1, Linear), read_depthwise(conv), read(fc2, Linear)
    if first is None or depthwise is None or second is None:
        return None
    padding = aligned(second.weight.shape[1], x)
    return operators.gated_mlp(x, norm, first, depthwise, second, padding)


def read_depthwise(conv: nn.Module) -> Conv | None:
    weights = read(conv, Conv)
    single = weights is not None and weights.weight.shape[:2] == (weights.groups, 1)
    return weights if single else None
