"""The speed of the CUDA path, with the "mlp" networks on HalfCheetah-v5. Prints CSV.

"Whole" includes the simulators and leaves out the measurements. "Updates alone" repeats a block's
updates on a filled replay. Each time is a median over blocks of 1,000 steps, after graph capture.
"""

import argparse
import statistics
import time

import mujoco
import torch

from tdtorch.lightning import ActorCritic, ControlSettings

TASK, METHODS, BLOCK_SIZE = "HalfCheetah-v5", list(ControlSettings.METHODS), 1_000
ONLINE = {"behaviour": "policy", "architecture": "mlp", "warm_up": 500}


def measure_seconds(function, repeat_count):
    durations = []
    for _ in range(repeat_count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def start_agent(use_graphs=True, compile_networks=False, **settings):
    agent = ActorCritic(TASK, episodes=1, excursions=0, **settings).cuda()
    agent.cuda_graphs = use_graphs
    if compile_networks:
        critic = agent.algorithm.critic
        for network in (agent.algorithm.actor.network, critic.network.body, critic.target.body):
            network.compile()
    agent.prepare_training()
    agent.train_block(BLOCK_SIZE)
    assert any(agent._runner.graphs.values()) == use_graphs
    return agent


def time_updates(agent):
    return measure_seconds(lambda: agent._runner.run(BLOCK_SIZE), 3)


def report(figure, value, target=""):
    print(f'{torch.cuda.get_device_name()},"{figure}",{value:.4g},{target}', flush=True)


def main():
    print("device,figure,value,target")
    for name, settings, min_rate in [
        ("fixed behaviour, 60 members", {"methods": METHODS, "seeds": 10}, None),
        ("online, 1 seed", ONLINE, 3_000),
        ("online, 10 seeds", ONLINE | {"seeds": 10}, 15_000),
        ("online default, 1 seed", {"behaviour": "policy", "warm_up": 500}, 0),
    ]:
        agent = start_agent(**settings)
        # Several blocks in a row, since one block's updates overlap the next one's simulation.
        seconds = (
            measure_seconds(lambda x=agent: [x.train_block(BLOCK_SIZE) for _ in range(3)], 3) / 3
        )
        update_seconds = time_updates(agent)
        report(f"{name}: seconds per 1,000 steps, whole", seconds)
        report(f"{name}: seconds per 1,000 steps, updates alone", update_seconds)
        report(f"{name}: whole / updates alone", seconds / update_seconds, "at most 1.2")
        if min_rate is not None:
            target = f"at least {min_rate}" if min_rate else ""
            report(f"{name}: steps per second", len(agent.seeds) * BLOCK_SIZE / seconds, target)
    single = time_updates(start_agent())
    report("eager / graph replay", time_updates(start_agent(False)) / single, "at least 3")
    report(
        "180 members / one",
        time_updates(start_agent(methods=METHODS, seeds=30)) / single,
        "at most 3",
    )


def try_compile():
    print("device,figure,value,target")
    for compile_networks, name in ((False, "graph"), (True, "torch.compile in the graph")):
        start = time.perf_counter()
        agent = start_agent(compile_networks=compile_networks, **ONLINE)
        report(f"{name}: seconds to the end of the first block", time.perf_counter() - start)
        report(f"{name}: seconds per 1,000 updates", time_updates(agent))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="compare with torch.compile")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "torch finds no GPU here\n")
    mujoco.set_mju_user_warning(lambda message: None)
    torch.set_num_threads(1)
    try_compile() if arguments.compile else main()
