import pytest
import torch
from logged_problems import FiniteProblem, LinearGaussianProblem

from tdtorch import Transitions
from tdtorch.lightning import OffPolicyEvaluation


def test_module_resumes_exactly_on_logs(fit, tmp_path):
    problem = FiniteProblem(0)

    def run(ckpt_path=None, **options):
        logs = Transitions(**problem.collect(50, 4))
        module = OffPolicyEvaluation(
            logs, problem.policy, methods=["td", "tdrc"], seeds=2, steps=40
        )
        fit(module, ckpt_path, max_epochs=-1, **options).save_checkpoint(tmp_path / "last.ckpt")
        return module.results

    uninterrupted = run()
    assert run(max_steps=7)["step"].max() == 14
    assert run(tmp_path / "last.ckpt").equals(uninterrupted)


def test_encoder_receives_the_logged_structure(fit):
    class PositionEncoder(torch.nn.Linear):
        def forward(self, obs):
            return super().forward(obs["position"])

    problem = LinearGaussianProblem(0)
    fields = problem.collect(50, 4)
    logs = Transitions(
        **fields | {name: {"position": fields[name]} for name in ("obs", "next_obs")}
    )
    module = OffPolicyEvaluation(
        logs,
        lambda obs: 0 * obs["position"][:, :1],
        seeds=1,
        steps=20,
        encoder=lambda space: PositionEncoder(space["position"].shape[0], 4),
    )
    fit(module)
    start_values = module.critic()({"position": fields["obs"][::4]})
    final_value = module.results.query("metric == 'value'")["value"].iloc[-1]
    assert float(start_values.mean()) == pytest.approx(final_value, rel=1e-4)
