"""Time one update through `sequence_loss` beside the same update written by hand.

The manual version runs its recursions as NumPy loops with no autograd, which is several times
faster than a torch loop. Both use one MLP and Adam, and are checked to reach the same weights.
Usage: sequence_loss_step.py > sequence_loss_step.csv
"""

import copy
import statistics
from itertools import product

import numpy as np
import torch
from optimizer_step import LAM, LR, ROUND_SECONDS, ROUNDS, Critic, measure_update_seconds

import tdtorch

SIZES = [(8, 4), (32, 8), (128, 16), (16, 256)]  # T, N


def build_library_update(name, critic, obs, next_obs, reward, discount, truncated):
    groups = [critic.primary_parameters(), critic.secondary.parameters()][: 1 + (name == "TDRC")]
    optimizer = getattr(tdtorch, name)(*groups, lr=LR, base=torch.optim.Adam)

    def backward():
        if name == "TD":
            value, options = critic(obs), {}
        else:
            value, secondary = critic.predict_with_secondary(obs)
            options = {"secondary": secondary}
        with torch.set_grad_enabled(name == "TDRC"):
            next_value = critic(next_obs)
        transition = value, next_value, reward, discount
        optimizer.sequence_loss(*transition, LAM, truncated, **options).backward()

    return optimizer, backward


def build_manual_update(name, critic, obs, next_obs, reward, discount, truncated):
    groups = [{"params": critic.primary_parameters()}]
    if name == "TDRC":
        groups.append({"params": critic.secondary.parameters(), "weight_decay": 1.0})

    def backward():
        value, h = critic.predict_with_secondary(obs) if name == "TDRC" else (critic(obs), None)
        with torch.set_grad_enabled(name == "TDRC"):
            target = reward + discount * critic(next_obs)
        decay = (LAM * discount * ~truncated).numpy()
        advantage = target.detach().numpy() - value.detach().numpy()
        for t in reversed(range(len(decay) - 1)):
            advantage[t] += decay[t] * advantage[t + 1]
        if name == "TD":
            (torch.from_numpy(-advantage) * value).mean().backward()
            return
        fixed_h = h.detach().numpy()
        trace = fixed_h.copy()
        for t in range(1, len(decay)):
            trace[t] += decay[t - 1] * trace[t - 1]
        factors = torch.from_numpy(
            np.stack([fixed_h - trace - advantage, trace, fixed_h - advantage])
        )
        (factors[0] * value + factors[1] * target + factors[2] * h).mean().backward()

    return torch.optim.Adam(groups, lr=LR), backward


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("optimizer,T,N,tdtorch_us,by_hand_us,ratio")
    for name, shape in product(["TD", "TDRC"], SIZES):
        flags = torch.rand(2, *shape) < 0.02
        data = *torch.randn(2, *shape, 17), torch.randn(shape), 0.99 * ~flags[0], flags[1]
        critic = Critic(64)
        critic_copy = copy.deepcopy(critic)
        updates = (
            build_library_update(name, critic, *data),
            build_manual_update(name, critic_copy, *data),
        )
        estimate = min(measure_update_seconds(*update, 5) for update in updates)
        states = critic.state_dict(), critic_copy.state_dict()
        torch.testing.assert_close(*states, atol=LR / 4, rtol=0)
        count = max(1, round(ROUND_SECONDS / estimate))
        rounds = [[measure_update_seconds(*x, count) for x in updates] for _ in range(ROUNDS)]
        ours, manual = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = statistics.median(a / b for a, b in rounds)
        print(f"{name},{shape[0]},{shape[1]},{ours:.0f},{manual:.0f},{ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
