"""Equivariance errors, the NTK's condition number and SRGA, for any model of images."""

from restorers.diagnostics.equivariance import equivariance_errors, shift_errors
from restorers.diagnostics.generalisation import GeneralisedGaussian, srga, srga_scores
from restorers.diagnostics.influence import dependence, learned_offsets
from restorers.diagnostics.ntk import ntk_condition

__all__ = [
    "GeneralisedGaussian",
    "dependence",
    "equivariance_errors",
    "learned_offsets",
    "ntk_condition",
    "shift_errors",
    "srga",
    "srga_scores",
]
