"""A fault in a user's block should show now: mending it after training would void its runs."""

import math
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor, nn

from restorers.evaluation.scoring import score
from restorers.training import generators
from restorers.training.data_module import DataModule
from restorers.training.run import Run
from restorers.training.step import TrainingStep, as_float
from restorers.user_blocks import failure_in_user_code

_MOST_BATCHES = 20  # a block may choose among its weights, by chance or by the image


def dry_run(run: Run, data: DataModule, device: torch.device) -> list[str]:
    """Train, count, reload and score the run's model once. Nothing on disk changes.

    Returns the names of the weights that got no gradient.
    """
    degraded = data.batch(0, 0, slice(2))[0].to(device)
    held_out = list(chain(*data.test.values(), *data.validation.values()))
    with generators.forked(device):
        net, other = (run.build(run.config.seed + n).to(device) for n in (0, 1))
        try:
            step = TrainingStep(
                net, loss=run.config.loss, precision=run.config.precision, cuda_graphs=False
            )
            idle = _without_gradient(step, data, device)
            net.macs(*degraded.shape[2:])
            _check_reloading(net, other, as_float(degraded))
            if held_out:
                awkward = min(held_out, key=lambda case: math.gcd(*case.read().degraded.shape[:2]))
                with suppress(FloatingPointError):  # a row that diverges is reported later
                    score(net, {"": [awkward]}, device)
        except Exception as error:
            raise ValueError(f"{run.label}: {failure_in_user_code(error) or error}") from error
    return idle


def _without_gradient(step: TrainingStep, data: DataModule, device: torch.device) -> list[str]:
    idle = {name: x for name, x in step.net.named_parameters() if x.requires_grad}
    for number in range(_MOST_BATCHES):
        degraded, ground_truth = (x.to(device) for x in data.batch(0, number, slice(2)))
        step(degraded, ground_truth, lr=0)
        if not (idle := {name: x for name, x in idle.items() if x.grad is None}):
            break
    return list(idle)


@torch.no_grad()
def _check_reloading(net: nn.Module, other: nn.Module, image: Tensor) -> None:
    """Scores come from the saved weights, so those must be the whole model."""
    other.load_state_dict(net.state_dict())
    results = []
    for model in (net, other):
        torch.manual_seed(0)  # a block may draw random numbers as it runs
        results.append(model.eval()(image))
    if not torch.allclose(results[0], results[1], atol=1e-5, equal_nan=True):
        raise ValueError(
            "the block keeps random values outside its state_dict, so a checkpoint would lose "
            "them: hold layers in nn.ModuleList, and tensors in parameters or persistent buffers"
        )
