"""Runs a kernel variant on seeded input, and compares it with the portable path in float64."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .registry import BACKENDS, OPERATORS
from .variants import Map, Variant, Weight, leaves, mapped

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
SLACK = 3  # beyond the tolerance, a kernel may be this many times as far off as torch is
LOSS_SCALE = 1 / 32  # keeps the sums over all pixels within float16's range
TIMED_CALLS = 5


class Verdict(NamedTuple):
    """What a check found. Errors are relative, and times are of one call on the check's input."""

    kernel: str
    fault: str | None = None
    error: float | None = None
    torch_error: float | None = None
    ms: float | None = None
    torch_ms: float | None = None
    slower: bool = False
    """It is right, but torch's own kernel for the job is faster."""
    final: bool = True
    """False for an exception, which may come from a full disk or a compiler that was stopped."""


class Trial:
    """The caller forces the `portable` backend, in a thread with torch's default settings."""

    def __init__(self, variant: Variant) -> None:
        backend = BACKENDS[variant.backend]
        assert backend.checks is not None
        self.variant, self.operator = variant, OPERATORS[variant.operator]
        self.kernel = backend.kernels[variant.operator]
        self.size = backend.checks.input_size(variant.device)
        self.random = torch.Generator(variant.device).manual_seed(0)
        sizes, usual = self.operator.sizes, self.size[1:]
        by_name = {} if sizes is None else sizes(usual, *variant.arguments)
        self.args = tuple(
            mapped(partial(self._drawn, by_name.get(name, usual)), x)
            for name, x in zip(self.operator.arguments, variant.arguments, strict=True)
        )
        self.described = leaves(variant.arguments)
        real_channels = self.operator.real_channels
        self.real = None if real_channels is None else real_channels(*self.args)
        for x, described in zip(leaves(self.args), self.described, strict=True):
            if isinstance(described, Map):
                x.copy_(self._without_padding(x))
        # Attention that isn't smooth chooses its keys, so there its output jumps too.
        self.jumps = self.operator.role == "attention"
        smooth = self.operator.smooth if variant.gradients or self.jumps else None
        self.mask = None if smooth is None else smooth(*self.args)
        self.noise: dict[Any, Tensor] = {}
        self.given: list[bool] = []  # for each output, whether the portable path gives it
        self.exact = self._by_image(exact=True)

    def verdict(self, timed: bool) -> Verdict:
        """Launches the kernel. What it raises is the caller's to report."""
        first, second = (self._results(self.kernel.run, self.args, self.mask) for _ in range(2))
        error, name = self._error(first), str(self.variant)
        repeated = len(first) if self.kernel.repeatable_gradients else sum(self.given)
        pairs = zip(first[:repeated], second, strict=False)
        if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs):
            return Verdict(name, "gave two different results for one input", error)
        doubtful = not error <= TOLERANCE[self.variant.dtype]
        own = self._error(self._by_image(exact=False)) if doubtful or timed else None
        if doubtful and not (own is not None and error <= SLACK * own < math.inf):
            return Verdict(name, f"is wrong, by a relative error of {error:.2g}", error, own)
        if not (timed or self.kernel.rivals_torch):
            return Verdict(name, None, error, own)
        ours, theirs = map(self._milliseconds, (self.kernel.run, self.operator.call))
        slower = self.kernel.rivals_torch and ours >= theirs
        return Verdict(name, None, error, own, ours, theirs, slower)

    def _drawn(self, sides: tuple[int, int], x: Any) -> Any:
        options: dict[str, Any] = {"generator": self.random, "device": self.variant.device}
        if isinstance(x, Weight):
            # None is near zero, where it would hide a fault. A layer's sums keep a size of 1.
            signs = torch.randn(x.shape, **options).sign()
            fan_in = math.prod(x.shape[1:]) if len(x.shape) in (2, 4) else 1
            values = signs * (0.5 + torch.rand(x.shape, **options)) * fan_in**-0.5
            return values.to(self.variant.dtype).to(x.dtype)
        size = self.size[0], *sides
        if isinstance(x, Map) and not x.dtype.is_floating_point:  # it lists pixels
            return torch.randint(math.prod(sides), (*size, *x.shape), dtype=x.dtype, **options)
        if isinstance(x, Map):
            # White noise alone would average out, and leave pooled keys and cosines near zero.
            regions = torch.randn(self.size[0], 3, 3, x.spacing, **options)
            rows, columns = (torch.arange(n, device=regions.device) * 3 // n for n in sides)
            values = torch.randn(*size, x.spacing, **options) + regions[:, rows][:, :, columns]
            memory = values.new_empty(x.offset + values.numel(), dtype=x.dtype)
            wide = memory[x.offset :].view_as(values).copy_(values.to(self.variant.dtype))
            return wide[..., : math.prod(x.shape)].unflatten(3, x.shape)
        return 0.2 if x is float else x

    def _without_padding(self, x: Tensor) -> Tensor:
        return x if self.real is None or x.shape[-1:] != self.real.shape else x * self.real

    def _results(
        self, function: Callable[..., Any], args: Any, mask: Tensor | None, exact: bool = False
    ) -> list[Tensor]:
        """The outputs, then the gradient of each argument that wants one."""
        described, inputs = iter(self.described), []

        def leaf(x: Any) -> Any:
            wanted = next(described)
            if isinstance(x, Tensor):
                x = x.double() if exact and x.is_floating_point() else x
                x = x.detach().requires_grad_(wanted.requires_grad)
                inputs.extend([(x, wanted)] * wanted.requires_grad)
            return x

        args, dtype = mapped(leaf, args), None if exact else self.variant.autocast
        autocast = torch.autocast(self.variant.device.type, dtype) if dtype else nullcontext()
        with torch.set_grad_enabled(self.variant.gradients), autocast:
            outputs = leaves(function(*args))
        self.given = self.given or [y is not None for y in outputs]
        outputs = [y for y, given in zip(outputs, self.given, strict=True) if given]
        results = [_masked(y.detach(), mask if self.jumps else None) for y in outputs]
        if inputs:
            used = [y for y in outputs if y.requires_grad]
            douts = [self._output_gradient(y.detach(), mask) for y in used]
            grads = torch.autograd.grad(used, [x for x, _ in inputs], douts, materialize_grads=True)
            for grad, (_, kind) in zip(grads, inputs, strict=True):
                results.append(self._without_padding(grad) if isinstance(kind, Map) else grad)
        return results

    def _output_gradient(self, y: Tensor, mask: Tensor | None) -> Tensor:
        """With `y` in it, a gradient that is one long sum can't come near zero by chance."""
        shape = y.shape[1:]
        if shape not in self.noise:
            self.noise[shape] = torch.randn(shape, generator=self.random, device=y.device)
        return _masked((y + self.noise[shape].to(y.dtype)) * LOSS_SCALE, mask)

    def _by_image(self, exact: bool) -> list[Tensor]:
        """The portable path's results. It takes one image at a time, to need little memory."""
        parts = []
        for image in (slice(n, n + 1) for n in range(self.size[0])):
            cuts = (image if isinstance(x, Map) else ... for x in self.described)
            args = mapped(lambda x, cuts=cuts: _cut(x, next(cuts)), self.args)  # type: ignore[misc]
            parts.append(self._results(self.operator.call, args, _cut(self.mask, image), exact))
        learned = [x for x in self.described if isinstance(x, Map | Weight) and x.requires_grad]
        summed = [False] * sum(self.given) + [isinstance(x, Weight) for x in learned]
        return [
            torch.stack(each).sum(0) if add else torch.cat(each)
            for each, add in zip(zip(*parts, strict=True), summed, strict=True)
        ]

    def _error(self, results: list[Tensor]) -> float:
        """The worst result's. In an output, one wrong pixel counts, however many are right."""
        errors = []
        # A gradient that is truly zero is measured against the output's.
        floor = 0.01 * LOSS_SCALE * self.exact[0].numel() ** 0.5
        for index, (found, exact) in enumerate(zip(results, self.exact, strict=True)):
            if found.shape != exact.shape:
                return math.inf
            difference = found - exact
            errors.append(difference.norm() / exact.norm().clamp(min=floor))
            if index < sum(self.given):
                errors.append(difference.abs().max() / exact.abs().max().clamp(min=0.01))
        return float(torch.stack(errors).max().nan_to_num(math.inf, math.inf))

    def _milliseconds(self, function: Callable[..., Any]) -> float:
        def call() -> None:
            self._results(function, self.args, self.mask)

        measure = _gpu_milliseconds if self.variant.device.type == "cuda" else _host_milliseconds
        call()
        return statistics.median(measure(call) for _ in range(TIMED_CALLS))


def _masked(y: Tensor, mask: Tensor | None) -> Tensor:
    return y if mask is None else y * mask.view(*mask.shape, *[1] * (y.ndim - 3))


def _cut(x: Any, index: Any) -> Any:
    return x[index] if isinstance(x, Tensor) else x


def _host_milliseconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _gpu_milliseconds(call: Callable[[], None]) -> float:
    """The GPU's own time, as in a CUDA graph: it is held until the host has queued all the work."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    cycles = 5e6 * _host_milliseconds(call)  # twice the host's time, at 2.5 GHz
    torch.cuda._sleep(int(cycles))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
