import copy

import numpy as np
import optimizer_loop
import pytest
import torch
from reference import ALL, EMPHASES, TRACES, VALUES
from torch.optim.lr_scheduler import ConstantLR, SequentialLR, StepLR

import tdtorch
from tdtorch.linear import learn
from tdtorch.nn import LinearCritic

pytestmark = pytest.mark.usefixtures("float64")
SCHEDULERS = {
    "none": lambda _: None,
    "exponential": lambda opt: tdtorch.ExponentialHorizonLR(opt, 30),
    "regularized": lambda opt: tdtorch.RegularizedExponentialLR(opt, 60),
    "sequence": lambda opt: SequentialLR(
        opt,
        [ConstantLR(opt, 0.5), tdtorch.RegularizedExponentialLR(opt, 9), StepLR(opt, 3)],
        [8, 20],
    ),
}


def create_episodes(count, seed):
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.normal(size=(2, count, 3)) / 2
    terminated, truncated = rng.random((2, count)) < 0.15
    reward, rho = rng.random((2, count))
    return tdtorch.Transitions(
        obs=obs,
        next_obs=next_obs,
        reward=reward,
        rho=2 * rho,
        terminated=terminated,
        truncated=truncated,
    )


def step_optimizer(name, critic, optimizer, scheduler, data):
    columns = data.obs, data.next_obs, data.discount(0.9), data.rho
    obs, next_obs, discount, rho = data.for_emphasis(0.9) if name in EMPHASES else columns
    for t in range(len(data)):
        reward = 0.7 if name in EMPHASES else data.reward[t]
        row = obs[t], next_obs[t], reward, discount[t], rho[t], 0.5, 0.7
        optimizer_loop.train_on_rows(name, optimizer, critic, [row], scheduler)
        if name in TRACES:
            optimizer.reset(data.truncated[t])


@pytest.mark.parametrize(
    ("name", "schedule", "bias"),
    [
        *[(name, "exponential", index % 2 == 0) for index, name in enumerate(ALL)],
        *[("TDRC", schedule, True) for schedule in ("none", "regularized", "sequence")],
    ],
)
def test_learn_equals_optimizer_steps_and_interleaves_with_them(name, schedule, bias):
    critic = LinearCritic(3, bias=bias)
    torch.nn.init.normal_(critic.head.weight)
    states = []
    for compiled in (False, True):
        critic_copy = copy.deepcopy(critic)
        optimizer = optimizer_loop.build_optimizer(name, critic_copy)
        scheduler = SCHEDULERS[schedule](optimizer)
        for part, count in enumerate((4, 1, 25, 6)):
            data = create_episodes(count, part)
            if compiled and part in (1, 2):
                options = {"weight": 0.5, "interest": 1 if name in VALUES else 0.7}
                learn(optimizer, data, gamma=0.9, scheduler=scheduler, **options)
            else:
                step_optimizer(name, critic_copy, optimizer, scheduler, data)
        last_epoch = scheduler.last_epoch if scheduler else 0
        states.append([critic_copy.state_dict(), optimizer.param_groups[-1]["lr"], last_epoch])
        optimizer_loop.save_and_load(optimizer.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=1e-12)


def test_unsupported_optimizer_raises_before_any_update():
    data = create_episodes(5, 0)
    with pytest.raises(ValueError, match="plain SGD"):
        learn(
            optimizer_loop.build_optimizer("TD", LinearCritic(3), base=torch.optim.Adam),
            data,
            gamma=0.9,
        )
    optimizer = optimizer_loop.build_optimizer("TD", optimizer_loop.build_critic("TD"))
    scheduler = tdtorch.ExponentialHorizonLR(optimizer, 5)
    with pytest.raises(ValueError, match="one weight per feature"):
        learn(optimizer, data, gamma=0.9, scheduler=scheduler)
    assert scheduler.last_epoch == 0
