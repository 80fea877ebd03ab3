import pytest
import torch

import tdtorch
from tdtorch import envs, linear
from tdtorch.nn import FollowOnTrace, LinearCritic

pytestmark = pytest.mark.cuda
PROBLEM = envs.random_mdp(0, distance=0.5, ending=0.1)
STEPS = envs.FiniteStream(PROBLEM, 2).take(100)


def run_sweep(device):
    features = PROBLEM.features.to(device)
    emphasis = linear.Sweep(tdtorch.TDERC, features, 0.1, 2)
    sweep = linear.Sweep(tdtorch.TDRC, features, [0.01, 0.02], 2, emphasis=emphasis)
    sweep.weight[1] += 1
    steps = [torch.tensor(column, device=device) for column in STEPS]
    records = sweep.update(*steps, record_every=10)
    sweep.load_state_dict(sweep.state_dict())
    sweep.update(*steps)
    return [records, sweep.weight, sweep.secondary_weight, emphasis.weight]


def run_learn_and_fit(device):
    data = STEPS.transitions(PROBLEM.features).to(device)
    critic = LinearCritic(5).to(device, torch.float64)
    optimizer = tdtorch.ETD(critic.primary_parameters(), lr=0.01, lam=0.5)
    for _ in range(2):
        linear.learn(optimizer, data, gamma=0.9)
    return [critic(data.obs), optimizer.follow_on, linear.fit(data, gamma=0.9)(data.obs)]


def run_follow_on(device):
    trace = FollowOnTrace([2], torch.float64).to(device)
    discount, rho = (torch.tensor(x.T, device=device) for x in (STEPS.discount, STEPS.rho))
    return [trace(discount, rho), trace(discount, rho)]


@pytest.mark.parametrize("run", [run_sweep, run_learn_and_fit, run_follow_on])
def test_cuda_results_match_cpu_and_stay_on_device(run):
    actual = run("cuda")
    assert all(tensor.is_cuda for tensor in actual)
    torch.testing.assert_close(actual, run("cpu"), check_device=False)
