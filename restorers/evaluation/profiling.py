"""`restorers.profile`: the cost of a block, a preset or a trained model."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

import attnzoo
from restorers.configs.fields import Names, Source
from restorers.devices import Device, pick_device
from restorers.evaluation.cost import Cost, block_cost, restorer_cost
from restorers.models import build
from restorers.models.limits import within_limits
from restorers.models.opening import kind_of, open_model
from restorers.user_blocks import (
    failure_in_user_code,
    options_with_blocks_loaded,
    with_blocks_loaded,
)

BLOCK_DIM = 180


def profile(
    model: nn.Module | Source,
    *,
    size: int | tuple[int, int] = 64,
    backend: str | None = None,
    blocks: Names = None,
    device: Device = None,
    **options: Any,
) -> Cost:
    """Parameters, MACs, latency and peak memory for one input.

    Args:
        model: A block's name, `my_file.py:MyBlock`, a preset, or a model as for `evaluate`.
        size: The input's side, or its height and width.
        backend: One from `attnzoo.backend_status`. By default the fastest.
        blocks, device: As for `load` and `train`.
        **options: The block's, preset's or file's. A block's `dim` is 180 unless given.
    """
    size = (size, size) if isinstance(size, int) else size
    if min(size) < 1:
        raise ValueError(f"the size must be positive, not {size}")
    device = pick_device(device)
    try:
        with attnzoo.use_backend(backend) if backend else nullcontext():
            return _cost(model, size, blocks, device, options)
    except (TypeError, NotImplementedError) as error:  # wrong options, or a wrong `forward`
        name = type(model).__name__ if isinstance(model, nn.Module) else model
        raise ValueError(failure_in_user_code(error) or f"{name}: {error}") from error


def _cost(
    model: Any, size: tuple[int, int], blocks: Any, device: torch.device, options: dict[str, Any]
) -> Cost:
    kind = kind_of(model)
    if kind == "block":
        dim = options.pop("dim", BLOCK_DIM)
        name = with_blocks_loaded(model)
        block = within_limits(lambda: attnzoo.build(name, dim, **options))
        return block_cost(block, dim, size, device)
    if kind == "preset":
        model, options = build(model, **options_with_blocks_loaded(options)), {}
    elif isinstance(model, nn.Module):
        model = copy.deepcopy(model)
        if open_model(model, default_scale=1).in_channels is None:
            dim = options.get("dim", getattr(model, "dim", None))
            if dim is None:
                raise ValueError(f"pass dim= to say how wide the {type(model).__name__} block is")
            return block_cost(model, dim, size, device)
    opened = open_model(model, options.pop("scale", None), blocks, default_scale=1, **options)
    return restorer_cost(opened, size, device)
