"""A training loop for any of the optimizers, on the reference's rows."""

import io

import torch
from reference import CORRECTED, EMPHASES, TRACES

import tdtorch

WITH_SECONDARY = [*CORRECTED, "TDRCLambda"]


def build_optimizer(name, critic, lr=0.05, **options):
    secondary = [critic.secondary_parameters()] if name in WITH_SECONDARY else []
    if name in [*TRACES, "TDRCLambda"]:
        options.setdefault("lam", 0.7)
    return getattr(tdtorch, name)(critic.primary_parameters(), *secondary, lr=lr, **options)


def build_critic(name, **options):
    """Build an MLP with no zero layer, so that every weight has a gradient at the first step."""
    critic = tdtorch.nn.MLPCritic(3, (5,), secondary=name in WITH_SECONDARY, **options)
    for param in critic.parameters():
        torch.nn.init.normal_(param, std=0.3)
    return critic


def to_tensors(row, dtype=None, device=None):
    return [
        torch.as_tensor(x, dtype=dtype or torch.get_default_dtype(), device=device) for x in row
    ]


def compute_loss(name, optimizer, critic, row, method="loss", **options):
    phi, next_phi, reward, discount, rho, weight, interest = row
    options |= {"rho": rho, "weight": weight}
    if name in TRACES:
        options["interest"] = interest
    if name not in WITH_SECONDARY:
        value, next_value = critic(phi), critic(next_phi)
    elif name in EMPHASES:
        value = critic(phi)
        next_value, options["next_secondary"] = critic(next_phi, with_secondary=True)
    else:
        value, options["secondary"] = critic(phi, with_secondary=True)
        next_value = critic(next_phi)
    return getattr(optimizer, method)(value, next_value, reward, discount, **options)


def train_on_rows(name, optimizer, critic, rows, scheduler=None):
    for row in rows:
        optimizer.zero_grad()
        compute_loss(
            name, optimizer, critic, to_tensors(row, device=critic.head.weight.device)
        ).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def flatten_params(params):
    return torch.cat([p.detach().flatten() for p in params])


def save_and_load(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)
