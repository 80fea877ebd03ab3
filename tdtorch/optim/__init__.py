"""Temporal-difference optimizers and step-size schedules. They need only torch."""

from tdtorch.optim.base import GradientOptimizer, TDOptimizer
from tdtorch.optim.emphasis import GEM, TDEC, TDERC, EmphasisTD, GradientEmphasis
from tdtorch.optim.lr_scheduler import ExponentialHorizonLR, RegularizedExponentialLR
from tdtorch.optim.obgd import ObGD
from tdtorch.optim.traces import ETD, TDLambda, TDRCLambda
from tdtorch.optim.values import GTD2, TD, TDC, TDRC, GradientTD

__all__ = [
    "ETD",
    "GEM",
    "GTD2",
    "TD",
    "TDC",
    "TDEC",
    "TDERC",
    "TDRC",
    "EmphasisTD",
    "ExponentialHorizonLR",
    "GradientEmphasis",
    "GradientOptimizer",
    "GradientTD",
    "ObGD",
    "RegularizedExponentialLR",
    "TDLambda",
    "TDOptimizer",
    "TDRCLambda",
]
