"""The contract of a block, as a test."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import symmetry
from .backends.external import many_shapes
from .blocks import Attention
from .counting import traced_block_macs
from .registry import build, info
from .seeding import seeded
from .symmetry import Transform, equivariance_error, relative_error

SIZES = ((1, 1), (7, 9), (5, 40), (16, 16))
TOLERANCE = {torch.float64: 1e-5, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
SHIFTS = tuple(Transform(shift) for shift in ((1, 0), (0, 1), (3, 2)))
TURNED_SIZES = ((7, 9), (18, 21))  # a window may cover all of the first, and hide its borders
MARGINS = (12, 24, 48)  # how far a block's border effects reach is not declared


def check_block(
    name: str,
    *,
    dim: int = 48,
    device: torch.device | str = "cpu",
    compiled: bool = True,
    **options: Any,
) -> None:
    """Raises an AssertionError that lists each way in which a registered block breaks the contract.

    `options` go to the block. With `compiled=False`, it need not compile as one graph.
    """
    subject, failures = _Subject(name, dim, torch.device(device), options), []
    for rule, check in _RULES.items():
        if check is _compiles and not compiled:
            continue
        with seeded(0):
            block = subject.build()
            try:
                check(subject, block)
            except Exception as error:
                kind = "" if isinstance(error, _Broken) else f"{type(error).__name__}: "
                first_line = str(error).strip().partition("\n")[0]
                failures.append((f"- It must {rule}: {kind}{first_line}", error))
    if failures:
        lines = [f"block {name!r} breaks the contract:", *(line for line, _ in failures)]
        raise AssertionError("\n".join(lines)) from failures[0][1]


@torch.no_grad()
def perturb(module: nn.Module, strength: float = 1.0) -> Any:
    """Moves every weight at random, since branches that start at zero would hide their faults."""
    for weight in module.parameters():
        spread = 0.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.add_(torch.randn(weight.shape).to(weight), alpha=strength * spread)
    return module


class _Broken(AssertionError):
    pass


class _Subject:
    def __init__(self, name: str, dim: int, device: torch.device, options: dict[str, Any]) -> None:
        self.info, self.dim, self.device, self.options = info(name), dim, device, options

    def build(self) -> Any:
        return perturb(build(self.info.name, self.dim, **self.options)).to(self.device).eval()

    def sides(self, block: nn.Module, size: tuple[int, int]) -> list[int]:
        return [side + -side % getattr(block, "multiple", 1) for side in size]

    def map(self, block: nn.Module, size: tuple[int, int] = (7, 9), batch: int = 2) -> Tensor:
        return torch.randn(batch, *self.sides(block, size), self.dim).to(self.device)


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise _Broken(otherwise)


def _require_close(found: Tensor, wanted: Tensor, what: str, dtype: Any = torch.float32) -> None:
    _require(found.shape == wanted.shape, f"{what} has the shape {tuple(found.shape)}")
    error = relative_error(found, wanted)
    _require(error <= TOLERANCE[dtype], f"{what} has a relative error of {error:.2g}")


def _keeps_shapes(subject: _Subject, block: nn.Module) -> None:
    for x in [*(subject.map(block, size) for size in SIZES), subject.map(block, batch=0)]:
        try:
            y = block(x)
        except Exception as error:
            raise _Broken(f"{tuple(x.shape)} raised {type(error).__name__}: {error}") from error
        _require(isinstance(y, Tensor), f"it returned a {type(y).__name__}")
        _require(y.shape == x.shape, f"{tuple(x.shape)} became {tuple(y.shape)}")
        _require(y.isfinite().all(), f"{tuple(x.shape)} gave values that are not finite")


def _keeps_input(subject: _Subject, block: nn.Module) -> None:
    x = subject.map(block)
    given = x.clone()
    with torch.no_grad():
        block(given)
    _require(torch.equal(given, x), "the input changed")


def _separates_images(subject: _Subject, block: nn.Module) -> None:
    x = subject.map(block)
    _require_close(block(x)[1:], block(x[1:]), "an image in a batch, against the same one alone,")


def _ignores_strides(subject: _Subject, block: nn.Module) -> None:
    x = subject.map(block)
    permuted = x.permute(0, 3, 2, 1).contiguous().permute(0, 3, 2, 1)
    _require_close(block(permuted), block(x), "the result for a permuted tensor")


def _takes_tokens(subject: _Subject, block: nn.Module) -> None:
    if isinstance(block, Attention):
        x = subject.map(block)
        tokens = block(x.flatten(1, 2), size=x.shape[1:3])
        _require_close(tokens, block(x).flatten(1, 2), "the result for tokens")


def _runs_in_any_precision(subject: _Subject, block: nn.Module) -> None:
    x = subject.map(block)
    wanted = copy.deepcopy(block).double()(x.double())
    for dtype in TOLERANCE:
        y = copy.deepcopy(block).to(dtype)(x.to(dtype))
        _require(y.dtype == dtype, f"{dtype} became {y.dtype}")
        _require_close(y, wanted, f"the result in {dtype}", dtype)


def _gradients(block: nn.Module, call: Callable[..., Tensor], x: Tensor) -> list[Tensor]:
    """The output, then the gradients of the input and of every trained weight."""
    leaves = {"the input": x.clone().requires_grad_()}
    leaves |= {name: p for name, p in block.named_parameters() if p.requires_grad}
    y = call(leaves["the input"])
    dout = torch.arange(y.numel()).sin().view(y.shape).to(y)
    gradients = torch.autograd.grad(y, list(leaves.values()), dout, allow_unused=True)
    for name, gradient in zip(leaves, gradients, strict=True):
        _require(gradient is not None, f"{name} gets no gradient")
        _require(gradient.isfinite().all(), f"the gradient of {name} is not finite")
    return [y, *gradients]


def _trains(subject: _Subject, block: nn.Module) -> None:
    x = subject.map(block)
    with torch.inference_mode():
        block(x)
    _gradients(block, block.train(), x)


def _autocasts(subject: _Subject, block: nn.Module) -> None:
    x = subject.map(block)
    for dtype in (torch.bfloat16, torch.float16):
        y = _gradients(block, torch.autocast(x.device.type, dtype)(block), x)[0]
        _require_close(y, block(x), f"the result under {dtype}", dtype)


def _compiles(subject: _Subject, block: nn.Module) -> None:
    x = subject.map(block)
    with many_shapes():
        graph = torch.compile(block, fullgraph=True, dynamic=False, backend="aot_eager")
        found = _gradients(block, graph, x)
    wanted = _gradients(block, block, x)
    _require_close(found[0], wanted[0], "the compiled result")
    ours, theirs = (torch.cat([x.flatten() for x in side[1:]]) for side in (found, wanted))
    _require_close(ours, theirs, "the compiled gradient")


def _reloads(subject: _Subject, block: nn.Module) -> None:
    x, other = subject.map(block), subject.build()
    other.load_state_dict(block.state_dict())
    _require_close(other(x), block(x), "a new block with the same state")


def _counts_truly(subject: _Subject, block: Any) -> None:
    if hasattr(block, "macs"):
        # Not at 1×1, where einsum turns a product over the pixels into an elementwise one.
        for height, width in (subject.sides(block, size) for size in SIZES[1:]):
            declared = block.macs(height, width)
            traced = traced_block_macs(block, subject.dim, height, width)
            _require(declared == traced, f"{declared:,} at {height}×{width}, traced {traced:,}")


def _commutes_with_shifts(subject: _Subject, block: nn.Module) -> None:
    if "translation" not in symmetry.declared(block):
        return
    block, patch = block.double(), torch.randn(1, 12, 12, subject.dim).to(subject.device).double()
    for margin in MARGINS:
        # On a blank ground, sums over the whole map don't change with a shift either.
        more = subject.sides(block, (12 + 2 * margin,) * 2)[0] - 12 - margin
        x = F.pad(patch, (0, 0, margin, more, margin, more))
        error = max(equivariance_error(block, x, shift, margin=margin) for shift in SHIFTS)
        if error <= TOLERANCE[torch.float64]:
            return
    raise _Broken(f"the relative error is {error:.2g}, even {margin} pixels from the border")


def _commutes_with_turns_and_flips(subject: _Subject, block: nn.Module) -> None:
    maps = [subject.map(block, size).double() for size in TURNED_SIZES]
    for name, transforms in (("rotation", symmetry.TURNS), ("flip", symmetry.FLIPS)):
        if name in symmetry.declared(block):
            block = block.double()
            error = max(equivariance_error(block, x, move) for x in maps for move in transforms)
            _require(error <= TOLERANCE[torch.float64], f"a {name} has an error of {error:.2g}")


_RULES: dict[str, Callable[[_Subject, Any], None]] = {
    "keep the shape (B, H, W, C) at any size": _keeps_shapes,
    "leave its input as it is": _keeps_input,
    "treat each image of a batch by itself": _separates_images,
    "take an input with any strides": _ignores_strides,
    "take tokens with size=(H, W)": _takes_tokens,
    "run in every floating-point type": _runs_in_any_precision,
    "train, also after a call under inference_mode": _trains,
    "run under autocast": _autocasts,
    "compile as one graph, unless you pass compiled=False": _compiles,
    "keep all its weights in its state_dict": _reloads,
    "declare the MACs that it does": _counts_truly,
    "have the translation symmetry that it declares": _commutes_with_shifts,
    "have the rotation and flip symmetries that it declares": _commutes_with_turns_and_flips,
}
