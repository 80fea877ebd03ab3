"""What an update of `mujoco-control`'s population of 60 costs, on one core, without the simulator.

It is set beside its own matrix products, replayed alone, and beside the same updates made one run
at a time in eager torch: ordinary layers, the public optimizers and fused Adam. The three
alternate, and each figure is a median.
"""

import copy
import math
import statistics
import time
from functools import partial

import mujoco
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tdtorch
from tdtorch._utils.methods import EMPHASIS_OPTIMIZERS
from tdtorch.lightning import ActorCritic, ControlSettings
from tdtorch.nn import MLPCritic, TanhGaussianPolicy

TASKS, METHODS, SEEDS = ["Reacher-v5", "HalfCheetah-v5"], list(ControlSettings.METHODS), 10
UPDATES, REPEAT_COUNT = 20, 15
Adam = partial(torch.optim.Adam, fused=True)


class Products(TorchDispatchMode):
    """Keeps the operands of every matrix product, one pair for each shape."""

    def __init__(self):
        super().__init__()
        self.operands, self.calls = {}, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default):
            key = tuple((x.shape, x.stride()) for x in args[-2:])
            self.calls.append(
                self.operands.setdefault(key, [x.detach().clone() for x in args[-2:]])
            )
        return function(*args, **(kwargs or {}))

    def replay(self):
        for operands in self.calls:
            torch.bmm(*operands)


class EagerRun:
    """One method on one seed, as a user would write it."""

    def __init__(self, method, data, space, settings):
        inputs, self.method, self.data, self.settings = data["obs"].shape[1], method, data, settings
        self.policy = TanhGaussianPolicy(inputs, space.low, space.high)
        self.critic = MLPCritic(inputs + len(space.low), secondary=False)
        self.target = copy.deepcopy(self.critic)
        self.optimizers = [
            Adam(self.policy.parameters(), lr=settings.actor_lr),
            tdtorch.TD(self.critic.parameters(), lr=settings.critic_lr, base=Adam),
        ]
        if method in EMPHASIS_OPTIMIZERS:
            self.has_secondary = method != "semi-gradient"
            self.emphasis = MLPCritic(inputs + 1)
            params = [self.emphasis.primary_parameters(), self.emphasis.secondary_parameters()]
            kind = getattr(tdtorch, EMPHASIS_OPTIMIZERS[method])
            self.optimizers.append(kind(*params[: 1 + self.has_secondary], lr=5e-5, base=Adam))
        self.schedulers = [tdtorch.ExponentialHorizonLR(x, 10**9) for x in self.optimizers]

    def run_updates(self):
        settings = self.settings
        for update in range(UPDATES):
            rows = torch.randint(len(self.data["obs"]), (settings.batch_size + settings.envs,))
            batch = {name: field[rows] for name, field in self.data.items()}
            obs, action, next_obs = batch["obs"], batch["action"], batch["next_obs"]
            with torch.no_grad():
                old, new = list(self.target.parameters()), list(self.critic.parameters())
                torch._foreach_lerp_(old, new, settings.target_rate)
                next_value = self.target(next_obs, self.policy(next_obs).sample())
            transition = self.critic(obs, action), next_value, batch["reward"], batch["discount"]
            self.optimizers[1].loss(*transition).backward()
            if update % settings.actor_period == 0:
                policy = self.policy(obs)
                with torch.no_grad():
                    rho = (policy.log_prob(action) - batch["log_prob"]).exp()
                weight, sample = self.compute_weight(batch, rho), policy.rsample()
                bonus = -policy.log_prob(sample) - 0.3 * policy.loc.square().sum(-1)
                gain = self.critic(obs, sample) + settings.entropy * bonus
                (-weight * gain).mean().backward(inputs=list(self.policy.parameters()))
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()

    def compute_weight(self, batch, rho):
        if self.method not in EMPHASIS_OPTIMIZERS:
            return batch["follow_on"] if self.method == "ace" else 1.0
        gamma, rho = self.settings.gamma, rho.clamp(max=1_000)
        clock = 3 - 6 * (batch["elapsed"][:, None] / -100).exp()
        later = 3 + (clock - 3) * math.exp(-1 / 100)
        excess, h = self.emphasis(batch["obs"], clock, with_secondary=True)
        next_excess, next_h = self.emphasis(batch["next_obs"], later, with_secondary=True)
        emphasis = 1 - gamma + excess * (batch["elapsed"] > 0)
        weight = emphasis.detach().clamp(min=1 - gamma)
        secondary = {"next_secondary": next_h} if self.has_secondary else {}
        loss = self.optimizers[2].loss(
            emphasis, 1 - gamma + next_excess, 1 - gamma, gamma, rho=rho, **secondary
        )
        (loss - (gamma * (1 - rho) * weight * (excess + h)).mean()).backward()
        return weight / (1 - gamma)


def measure_milliseconds(function):
    start = time.process_time()
    function()
    return 1e3 * (time.process_time() - start) / UPDATES


def measure(task):
    agent = ActorCritic(task, methods=METHODS, seeds=SEEDS)
    settings, source = agent.settings, agent.data_source
    agent.prepare_training()
    agent.train_block(settings.block_size)
    population = partial(agent._runner.run, UPDATES * settings.envs)
    with Products() as products:
        population()
    batch = source.gather(source.sample_for_measurement(settings.block_size))
    data = {name: field[0] for name, field in batch._asdict().items() if field is not None}
    data = {name: field for name, field in data.items() if not name.startswith("raw")}
    runs = [EagerRun(method, data, source.collector.action_space, settings) for method in METHODS]
    contenders = population, products.replay, lambda: [run.run_updates() for run in runs]
    times = [list(map(measure_milliseconds, contenders)) for _ in range(REPEAT_COUNT)]
    ours, alone, eager = map(statistics.median, zip(*times, strict=True))
    eager *= SEEDS  # each method was timed on one seed
    print(f"{task},{ours:.1f},{alone:.1f},{eager:.0f},{ours / alone:.2f},{eager / ours:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    mujoco.set_mju_user_warning(lambda message: None)
    print("task,population_ms,products_ms,eager_ms,times_the_products,speedup_over_eager")
    for task in TASKS:
        measure(task)
