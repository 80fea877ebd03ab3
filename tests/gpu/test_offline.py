import pytest
import torch
from logged_problems import LinearGaussianProblem

import tdtorch

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "td", "horizon": 5, "encoder": lambda space: torch.nn.Linear(2, 8)}],
    ids=["model", "td"],
)
def test_fit_on_the_gpu_matches_the_exact_value(options):
    problem = LinearGaussianProblem(0)
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    logs = problem.collect(500, 10)
    report = tdtorch.evaluate(logs, problem.policy, 0.8, device="cuda", steps=600, **options)
    assert torch.cuda.max_memory_allocated() > allocated
    expected = problem.compute_value(0.8, options.get("horizon"))
    assert report.value == pytest.approx(expected, rel=0.1)
    assert report.critic(logs["obs"][:3]).isfinite().all()
