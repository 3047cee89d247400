"""The diagnostics as columns of an ablation's table."""

from statistics import fmean

from torch import nn

from restorers.devices import Device
from restorers.diagnostics.equivariance import equivariance_errors
from restorers.diagnostics.generalisation import srga_scores
from restorers.diagnostics.ntk import Fresh, mean_ntk_condition
from restorers.diagnostics.probe import Probe
from restorers.tasks.base import Degradation


def table_columns(
    trained: nn.Module, fresh: Fresh, device: Device, degrade: Degradation | None = None
) -> dict[str, float]:
    """shift_error, turn_error, flip_error, ntk and srga. Lower is better in each.

    `degrade` makes the inputs that the model was trained on; the default is bicubic shrinking.
    """
    probe = Probe(trained, device)
    errors = equivariance_errors(probe, degrade=degrade)
    return {f"{kind}_error": error.of_change for kind, error in errors.items()} | {
        "ntk": mean_ntk_condition(probe, fresh),
        "srga": fmean(srga_scores(probe, degrade=degrade).values()),
    }
