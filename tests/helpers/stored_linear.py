"""The learners and streams whose states are in tests/fixtures/linear-N.pt, by documented names."""

import torch

import tdtorch
from tdtorch import envs
from tdtorch.linear import FollowOn, Sweep

SEEDS = [3, 1]


def create_objects():
    problem = envs.random_mdp(0, states=6, features=3, distance=0.5, ending=0.1)
    features = problem.features
    emphasis = Sweep(tdtorch.TDERC, features, 0.1, 2)
    return {
        "markov": envs.FiniteStream(problem, SEEDS),
        "iid": envs.FiniteStream(problem, SEEDS, "iid"),
        "follow_on": FollowOn(2),
        "tdrc": Sweep(tdtorch.TDRC, features.float(), [0.1], 2, horizon=50),
        "etd": Sweep(tdtorch.ETD, features, [0.01], 2, lam=0.5),
        "tderc_etd": Sweep(tdtorch.TD, features, [0.01], 2, emphasis=emphasis),
    }


def advance_objects(objects, step_count=20):
    """Feed every learner the next transitions, and return each object's output."""
    steps = objects["markov"].take(step_count)
    outputs = {
        "markov": torch.tensor(steps.state),
        "iid": torch.tensor(objects["iid"].take(step_count).state),
        "follow_on": objects["follow_on"].update(steps.discount, steps.rho),
    }
    for name in ("tdrc", "etd", "tderc_etd"):
        objects[name].update(*steps)
        outputs[name] = objects[name].weight.clone()
    return outputs
