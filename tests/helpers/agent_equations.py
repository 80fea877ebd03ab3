"""The agents' update equations in plain torch, for one member, on the raw weight tensors."""

import math

import torch
from torch.distributions import Normal
from torch.nn import functional

from tdtorch.data import Batch

OBS_SIZE, ROW_COUNT = 3, 12


def randomize(algorithm):
    """Replace the zero heads, and make target networks differ from their critics."""
    for parameter in algorithm.parameters():
        parameter.data.normal_(std=0.4)
    return algorithm.double()


def create_batch(seed_count, action):
    shape = seed_count, ROW_COUNT
    terminated, truncated = torch.rand(2, *shape) < 0.2
    return Batch(
        obs=torch.randn(*shape, OBS_SIZE),
        action=action,
        reward=torch.randn(shape),
        next_obs=torch.randn(*shape, OBS_SIZE),
        discount=0.9 * ~terminated,
        log_prob=-torch.rand(shape) * 3,
        rho=2 * torch.rand(shape),
        not_done=1.0 * ~(terminated | truncated),
        elapsed=torch.randint(3, shape),
        follow_on=1 + 3 * torch.rand(shape),
    )


class Member:
    """A differentiable copy of one member of a stacked ReLU network."""

    def __init__(self, network, index):
        self.network, self.index = network, index
        self.weights = {
            name: x[index].detach().clone().requires_grad_()
            for name, x in network.named_parameters()
        }

    def apply_layer(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def compute_features(self, *inputs):
        x = torch.cat(inputs, -1)
        for name in (key[:-5] for key in self.weights if key[:4] == "body" and key[-4:] == "bias"):
            x = self.apply_layer(name, x)
            x = functional.layer_norm(x, x.shape[-1:]).relu()
        return x

    def predict(self, *inputs):
        return self.apply_layer("head", self.compute_features(*inputs))[:, 0]

    def predict_secondary(self, *inputs):
        return self.apply_layer("secondary_head", self.compute_features(*inputs).detach())[:, 0]

    def compute_policy_outputs(self, obs):
        return self.apply_layer("network.2", self.apply_layer("network.0", obs).relu())

    def assert_ascends(self, objective):
        """Check that the stacked network's gradient is minus that of the mean `objective`."""
        weights = list(self.weights.values())
        expected = torch.autograd.grad(-objective.mean(), weights, retain_graph=True)
        assert any(gradient.abs().max() > 1e-4 for gradient in expected)
        for parameter, gradient in zip(self.network.parameters(), expected, strict=True):
            torch.testing.assert_close(parameter.grad[self.index], gradient, atol=1e-9, rtol=1e-7)


def compute_value_objective(rule, value, next_value, secondary, reward, discount, rho=1.0):
    """Return per-row terms whose gradient is the update of `rule`."""
    error = (reward + discount * next_value - value).detach()
    if rule == "td":
        return rho * error * value
    h = secondary.detach()
    on_value = h if rule == "gtd2" else error
    return rho * (on_value * value - discount * h * next_value) + (rho * error - h) * secondary


def compute_emphasis(rule, network, batch, rho, gamma, time_scale):
    """Return the state weights, and per-row terms whose gradient is the emphasis's update."""
    inputs, next_inputs = (
        (obs, 3 - 6 * torch.exp(-elapsed[:, None] / time_scale))
        for obs, elapsed in ((batch.obs, batch.elapsed), (batch.next_obs, batch.elapsed + 1))
    )
    interest, is_start = 1 - gamma, batch.elapsed == 0
    output, next_output = network.predict(*inputs), network.predict(*next_inputs)
    emphasis = torch.where(is_start, interest, interest + output.detach().relu())
    error = interest + gamma * rho * emphasis - (interest + next_output.detach().relu())
    variate = gamma * (1 - rho) * emphasis
    objective = error * next_output + variate * output
    if rule != "semi-gradient":
        secondary = network.predict_secondary(*next_inputs)
        h = secondary.detach()
        objective = h * next_output if rule == "gem" else objective
        objective = objective - gamma * rho * h * output * ~is_start + (error - h) * secondary
        objective = objective + variate * network.predict_secondary(*inputs)
    return emphasis / interest, batch.not_done * objective


class GaussianActor:
    """A tanh-Gaussian policy on [low, high]."""

    def __init__(self, outputs, low, high):
        self.mean, raw_scale = outputs.chunk(2, -1)
        self.std = 0.05 + 0.95 * torch.sigmoid(raw_scale + 1)
        self.bias, self.scale = (high + low) / 2, (high - low) / 2

    def encode(self, action):
        return (action - self.bias) / self.scale

    def compute_log_prob(self, action):
        unit = self.encode(action)
        density = Normal(self.mean, self.std).log_prob(unit.atanh())
        return (density - torch.log(self.scale * (1 - unit**2))).sum(-1)

    def estimate_value(self, action_value, noise):
        return action_value(torch.tanh(self.mean + self.std * noise))

    def compute_entropy(self, noise):
        return -self.compute_log_prob(
            self.bias + self.scale * torch.tanh(self.mean + self.std * noise)
        )

    def compute_penalty(self):
        return 0.3 * self.mean.square().sum(-1)

    def compute_entropy_deficit(self, entropy, per_component):
        size = len(self.scale)
        return (size * per_component + self.scale.log().sum() - entropy) / size


class SoftmaxActor:
    """A categorical policy on start, start + 1, ..."""

    def __init__(self, outputs, start):
        self.probs, self.start = outputs.softmax(-1), start

    def encode(self, action):
        return torch.eye(self.probs.shape[1])[action - self.start]

    def compute_log_prob(self, action):
        return (self.encode(action) * self.probs).sum(-1).log()

    def estimate_value(self, action_value, noise):
        actions = (torch.full([ROW_COUNT], self.start + i) for i in range(self.probs.shape[1]))
        return sum(self.probs[:, i] * action_value(self.encode(a)) for i, a in enumerate(actions))

    def compute_entropy(self, noise):
        return -(self.probs * self.probs.log()).sum(-1)

    def compute_penalty(self):
        return 0.0

    def compute_entropy_deficit(self, entropy, per_component):
        return 0.3 * math.log(self.probs.shape[1]) - entropy
