"""The optimizer runs whose states are stored in tests/fixtures/optimizers-N.

They use documented names only, so that every release can run them.
"""

from functools import partial

import torch
from torch.optim import SGD, Adagrad, Adam, RMSprop, lr_scheduler

import tdtorch
from tdtorch import ExponentialHorizonLR, RegularizedExponentialLR

SAVED_STEP, FINAL_STEP = 3, 7


def build_sequential_schedule(optimizer, horizon):
    phases = [RegularizedExponentialLR(optimizer, horizon), lr_scheduler.StepLR(optimizer, 1, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, phases, [5])


# Name -> optimizer class name, its options, the scheduler factory and the predictions' shape.
CASES = {
    "td": ("TD", {"base": Adam}, RegularizedExponentialLR, (3,)),
    "gtd2": ("GTD2", {"base": partial(SGD, momentum=0.9)}, ExponentialHorizonLR, (3,)),
    "tdc": ("TDC", {"base": RMSprop, "secondary_lr": 0.1}, ExponentialHorizonLR, (3,)),
    "tdrc": ("TDRC", {"base": Adam, "weight_decay": 0.1}, build_sequential_schedule, (3,)),
    "emphasis-td": ("EmphasisTD", {"base": Adagrad}, ExponentialHorizonLR, (3,)),
    "gem": ("GEM", {"weight_decay": 0.1}, ExponentialHorizonLR, (3,)),
    "tdec": ("TDEC", {}, RegularizedExponentialLR, (3,)),
    "tderc": ("TDERC", {"base": Adam, "secondary_decay": 2.0}, ExponentialHorizonLR, (3,)),
    "td-lambda": ("TDLambda", {"base": Adam}, ExponentialHorizonLR, (3,)),
    "td-lambda-scalar": ("TDLambda", {"lam": 0.5}, ExponentialHorizonLR, ()),
    "td-lambda-grid": ("TDLambda", {}, ExponentialHorizonLR, (2, 3)),
    "etd": ("ETD", {}, ExponentialHorizonLR, (3,)),
    "etd-lambda": ("ETD", {"lam": 0.5, "base": Adam}, RegularizedExponentialLR, (3,)),
}
SECONDARY_KEYWORDS = dict.fromkeys(["GTD2", "TDC", "TDRC"], "secondary")
SECONDARY_KEYWORDS |= dict.fromkeys(["GEM", "TDEC", "TDERC"], "next_secondary")


def build_run(name):
    """Return the layers, the optimizer and the scheduler of a case."""
    class_name, options, build_scheduler, _ = CASES[name]
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 1, dtype=torch.float64) for _ in range(2))
    for parameter in layers.parameters():
        torch.nn.init.constant_(parameter, 0.25)
    groups = [layer.parameters() for layer in layers[: 1 + (class_name in SECONDARY_KEYWORDS)]]
    optimizer = getattr(tdtorch, class_name)(*groups, lr=0.05, **options)
    return layers, optimizer, build_scheduler(optimizer, 10)


def train_steps(name, run, steps):
    class_name, _, _, shape = CASES[name]
    layers, optimizer, scheduler = run
    for step in steps:
        phases = torch.arange(7 * torch.Size(shape).numel(), dtype=torch.float64) + step / 3
        data = phases.square().sin().view(*shape, 7)
        value, next_value = (layers[0](data[..., i : i + 2])[..., 0] for i in (0, 2))
        options = {"rho": 1 + data[..., 6]}
        if class_name in SECONDARY_KEYWORDS:
            options[SECONDARY_KEYWORDS[class_name]] = layers[1](data[..., :2])[..., 0]
        optimizer.zero_grad()
        optimizer.loss(value, next_value, data[..., 4], data[..., 5].abs(), **options).backward()
        optimizer.step()
        scheduler.step()
