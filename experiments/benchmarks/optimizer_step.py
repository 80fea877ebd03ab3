"""Time one update through each optimizer beside the same update written by hand in torch.

Both sides use the same MLP, batch and torch optimizer, and are checked to reach the same weights.
They take turns in short rounds on one thread; a row holds the medians over rounds.
Usage: optimizer_step.py > optimizer_step.csv
"""

import copy
import statistics
import time
from itertools import product

import torch
from torch import nn

import tdtorch

LR = 1e-4
LAM = 0.8
SIZES = [(64, 1), (64, 32), (64, 256), (256, 256)]  # hidden width, batch
ROUNDS, ROUND_SECONDS = 21, 0.02


class Critic(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(17, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.head = nn.Linear(width, 1)
        self.secondary = nn.Linear(width, 1)

    def primary_parameters(self):
        return [*self.body.parameters(), *self.head.parameters()]

    def forward(self, obs):
        return self.head(self.body(obs)).squeeze(-1)

    def predict_with_secondary(self, obs):
        features = self.body(obs)
        return self.head(features).squeeze(-1), self.secondary(features.detach()).squeeze(-1)


def build_library_update(name, critic, base, obs, next_obs, reward, discount, rho):
    params = critic.primary_parameters()
    if name in ("TDRC", "TDERC"):
        optimizer = getattr(tdtorch, name)(params, critic.secondary.parameters(), LR, base=base)
    elif name == "TDLambda":
        optimizer = tdtorch.TDLambda(params, LR, LAM, base=base)
    else:
        optimizer = getattr(tdtorch, name)(params, LR, base=base)

    def backward_semi_gradient():
        with torch.no_grad():
            next_value = critic(next_obs)
        optimizer.loss(critic(obs), next_value, reward, discount, rho=rho).backward()

    def backward_tdrc():
        value, h = critic.predict_with_secondary(obs)
        optimizer.loss(value, critic(next_obs), reward, discount, secondary=h, rho=rho).backward()

    def backward_tderc():
        next_emphasis, h = critic.predict_with_secondary(next_obs)
        optimizer.loss(
            critic(obs), next_emphasis, reward, discount, next_secondary=h, rho=rho
        ).backward()

    return optimizer, {"TDRC": backward_tdrc, "TDERC": backward_tderc}.get(
        name, backward_semi_gradient
    )


def build_manual_update(name, critic, base, obs, next_obs, reward, discount, rho):
    params = critic.primary_parameters()
    groups = [{"params": params}]
    if name in ("TDRC", "TDERC"):
        groups.append({"params": critic.secondary.parameters(), "weight_decay": 1.0})
    follow_on_state = torch.zeros_like(reward)
    incoming_discount = torch.zeros_like(reward)
    traces = [torch.zeros(len(obs), *p.shape) for p in params] if name == "TDLambda" else []

    def backward_td(weight=rho):
        with torch.no_grad():
            target = reward + discount * critic(next_obs)
        (0.5 * (weight * (target - critic(obs)) ** 2).mean()).backward()

    def backward_etd():
        weight = rho * (1 + follow_on_state)
        follow_on_state.copy_(discount * weight)
        backward_td(weight)

    def backward_td_lambda():
        value = critic(obs)
        with torch.no_grad():
            error = (reward + discount * critic(next_obs) - value) / -len(obs)
        if len(obs) == 1:
            gradients = torch.autograd.grad(value, params, rho)
        else:
            gradients = torch.autograd.grad(value, params, rho.diag(), is_grads_batched=True)
        decay = LAM * incoming_discount * rho
        incoming_discount.copy_(discount)
        for p, trace, gradient in zip(params, traces, gradients, strict=True):
            trace.mul_(decay.view(-1, *[1] * p.ndim)).add_(gradient)
            p.grad = (error @ trace.flatten(1)).view_as(p)

    def backward_tdrc():
        value, h = critic.predict_with_secondary(obs)
        target = reward + discount * critic(next_obs)
        error = rho * (target - value).detach()
        fixed_h = h.detach()
        (rho * fixed_h * target - error * value - (error - fixed_h) * h).mean().backward()

    def backward_tderc():
        next_emphasis, h = critic.predict_with_secondary(next_obs)
        target = reward + discount * rho * critic(obs)
        error = (target - next_emphasis).detach()
        fixed_h = h.detach()
        (fixed_h * target - error * next_emphasis - (error - fixed_h) * h).mean().backward()

    losses = {
        "TD": backward_td,
        "ETD": backward_etd,
        "TDLambda": backward_td_lambda,
        "TDRC": backward_tdrc,
        "TDERC": backward_tderc,
    }
    return base(groups, lr=LR), losses[name]


def measure_update_seconds(optimizer, backward, updates):
    start = time.process_time()
    for _ in range(updates):
        optimizer.zero_grad()
        backward()
        optimizer.step()
    return (time.process_time() - start) / updates


def compare_updates(name, base, width, batch):
    torch.manual_seed(0)
    data = (
        torch.randn(batch, 17),
        torch.randn(batch, 17),
        torch.randn(batch),
        torch.full((batch,), 0.9),
        torch.rand(batch),
    )
    critic = Critic(width)
    critic_copy = copy.deepcopy(critic)
    implementations = (
        build_library_update(name, critic, base, *data),
        build_manual_update(name, critic_copy, base, *data),
    )
    estimate = min(measure_update_seconds(*implementation, 5) for implementation in implementations)
    torch.testing.assert_close(critic.state_dict(), critic_copy.state_dict(), atol=LR / 4, rtol=0)
    updates = max(1, round(ROUND_SECONDS / estimate))
    rounds = [
        [measure_update_seconds(*implementation, updates) for implementation in implementations]
        for _ in range(ROUNDS)
    ]
    ours, manual = (statistics.median(times) for times in zip(*rounds, strict=True))
    return ours, manual, statistics.median(a / b for a, b in rounds)


def main():
    torch.set_num_threads(1)
    print("optimizer,base,width,batch,tdtorch_us,by_hand_us,ratio")
    names = ["TD", "TDRC", "TDERC", "ETD", "TDLambda"]
    for name, base, (width, batch) in product(names, [torch.optim.SGD, torch.optim.Adam], SIZES):
        if name == "TDLambda" and batch > 32:  # quadratic when written by hand
            continue
        ours, manual, ratio = compare_updates(name, base, width, batch)
        row = f"{name},{base.__name__},{width},{batch},{ours * 1e6:.0f},{manual * 1e6:.0f}"
        print(f"{row},{ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
