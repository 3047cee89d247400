"""What changes from step to step. Steps count from 0."""

import math

from restorers.training.config import Training


def learning_rate(config: Training, step: int) -> float:
    """A linear warm-up, `constant_steps` at `lr`, then a cosine down to `min_lr`."""
    warmup, constant = config.warmup_steps, config.constant_steps
    if warmup > config.steps:  # a recipe cut short by --steps would never reach `lr`
        warmup, constant = config.steps // 10, constant if constant < config.steps // 2 else 0
    if step < warmup:
        return config.lr * (step + 1) / warmup
    decay_from = warmup + constant
    if step < decay_from:
        return config.lr
    done = (step - decay_from) / (config.steps - decay_from)
    return config.min_lr + (config.lr - config.min_lr) * (1 + math.cos(math.pi * done)) / 2


def ema_decay(config: Training, step: int) -> float:
    """Lower at first, or a short run's EMA would still be mostly its random start."""
    return min(config.ema, step / (step + 10))
