"""Train the online agent for the runs of a plan in plans.yaml, and write their learning curves.

    python train.py PLAN DIRECTORY [--part 0 --parts 1] [--device cuda]

On a GPU the runs of one process take turns on streams of their own, which overlap on the device,
with TF32 products. Each does what `Trainer.fit` would. Returns are of deterministic actions.
"""

import argparse
import csv
import time
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import mujoco
import torch
import yaml

from tdtorch.lightning import ActorCritic

ROUND_SIZE = 50

gymnasium.register(  # the 27 observations of the published results
    "Ant27-v5",
    gymnasium.spec("Ant-v5").entry_point,
    max_episode_steps=1_000,
    kwargs={"include_cfrc_ext_in_observation": False},
)


def create_agent(task, settings):
    return ActorCritic(task, "policy", deterministic=True, **settings)


def train(variant, task, settings, device, writer, directory):
    """Advance one run by a round at each `next`."""
    stream = torch.cuda.Stream() if device == "cuda" else None
    use_stream = nullcontext if stream is None else lambda: torch.cuda.stream(stream)
    with use_stream():
        agent = create_agent(task, settings).to(device)
        agent.prepare_training()
    period = agent.settings.steps // agent.settings.evaluations
    while agent.transitions < agent.settings.steps:
        with use_stream():
            agent.data_source.advance(ROUND_SIZE, agent._runner.run)
            if agent.transitions % period == 0:
                for seed, value in zip(agent.seeds, agent.measure()["return"][0], strict=True):
                    writer.writerow([variant, task, seed, agent.transitions, f"{value:.1f}"])
        yield True
    if variant == "default":
        with use_stream():
            best_seed = agent.seeds[agent.measure()["return"][0].argmax()]
            torch.save(agent.policy(seed=best_seed).cpu().state_dict(), directory / f"{task}.pt")
    yield False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--plans", type=Path, default=Path(__file__).with_name("plans.yaml"))
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--parts", type=int, default=1)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    mujoco.set_mju_user_warning(lambda message: None)
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = True
    variants = yaml.safe_load(arguments.plans.read_text())[arguments.plan]
    runs = [
        (variant, task, {key: x for key, x in settings.items() if key != "tasks"})
        for variant, settings in variants.items()
        for task in settings["tasks"]
    ]
    runs = sorted(runs, key=lambda run: run[1])[arguments.part :: arguments.parts]
    arguments.directory.mkdir(parents=True, exist_ok=True)
    path = arguments.directory / f"{arguments.plan}-{arguments.part}.csv"
    with path.open("w", buffering=1) as file:
        writer, start = csv.writer(file, lineterminator="\n"), time.perf_counter()
        writer.writerow(["variant", "task", "seed", "step", "return"])
        active = [train(*run, arguments.device, writer, arguments.directory) for run in runs]
        while active:
            active = [run for run in active if next(run)]
    print(f"{path}: {len(runs)} runs in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
