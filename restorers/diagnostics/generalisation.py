"""SRGA (Liu et al. 2023): how far a model's deepest features move under a new degradation."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from scipy.ndimage import gaussian_filter
from scipy.optimize import brentq
from torch import Tensor, nn

from attnzoo.suggest import unknown
from restorers.diagnostics import samples
from restorers.diagnostics.probe import Model, Probe, probed
from restorers.tasks.base import Degradation

PATCHES, SIDE, COMPONENTS = 800, 16, 300
BLUR, NOISE = 1.0, 15 / 255  # σ, in the input's pixels and of its range
SHAPES = (0.2, 10.0)
UPSAMPLERS = ("upsampler", "conv_before_upsample", "upsample")  # ours, then SwinIR's and its kin's
_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
_BATCH = 16


class GeneralisedGaussian(NamedTuple):
    """The density ∝ exp(−|x / alpha|^beta)."""

    alpha: float
    beta: float

    @classmethod
    def with_deviation(cls, sigma: float, beta: float) -> "GeneralisedGaussian":
        return cls(sigma * math.exp((math.lgamma(1 / beta) - math.lgamma(3 / beta)) / 2), beta)

    @classmethod
    def fit(cls, values: Tensor) -> "GeneralisedGaussian":
        """By the first two absolute moments, of the values within 5σ."""
        values = values.flatten().double()
        values = values[values.abs() <= 5 * values.square().mean().sqrt()]
        if not values.any():
            raise ValueError("SRGA needs features that differ between patches, and these don't")
        sigma, spread = float(values.square().mean().sqrt()), float(values.abs().mean())

        def excess(beta: float) -> float:
            moments = math.lgamma(1 / beta) + math.lgamma(3 / beta) - 2 * math.lgamma(2 / beta)
            return moments - 2 * math.log(sigma / spread)

        low, high = SHAPES
        beta = low if excess(low) <= 0 else high if excess(high) >= 0 else brentq(excess, low, high)
        return cls.with_deviation(sigma, beta)

    def srga(self, test: "GeneralisedGaussian") -> float:
        """log10(KL(self ‖ test) + 1e-5) + 5."""
        (a1, b1), (a2, b2), lgamma = self, test, math.lgamma
        normalisers = math.log(b1 * a2 / (b2 * a1)) + lgamma(1 / b2) - lgamma(1 / b1)
        moment = math.exp(b2 * math.log(a1 / a2) + lgamma((b2 + 1) / b1) - lgamma(1 / b1))
        divergence = 0 if self == test else max(normalisers - 1 / b1 + moment, 0)
        return math.log10(divergence + 1e-5) + 5


def srga(reference: Tensor, test: Tensor) -> float:
    """The SRGA of two sets of features, which is 0 for equal sets.

    Args:
        reference, test: (patches, ...), on the usual inputs and on the degraded ones.
    """
    return _distribution(reference).srga(_distribution(test))


def srga_scores(
    model: Model,
    *,
    layer: str | None = None,
    patches: int = PATCHES,
    patch_size: int = SIDE,
    degrade: Degradation | None = None,
    track: Callable[[Sequence[Tensor]], Iterable[Tensor]] = iter,
) -> dict[str, float]:
    """The SRGA for added "blur" and for added "noise".

    Args:
        model, degrade, track: As for `shift_errors`.
        layer: Its input is the features. By default the upsampler, or else the last convolution.
        patches, patch_size: How many patches, and their side.
    """
    probe = probed(model)
    images = samples.photos(probe.channels, probe.scale, degrade)
    largest = min(side for image in images for side in image.shape[1:])
    if patches < 2 or not 1 <= patch_size <= largest:
        raise ValueError(
            f"SRGA needs 2 or more patches of 1 to {largest} pixels, not {patches} of {patch_size}"
        )
    name = feature_layer(probe, layer)
    if name is None:
        raise ValueError("SRGA found no upsampler or convolution in the model: name a layer")
    module = probe.net.get_submodule(name)
    blurred = [torch.from_numpy(gaussian_filter(x.numpy(), (0, BLUR, BLUR))) for x in images]
    usual, blurry = (samples.patches(each, patches, patch_size, 0) for each in (images, blurred))
    noisy = usual + NOISE * torch.randn(usual.shape, generator=torch.Generator().manual_seed(0))
    reference, blur, noise = (
        _distribution(torch.cat([_input_of(module, probe, x) for x in track(each.split(_BATCH))]))
        for each in (usual, blurry, noisy)
    )
    return {"blur": reference.srga(blur), "noise": reference.srga(noise)}


@torch.no_grad()
def feature_layer(probe: Probe, name: str | None = None) -> str | None:
    """This name, or else that of the upsampler or the last convolution that runs, if any."""
    layers = dict(probe.net.named_modules())
    if name is not None and name not in layers:
        raise unknown("layer", name, layers)
    convolutions = [key for key, x in layers.items() if isinstance(x, _CONVOLUTIONS)]
    # An upsampler with no convolution may only enlarge the image, for a skip connection.
    upsamplers = [f"{root}{key}" for root in ("", "model.") for key in UPSAMPLERS]
    learned = [
        key for key in upsamplers if any(f"{x}.".startswith(f"{key}.") for x in convolutions)
    ]
    named = learned if name is None else [name]
    ran: list[str] = []
    with ExitStack() as hooks:
        for key in named + (convolutions if name is None else []):
            record = partial(lambda key, *_: ran.append(key), key)
            hooks.enter_context(layers[key].register_forward_pre_hook(record))
        probe.try_out(probe.channels)
    if name is not None and not ran:
        raise ValueError(f"the model never calls its layer {name!r}: name another")
    return next((key for key in named if key in ran), ran[-1] if ran else None)


@torch.no_grad()
def _input_of(module: nn.Module, probe: Probe, images: Tensor) -> Tensor:
    seen: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if first is None or len(first) % len(images):
            raise ValueError("SRGA needs a layer whose input is a tensor with the batch first")
        seen[:] = [first.reshape(len(images), -1).to("cpu", copy=True)]

    with module.register_forward_pre_hook(keep, with_kwargs=True):
        probe(images)
    return seen[0]


def _distribution(features: Tensor) -> GeneralisedGaussian:
    """Of the first principal components, found from the small Gram matrix of the patches."""
    rows = torch.as_tensor(features).detach().reshape(len(features), -1)
    if not rows.isfinite().all():
        raise FloatingPointError("SRGA's features are not finite")
    gram = rows.new_zeros(len(rows), len(rows), dtype=torch.float64)
    for part in rows.split(4096, 1):
        centred = part.double() - part.double().mean(0)
        gram += centred @ centred.T
    variances, directions = torch.linalg.eigh(gram)
    kept = max(min(COMPONENTS, len(rows) - 1, rows.shape[1]), 1)
    return GeneralisedGaussian.fit(directions[:, -kept:] * variances[-kept:].clamp(min=0).sqrt())
