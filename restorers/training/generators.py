"""Torch's random generators, from which a block may draw as it trains."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor


def forked(device: torch.device) -> AbstractContextManager[None]:
    """What is drawn inside leaves no trace outside."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def states(device: torch.device, rank: int = 0) -> dict[str, Tensor]:
    """This process's generators, by their names in a checkpoint."""
    found = {_name("cpu", rank): torch.get_rng_state()}
    if device.type == "cuda":
        found[_name("cuda", rank)] = torch.cuda.get_rng_state(device)
    return found


def restore(
    saved: Mapping[str, Tensor], device: torch.device, rank: int, seed: int, step: int
) -> None:
    """A process that the checkpoint doesn't know gets a stream of its own."""
    if rank:  # the main one's goes on from the initial weights
        torch.manual_seed(int(np.random.default_rng([seed, step, rank]).integers(2**63)))
    if _name("cpu", rank) in saved:
        torch.set_rng_state(saved[_name("cpu", rank)])
    if device.type == "cuda" and _name("cuda", rank) in saved:
        torch.cuda.set_rng_state(saved[_name("cuda", rank)], device)


def _name(kind: str, rank: int) -> str:
    return f"random/{kind}/{rank}" if rank else f"random/{kind}"
