import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torchmetrics import MetricCollection

from tdtorch.envs import FiniteStream, baird
from tdtorch.metrics import EmphasisError, RMSProjectedBellmanError, RMSValueError

W0 = torch.tensor([1, 1, 1, 1, 1, 1, 10, 1], dtype=torch.float64)


def test_errors_at_baird_initial_weights_match_known_values():
    problem = baird(solid=1, dashed_reward=0)
    values, d = problem.features @ W0, problem.stationary
    assert RMSValueError()(values, problem.values, d) == pytest.approx(5.31843, abs=1e-5)
    exact = RMSProjectedBellmanError()(
        problem.compute_expected_td_error(values), problem.features, d
    )
    assert exact == pytest.approx(8.22141, abs=1e-5)

    state, after, _, discount, rho = (torch.tensor(x[0]) for x in FiniteStream(problem).take(10**5))
    sampled = RMSProjectedBellmanError()
    for rows in torch.arange(10**5).chunk(3):
        errors = discount[rows] * values[after[rows]] - values[state[rows]]
        sampled.update(errors, problem.features[state[rows]], rho=rho[rows])
    assert sampled.compute() == pytest.approx(8.22141, rel=0.03)


def test_updates_accumulate_in_float64_and_survive_a_reload():
    estimate, target, weight = torch.rand(3, 10, dtype=torch.float64)
    metric, restored = EmphasisError(), EmphasisError()
    metric.update(estimate[:3], target[:3], weight[:3])
    restored.load_state_dict(metric.state_dict())
    restored.update(estimate[3:], target[3:], weight[3:])
    expected = np.average((estimate - target).abs(), weights=weight)
    assert restored.compute().item() == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("metric_class", [RMSValueError, EmphasisError, RMSProjectedBellmanError])
def test_nan_member_does_not_affect_other_members(metric_class):
    predictions = torch.randn(3, 7)
    predictions[1, 2] = torch.nan
    other = torch.randn(7, 2) if metric_class is RMSProjectedBellmanError else torch.randn(7)
    expected = torch.stack([metric_class()(row, other) for row in predictions])
    assert expected.isnan().tolist() == [False, True, False]
    torch.testing.assert_close(
        metric_class(population=True)(predictions, other), expected, equal_nan=True
    )


@pytest.mark.parametrize("metric_class", [RMSValueError, EmphasisError])
def test_mismatched_shapes_raise(metric_class):
    with pytest.raises(ValueError, match=r"\[4, 1\].*\[4\]"):
        metric_class().update(torch.ones(4), torch.ones(4, 1))


def test_metric_collection_keeps_metrics_with_equal_first_states_separate():
    collection = MetricCollection([RMSValueError(), EmphasisError()])
    for target in ([0.0, 1.0], [3.0, 5.0]):
        collection.update(torch.zeros(2), torch.tensor(target))
    actual = {name: value.item() for name, value in collection.compute().items()}
    assert actual == pytest.approx({"RMSValueError": (35 / 4) ** 0.5, "EmphasisError": 9 / 4})


def test_state_stays_float64_on_cpu_when_module_moves_to_mps():
    metric = RMSValueError().to(torch.float16)
    with FakeTensorMode():
        mps_tensor = torch.empty(0, device="mps")
    metric._apply(lambda _: mps_tensor)
    assert (metric.total.dtype, metric.total.device.type) == (torch.float64, "cpu")
    assert metric(torch.tensor([1.0, 7.0]), torch.zeros(2)) == 5.0
    assert metric.to("meta").total.is_meta
