"""`match`: each row is resized until it has the baseline's parameters or MACs."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from restorers.ablation.config import AblationConfig
from restorers.ablation.rows import Settings
from restorers.terminal import short_count
from restorers.training.run import Run

TOLERANCE = 0.02
DIM, RATIO = "model.dim", "model.mlp_ratio"
_MOST_STRETCH = 2  # of the feed-forward; further, the row would be another backbone

Cost = Callable[[int, float], int]  # by width and mlp_ratio


def matched_sizes(study: AblationConfig) -> dict[str, Settings]:
    """By label. A row that sets its own size keeps it."""
    if not study.match:
        return {}
    with torch.random.fork_rng(devices=[]):
        target = _cost(study, _built(study, study.baseline_label, {}))
        free = (label for label in study.rows if not sets_its_size(study, label))
        return {label: _sized(study, label, target) for label in free}


def sets_its_size(study: AblationConfig, label: str) -> bool:
    return bool({DIM, RATIO} & study.settings(label).keys())


def _built(study: AblationConfig, label: str, settings: Settings) -> Any:
    return Run(study.run(label, 0, settings), Path()).build()


def _cost(study: AblationConfig, net: Any) -> int:
    if study.match == "params":
        return sum(weight.numel() for weight in net.parameters())
    return net.macs(study.latency_size, study.latency_size)


def _sized(study: AblationConfig, label: str, target: int) -> Settings:
    """By the feed-forward alone where that will do, since the rest then stays paired by seed."""

    @cache
    def cost(dim: int, ratio: float) -> int:
        return _cost(study, _built(study, label, {DIM: dim, RATIO: ratio}))

    config = _built(study, label, {}).config
    dim, ratio = config["dim"], config["mlp_ratio"]
    if abs(cost(dim, ratio) / target - 1) <= TOLERANCE / 10:
        return {}
    reached = cost(dim, ratio / _MOST_STRETCH) <= target <= cost(dim, ratio * _MOST_STRETCH)
    width = dim if reached else _nearest_width(cost, dim, ratio, target)
    fitted = _fitted_ratio(partial(cost, width), width, ratio, target)
    if abs(cost(width, fitted) / target - 1) > TOLERANCE:
        raise ValueError(
            f"{label} can't match the baseline's {short_count(target)} {study.match}: the nearest "
            f"is {short_count(cost(width, fitted))}, with dim {width}. Change its options, or give "
            "it a size of its own with `set: {model.dim: N}`"
        )
    return {RATIO: fitted} if width == dim else {DIM: width, RATIO: fitted}


def _nearest_width(cost: Cost, dim: int, ratio: float, target: int) -> int:
    too_large = cost(dim, ratio) > target
    last = dim
    for width in range(dim - 1, 0, -1) if too_large else range(dim + 1, 8 * dim):
        try:
            crossed = (cost(width, ratio) > target) != too_large
        except ValueError:  # the block's heads don't divide it
            continue
        if crossed:
            return min(last, width, key=lambda each: abs(cost(each, ratio) - target))
        last = width
    return last


def _fitted_ratio(cost: Callable[[float], int], dim: int, ratio: float, target: int) -> float:
    """The cost is linear in the hidden channels. Widths are coarse, so these get more room here."""
    low = max(1, int(dim * ratio))
    here, doubled = (cost(_ratio_for(hidden, dim)) for hidden in (low, 2 * low))
    hidden, most = low + low * (target - here) / (doubled - here), _MOST_STRETCH**2
    return _ratio_for(max(1, round(min(max(hidden, low / most), low * most))), dim)


def _ratio_for(hidden: int, dim: int) -> float:
    """The shortest decimal that gives this many hidden channels."""
    ratios = (round((hidden + 0.25) / dim, digits) for digits in count(1))
    return next(ratio for ratio in ratios if int(dim * ratio) == hidden)
