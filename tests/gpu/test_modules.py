"""Every module's CUDA graphs against its eager updates on the CPU."""

import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from toy_tasks import Corridor, counter

from tdtorch.envs import GymStream
from tdtorch.lightning import ActorCritic, AtomicCheckpointIO, OffPolicyEvaluation
from tdtorch.nn import TanhGaussianPolicy

pytestmark = pytest.mark.cuda

SMALL = {"hidden": [16], "batch_size": 8, "seeds": 2, "evaluations": 2, "decay_share": 0.5}
STREAMED = SMALL | {"envs": 50, "steps": 3000, "episodes": 1, "gamma": 0.5}
ONLINE = SMALL | {"steps": 120, "warm_up": 50, "episodes": 1, "envs": 2}
EMPHATIC = {"methods": ["ace", "tderc"], "actor_lr": {"ace": 0.01}, "excursions": 1}


def create_policy():
    torch.manual_seed(0)
    return TanhGaussianPolicy(1, -1, 1, [4])


def evaluate_logs(**settings):
    logs = GymStream(counter, envs=2).collect(50)
    return OffPolicyEvaluation(logs, create_policy(), steps=80, **SMALL, **settings)


MODULES = {
    "control": lambda: ActorCritic(counter, **STREAMED, **EMPHATIC),
    "Reacher": lambda: ActorCritic("Reacher-v5", **STREAMED),
    "discrete": lambda: ActorCritic(Corridor, critic_optimizer="tdrc", **STREAMED),
    "ratios": lambda: ActorCritic(counter, critic="state", schedule="regularized", **STREAMED),
    "online": lambda: ActorCritic(counter, "policy", architecture="mlp", **ONLINE),
    "normalized": lambda: ActorCritic(counter, "policy", actor_hidden=8, methods="tderc", **ONLINE),
    "encoder": lambda: ActorCritic(
        counter, encoder=lambda _: nn.Linear(1, 4), max_grad_norm=0.1, **STREAMED
    ),
    "evaluation": lambda: OffPolicyEvaluation(
        counter, create_policy(), methods=["gtd2", "etd", "gem"], states=3, **STREAMED
    ),
    "linear": lambda: OffPolicyEvaluation(counter, create_policy(), features=8, **STREAMED),
    "logs": evaluate_logs,
    "logs with ratios": lambda: evaluate_logs(methods=["etd", "tderc"]),
}


@pytest.fixture
def fit_on_gpu(fit, float64):
    """As `fit`, on the GPU. It returns the number of captured graphs."""

    def fit_module(module, *arguments, save=None, **options):
        graph_counts = []

        def record_graphs(trainer, *_):
            graph_counts.append(sum(x is not None for x in module._runner.graphs.values()))
            if save:
                trainer.save_checkpoint(save)

        callback = LambdaCallback(on_train_batch_end=record_graphs)
        fit(module, *arguments, callbacks=callback, accelerator="cuda", devices=1, **options)
        return graph_counts[-1]

    return fit_module


def assert_same_results(actual, expected):
    # A graph reads its step sizes in single precision.
    np.testing.assert_allclose(
        actual.results["value"], expected.results["value"], rtol=1e-4, atol=1e-7
    )
    for parameters in zip(actual.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(*parameters, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", MODULES)
def test_graph_replays_match_the_cpu(name, fit, fit_on_gpu):
    on_cpu, on_gpu = MODULES[name](), MODULES[name]()
    fit(on_cpu)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "updates run without")
        assert fit_on_gpu(on_gpu) > 0
    assert_same_results(on_gpu, on_cpu)
    assert on_gpu.measure().keys() == on_cpu.measure().keys()  # all of it came back to the host


def test_checkpoints_move_between_devices(fit, fit_on_gpu):
    whole, to_cpu, to_gpu = (MODULES["control"]() for _ in range(3))
    fit(whole)
    fit_on_gpu(MODULES["control"](), max_steps=1, save="gpu.ckpt")
    fit(to_cpu, "gpu.ckpt", plugins=AtomicCheckpointIO())
    fit(MODULES["control"](), max_steps=1).save_checkpoint("cpu.ckpt")
    fit_on_gpu(to_gpu, "cpu.ckpt")
    assert_same_results(to_cpu, whole)
    assert_same_results(to_gpu, whole)


def test_update_with_a_host_read_falls_back_to_eager(fit, fit_on_gpu):
    on_cpu, on_gpu = evaluate_logs(), evaluate_logs()
    critic = on_gpu.algorithm.critics["td"]
    critic.optimizer.register_step_pre_hook(lambda *_: print(critic.network.head.bias.sum().item()))
    fit(on_cpu)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert fit_on_gpu(on_gpu) == 0
    assert_same_results(on_gpu, on_cpu)
