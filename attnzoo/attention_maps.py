"""Where one query looks, found from a gradient, so that no block has to keep its weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import AdaptiveAttention, GroupAttention, TEAttention
from .counting import evaluating
from .symmetry import relative_error

VALUES = ("qkv", "to_qkv", "kv", "to_kv", "value", "v", "to_v", "v_proj")
OUTPUTS = ("proj", "to_out", "out_proj", "project_out")
NOT_LINEAR = (AdaptiveAttention, TEAttention, GroupAttention)  # their maps are to first order
PROBES = 8  # pixels at which to test that nothing moved


def attention_map(block: nn.Module, x: Tensor, at: tuple[int, int]) -> Tensor:
    """The weight that one query gives to each pixel's value, as (B, heads, H, W).

    Attention is linear in its values, so the weights are the gradient of a head's output with
    respect to them. That is taken between two of the block's layers, in eval mode.

    Args:
        block: Any block with a layer such as `qkv` or `value`, whose last outputs are the values,
            and one such as `proj`. Without `num_heads`, its heads are averaged into one.
        x: Its input, (B, H, W, C).
        at: The query's (row, column).
    """
    if x.ndim != 4:
        raise ValueError(f"x must be (B, H, W, C), not {tuple(x.shape)}")
    paired = isinstance(at, tuple | list) and len(at) == 2
    paired = paired and all(hasattr(i, "__index__") for i in at)
    if not (paired and all(-side <= i < side for i, side in zip(at, x.shape[1:3], strict=True))):
        raise ValueError(f"`at` must be a (row, column) within {x.shape[1]}×{x.shape[2]}, not {at}")
    with torch.inference_mode(False), torch.enable_grad(), evaluating(block):
        weights = _weights(block, x, at, lambda values: values)
        if not weights.any():
            raise ValueError(f"no value of {type(block).__name__} reaches its output at {at}")
        # Weights that change with the "values" are a gradient of queries or keys, or of a gate.
        checked = weights.isfinite().all() and not isinstance(block, NOT_LINEAR)
        if checked and not _alike(_weights(block, x, at, lambda v: 1 - 3 * v), weights):
            raise ValueError(
                f"{type(block).__name__} is not linear in the last outputs of `"
                f"{_Tap(block, VALUES).name}`, so attention_map can't take them for its values"
            )
    return weights


def _weights(
    block: nn.Module, x: Tensor, at: tuple[int, int], change: Callable[[Tensor], Tensor]
) -> Tensor:
    """The map, with the values passed through `change`."""
    first, last = _Tap(block, VALUES), _Tap(block, OUTPUTS)
    weight = next((each for each in last.layer.parameters() if each.ndim > 1), None)
    inputs = x.shape[3] if weight is None else weight.shape[1]

    def count(outputs: int) -> int:
        return outputs // 2 if first.name in ("kv", "to_kv") else inputs

    def changed(outputs: Tensor) -> Tensor:
        values = count(outputs.shape[-1])
        return torch.cat([outputs[..., :-values], change(outputs[..., -values:])], -1)

    first.change = changed
    with ExitStack() as hooks:
        for tap in (first, last):
            hooks.enter_context(tap.layer.register_forward_pre_hook(tap.before))
            hooks.enter_context(tap.layer.register_forward_hook(tap.after))
        x = x.detach().clone().requires_grad_()
        y = block(x)
    (tokens, projected), (mixed, result) = first.only_call(), last.only_call()

    query = y.new_zeros(*y.shape[:3], 1)
    query[:, at[0], at[1]] = 1
    query = _moved_back(query, y, result).to(mixed.dtype)
    width, heads = mixed.shape[-1], getattr(block, "num_heads", 1)
    values = count(projected.shape[-1])
    head_of = torch.arange(width, device=x.device) * heads // width
    weights = [
        _gradient(mixed, projected, query * (head_of == head))[..., -values:].sum(-1)
        for head in range(heads)
    ]
    return _moved_back(torch.stack(weights, -1) * (heads / width), tokens, x).movedim(3, 1)


class _Tap:
    """Records the input and the output of the layer with one of these names, channels last."""

    def __init__(self, block: nn.Module, names: tuple[str, ...]) -> None:
        layers = dict(block.named_children())
        self.name = next((name for name in names if name in layers), "")
        if not self.name:
            raise ValueError(
                f"attention_map needs a layer named one of {', '.join(names)}, "
                f"but {type(block).__name__} has {', '.join(layers) or 'none'}"
            )
        self.layer = layers[self.name]
        convolves = any(isinstance(part, nn.Conv1d | nn.Conv2d) for part in self.layer.modules())
        self.axis = 1 if convolves else -1
        self.change: Callable[[Tensor], Tensor] = lambda outputs: outputs
        self.seen: list[Tensor] = []

    def before(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._record(args[0].movedim(self.axis, -1)), *args[1:]

    def after(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return self._record(self.change(output.movedim(self.axis, -1)))

    def _record(self, x: Tensor) -> Tensor:
        self.seen.append(x)
        return x.movedim(-1, self.axis).clone()  # the block may change it in place

    def only_call(self) -> list[Tensor]:
        if (calls := len(self.seen) // 2) != 1:
            raise ValueError(f"attention_map needs one call of `{self.name}`, but saw {calls}")
        if self.seen[0].shape[:-1] != self.seen[1].shape[:-1]:
            raise ValueError(f"attention_map needs `{self.name}` to keep the size of its map")
        return self.seen


def _gradient(output: Tensor, source: Tensor, seed: Tensor) -> Tensor:
    seed = F.pad(seed, (0, output.shape[-1] - seed.shape[-1]))
    return torch.autograd.grad(output, source, seed, retain_graph=True, materialize_grads=True)[0]


def _alike(found: Tensor, wanted: Tensor) -> bool:
    return relative_error(found, wanted) <= max(1e-4, 2 * torch.finfo(wanted.dtype).eps)


def _moved_back(maps: Tensor, moved: Tensor, source: Tensor) -> Tensor:
    """From the layout of `moved` to that of its `source`, undoing any partition, sort or pad."""
    if _only_moved(moved, source):
        return _gradient(moved, source, maps)[..., : maps.shape[-1]]
    if not _in_place(moved, source):
        raise ValueError(
            "attention_map can't follow pixels that are both changed and moved, between "
            f"{tuple(source.shape)} and {tuple(moved.shape)}"
        )
    return maps.reshape(*source.shape[:-1], maps.shape[-1])


def _only_moved(moved: Tensor, source: Tensor) -> bool:
    """Whether each pixel is a copy of one pixel, with all its channels."""
    ones = torch.ones_like(moved[..., :1])
    copies = _gradient(moved, source, ones)
    whole = (copies == copies.abs().round()).all() and not copies[..., 1:].any()
    if not (whole and 0 < copies.sum(dtype=torch.float32) <= ones.numel()):
        return False
    marks = _gradient(moved, source, _noise(ones).expand_as(moved))
    return moved.shape[-1] == source.shape[-1] and _alike(marks, marks[..., :1].expand_as(marks))


def _in_place(changed: Tensor, source: Tensor) -> bool:
    """Whether a pixel depends most on the one in its own place, as after a norm or a gate."""
    if (len(changed), changed.shape[:-1].numel()) != (len(source), source.shape[:-1].numel()):
        return False
    noise = _noise(changed).flatten(0, -2)
    for pixel in noise[:, 0].argsort()[:PROBES]:
        seed = torch.zeros_like(noise)
        seed[pixel] = noise[pixel]
        reach = _gradient(changed, source, seed.view(changed.shape)).abs().sum(-1)
        if reach.any() and reach.argmax() != pixel:
            return False
    return True


def _noise(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like)
