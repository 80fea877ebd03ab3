"""One run of a peer's SAC at its defaults, on one core: sac.py LIBRARY TASK SEED STEPS FILE.

LIBRARY is stable_baselines3 or sbx. CPU time includes start-up and compilation, but not the
evaluations, which are of 5 episodes with sampled actions and 5 with the mean action.
"""

import csv
import importlib
import os
import sys
import time

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
os.sched_setaffinity(0, {int(os.environ.get("CORE", "0"))})  # XLA sizes its thread pool by this

PERIOD, EPISODES = 10_000, 5


def measure_return(model, env, deterministic):
    total = 0.0
    for episode in range(EPISODES):
        (obs, _), ended = env.reset(seed=10_000 + episode), False
        while not ended:
            obs, reward, *ends, _ = env.step(model.predict(obs, deterministic=deterministic)[0])
            total, ended = total + reward, any(ends)
    return round(total / EPISODES, 1)


def main(library, task, seed, steps, file):
    import gymnasium
    import mujoco

    mujoco.set_mju_user_warning(lambda message: None)
    model = importlib.import_module(library).SAC("MlpPolicy", task, seed=int(seed), device="cpu")
    env, measuring = gymnasium.make(task), 0.0
    with open(file, "w", buffering=1) as out:
        table = csv.writer(out, lineterminator="\n")
        table.writerow(["method", "task", "seed", "step", "cpu_seconds", "return", "mean_action"])
        for step in range(PERIOD, int(steps) + 1, PERIOD):
            model.learn(PERIOD, reset_num_timesteps=False)
            start = time.process_time()
            returns = [measure_return(model, env, deterministic) for deterministic in (False, True)]
            table.writerow([library, task, seed, step, round(start - measuring, 1), *returns])
            measuring += time.process_time() - start


if __name__ == "__main__":
    main(*sys.argv[1:])
