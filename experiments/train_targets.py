"""Train the target policies that ship with the package, for the tasks named or for all five.

Learning from random behaviour sometimes fails, so each is the first run that beats both baselines.
"""

import sys
from itertools import count

import torch
from lightning.pytorch import Trainer

from tdtorch.lightning import ActorCritic
from tdtorch.studies.experiments import targets

TASKS = ["Reacher-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Swimmer-v5"]


def train(task):
    for seed in count(targets.TRAINING_SETTINGS["seeds"][0]):
        agent = ActorCritic(task, **targets.TRAINING_SETTINGS | {"seeds": [seed]})
        Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(agent)
        last = agent.results.groupby("metric")["value"].last()
        print(f"{task}, seed {seed}: return {last['return']:.4g}", flush=True)
        if last["return"] > max(last["random_return"], last["zero_action_return"]):
            return agent.policy()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for task in sys.argv[1:] or TASKS:
        torch.save(train(task).state_dict(), targets.get_policy_path(task))
