import os
import subprocess
import sys

SCRIPT = """
import torch
from tdtorch.lightning import ActorCritic

torch.set_num_threads(1)
actions = []
for seeds in ([0], [0, 1]):
    agent = ActorCritic("Hopper-v5", "policy", architecture="mlp", seeds=seeds, warm_up=0)
    agent.prepare_training()
    agent.train_block(150)
    actions.append(agent.logs(0).action)
print(torch.equal(*actions))
"""


def test_collection_thread_uses_the_thread_count_of_its_caller():
    """A new thread starts with the environment's count, at which a lone seed rounds differently."""
    environment = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert output.split() == ["True"]
