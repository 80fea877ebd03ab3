"""A gradient rule's predictions must depend on the right parameters."""

import copy

import pytest
import torch
from optimizer_loop import flatten_params
from reference import CORRECTED, EMPHASES
from torch import nn

import tdtorch

pytestmark = pytest.mark.usefixtures("float64")
CASES = [(name, method) for name in CORRECTED for method in ("loss", "sequence_loss")]
CASES.append(("TDRCLambda", "loss"))


class SharedTrunkCritic(nn.Module):
    def __init__(self, detach):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head, self.secondary = nn.Linear(3, 8), nn.Linear(8, 1), nn.Linear(8, 1)
        self.detach = detach

    def forward(self, obs):
        features = self.trunk(obs).tanh()
        secondary = self.secondary(features.detach() if self.detach else features)
        return self.head(features)[:, 0], secondary[:, 0]


def build_loss(name, method, critic, source_network=None, secondary_network=None, discount=0.9):
    primary = [*critic.trunk.parameters(), *critic.head.parameters()]
    optimizer = getattr(tdtorch, name)(primary, critic.secondary.parameters())
    obs, other_obs = torch.linspace(-1, 1, 30).view(2, 5, 3)

    def compute_loss():
        learned, secondary = critic(obs)
        source = (source_network or critic)(other_obs)[0]
        secondary = secondary_network(obs)[1] if secondary_network else secondary
        if name in EMPHASES:
            return getattr(optimizer, method)(
                source, learned, 1, discount, next_secondary=secondary
            )
        return getattr(optimizer, method)(learned, source, 1, discount, secondary=secondary)

    return compute_loss


def compute_gradient(name, method, detach, wrap=lambda function: function):
    critic = SharedTrunkCritic(detach)
    (3 * wrap(build_loss(name, method, critic))()).backward()
    return flatten_params(p.grad for p in critic.parameters())


@pytest.mark.parametrize(("name", "method"), CASES)
def test_shared_trunk_gradient_is_independent_of_detach(name, method):
    actual, expected = (compute_gradient(name, method, detach) for detach in (False, True))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize(("name", "method"), [("TDRC", "loss"), ("TDERC", "sequence_loss")])
def test_shared_trunk_gradient_is_right_when_compiled(name, method):
    torch.compiler.reset()
    wrap = torch.compile(fullgraph=True, backend="aot_eager")
    actual = compute_gradient(name, method, False, wrap)
    torch.testing.assert_close(actual, compute_gradient(name, method, True))


@pytest.mark.parametrize("detach", [False, True])
def test_compiled_critic_with_eager_loss_has_right_gradient(detach):
    torch.compiler.reset()
    critic = SharedTrunkCritic(detach)
    critic.compile(backend="aot_eager")
    (3 * build_loss("TDRC", "loss", critic)()).backward()
    actual = flatten_params(p.grad for p in critic.parameters())
    torch.testing.assert_close(actual, compute_gradient("TDRC", "loss", True))


@pytest.mark.parametrize(("name", "method"), CASES)
def test_prediction_from_copied_network_raises(name, method):
    critic = SharedTrunkCritic(True)
    target = copy.deepcopy(critic)
    source_name = "emphasis" if name in EMPHASES else "next_value"
    with pytest.raises(ValueError, match=f"^{source_name} does not depend on the optimizer's"):
        build_loss(name, method, critic, target)()
    with pytest.raises(ValueError, match="secondary does not depend on the optimizer's"):
        build_loss(name, method, critic, secondary_network=target)()
    assert build_loss(name, method, critic, target, discount=torch.zeros(5))().requires_grad


def test_frozen_target_with_live_action_raises():
    critic, actor = SharedTrunkCritic(True), nn.Linear(3, 3)
    target = nn.Sequential(actor, copy.deepcopy(critic).requires_grad_(False))
    with pytest.raises(ValueError, match="next_value does not depend"):
        build_loss("TDRC", "loss", critic, target)()


def test_copied_network_raises_when_compiled():
    torch.compiler.reset()
    critic = SharedTrunkCritic(True)
    compute_loss = build_loss("TDRC", "loss", critic, copy.deepcopy(critic))
    with pytest.raises((ValueError, RuntimeError), match="next_value does not depend"):
        torch.compile(compute_loss, fullgraph=True, backend="aot_eager")()


def test_prediction_from_outside_compiled_region_is_accepted():
    torch.compiler.reset()
    w, u = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    optimizer = tdtorch.TDC([w], [u])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compute_loss(next_value, secondary):
        return optimizer.loss(w[0], next_value, 1.0, 0.5, secondary=secondary)

    compute_loss(2 * w[1], 3 * u[0]).backward()
    assert (w.grad.tolist(), u.grad.tolist()) == ([-1.0, 3.0], [6.0])


def test_swapped_param_groups_raise():
    critic = tdtorch.nn.MLPCritic(3)
    optimizer = tdtorch.TDRC(critic.secondary_parameters(), critic.primary_parameters())
    value, secondary = critic(torch.ones(2, 3), with_secondary=True)
    with pytest.raises(ValueError, match="does not depend on the optimizer's params"):
        optimizer.loss(value, critic(torch.zeros(2, 3)), 1.0, 0.9, secondary=secondary)


def test_vmapped_members_with_shared_trunks_match_single_critic():
    template = SharedTrunkCritic(False)
    stacked, _ = torch.func.stack_module_state([template] * 2)
    params = list(stacked.values())
    optimizer = tdtorch.TDRC(params[:4], params[4:], population=True)
    predict = torch.vmap(lambda *inputs: torch.func.functional_call(template, *inputs), (0, None))
    obs, next_obs = torch.linspace(-1, 1, 30).view(2, 5, 3)
    value, secondary = predict(stacked, obs)
    (
        3 * optimizer.loss(value, predict(stacked, next_obs)[0], 1, 0.9, secondary=secondary)
    ).backward()
    actual = flatten_params(p.grad[1] for p in params)
    torch.testing.assert_close(actual, compute_gradient("TDRC", "loss", True))
