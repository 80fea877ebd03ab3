"""Each public feature through its interface, beside what a user would write or call instead.

Each side runs in a process of its own, on one thread: on a small input, and on one ten times the
usual size. Seconds are the least of up to five calls. Start-up is all that the first call adds,
imports included, with kernels already on disk. Memory is the peak so far, inputs included.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial

FEATURES = {}
GAMMA = 0.9
SECONDS_PER_SIZE = 15, 3  # for a second call, since the first pays for fresh memory, and for more


def feature(interface, peer, unit, small, large):
    """Register a function from (size, use_tdtorch) to the call to time."""

    def register(build):
        FEATURES[build.__name__] = build, interface, peer, unit, (small, large)

    return register


def create_logs(rows, width, actions=0):
    import numpy as np

    random = np.random.default_rng(0)
    obs = random.standard_normal((rows + 1, width), np.float32)
    fields = {"obs": obs[:-1], "next_obs": obs[1:], "reward": obs[1:, 0].copy()}
    fields |= {"terminated": np.zeros(rows, bool), "truncated": np.arange(rows) % 1000 == 999}
    if actions:
        fields["action"] = random.standard_normal((rows, actions), np.float32)
    return fields


def create_mlp(inputs, outputs=1, width=64):
    from torch import nn

    hidden = [nn.Linear(inputs, width), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()]
    hidden += [nn.Linear(width, width), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


@feature("optimizer", "hand-written torch", "rows per batch", 8, 2_560)
def td_with_a_schedule(rows, use_tdtorch):
    import torch

    critic, obs, reward = create_mlp(17), torch.randn(2, rows, 17), torch.randn(rows, 1)
    if use_tdtorch:
        import tdtorch

        optimizer = tdtorch.TD(critic.parameters(), lr=1e-3)
        scheduler = tdtorch.ExponentialHorizonLR(optimizer, 10**6)
    else:
        optimizer = torch.optim.SGD(critic.parameters(), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1e6 ** (-t / 1e6))

    def updates():
        for _ in range(100):
            value = critic(obs[0])
            with torch.no_grad():
                next_value = critic(obs[1])
            optimizer.zero_grad()
            if use_tdtorch:
                optimizer.loss(value, next_value, reward, GAMMA).backward()
            else:
                (0.5 * (reward + GAMMA * next_value - value).square().mean()).backward()
            optimizer.step()
            scheduler.step()

    return updates


def create_solver(name, rows, use_tdtorch):
    import numpy as np

    fields = create_logs(rows, 64)
    if use_tdtorch:
        import tdtorch

        return partial(getattr(tdtorch.linear, name), tdtorch.Transitions(**fields), gamma=GAMMA)

    def lstd():
        phi, next_phi = (fields[x].astype(float) for x in ("obs", "next_obs"))
        return np.linalg.solve(phi.T @ (phi - GAMMA * next_phi), phi.T @ fields["reward"])

    return lstd


@feature("fit", "LSTD in NumPy", "rows of 64 features", 2_000, 1_000_000)
def fit(rows, use_tdtorch):
    return create_solver("fit", rows, use_tdtorch)


@feature("fit", "LSTD in NumPy", "rows of 64 features", 2_000, 1_000_000)
def fit_emphasis(rows, use_tdtorch):
    return create_solver("fit_emphasis", rows, use_tdtorch)


@feature("fit", "LSTD in NumPy", "rows of 64 features", 2_000, 1_000_000)
def lstd(rows, use_tdtorch):
    return create_solver("lstd", rows, use_tdtorch)


@feature("Sweep", "batched NumPy", "steps of 30 seeds by 8 rates", 100, 200_000)
def sweep(steps, use_tdtorch):
    import numpy as np

    random, rates = np.random.default_rng(0), 0.1 / 2 ** np.arange(8)
    table, states = random.random((7, 8)) / 3, random.integers(7, size=(30, steps + 1))
    rewards = random.random((30, steps))
    if use_tdtorch:
        import tdtorch

        learner = tdtorch.linear.Sweep(tdtorch.TD, table, rates.tolist(), seeds=30)
        return partial(learner.update, states[:, :-1], states[:, 1:], rewards, GAMMA)

    def loop():
        weights = np.zeros((30, 8, 8))
        for state, next_state, reward in zip(states.T, states.T[1:], rewards.T, strict=False):
            phi = table[state]
            error = reward[:, None] + np.einsum(
                "srd,sd->sr", weights, GAMMA * table[next_state] - phi
            )
            weights += (rates * error)[..., None] * phi[:, None]

    return loop


def collected(steps):
    """Uniformly random transitions of Reacher, from a plain Gymnasium loop."""
    import gymnasium
    import numpy as np

    env, rows = gymnasium.make("Reacher-v5"), []
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (steps, 2)):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return [np.array(column, np.float32) for column in zip(*rows, strict=True)]


@feature("GymStream", "a Gymnasium loop", "steps", 200, 100_000)
def collect(steps, use_tdtorch):
    if not use_tdtorch:
        return partial(collected, steps)
    import tdtorch

    return lambda: tdtorch.envs.GymStream("Reacher-v5").collect(steps)


def eager_agent(steps, seeds, acting):
    """The modules' default updates, with no standardisation or measurement, seed after seed."""
    import copy

    import torch

    for _ in range(seeds):
        data = [torch.from_numpy(column) for column in collected(steps)]
        critic, actor = create_mlp(10 + 2 * acting), create_mlp(10, 4)
        target = copy.deepcopy(critic) if acting else critic
        optimizers = [torch.optim.Adam(x.parameters(), fused=True) for x in (critic, actor)]

        def with_action(obs, actor=actor):
            mean, spread = actor(obs).chunk(2, -1)
            return torch.cat([obs, (mean + spread.sigmoid() * torch.randn_like(mean)).tanh()], -1)

        for seen in range(10, steps + 1, 10):
            rows = torch.randint(seen, (110,))
            obs, action, reward, next_obs = (column[rows] for column in data)
            with torch.no_grad():
                if acting:
                    torch._foreach_lerp_(list(target.parameters()), list(critic.parameters()), 0.05)
                goal = reward + 0.99 * target(with_action(next_obs) if acting else next_obs)[:, 0]
            (
                critic(torch.cat([obs, action], -1) if acting else obs)[:, 0] - goal
            ).square().mean().backward()
            if acting and seen % 20:
                (-critic(with_action(obs)).mean()).backward(inputs=list(actor.parameters()))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def fit_module(module):
    from lightning.pytorch import Trainer

    Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module)


def agent(steps):
    from tdtorch.lightning import ActorCritic

    settings = {"methods": "off-pac", "seeds": 3, "steps": steps, "evaluations": 1}
    fit_module(ActorCritic("Reacher-v5", **settings, episodes=1, excursions=0))  # the peer has none


@feature("Lightning module", "an eager loop", "steps of 3 seeds", 1_000, 100_000)
def actor_critic(steps, use_tdtorch):
    return partial(agent, steps) if use_tdtorch else partial(eager_agent, steps, 3, True)


@feature("Lightning module", "an eager loop", "steps of 3 seeds", 1_000, 100_000)
def off_policy_evaluation(steps, use_tdtorch):
    if not use_tdtorch:
        return partial(eager_agent, steps, 3, False)
    import tdtorch

    policy = tdtorch.nn.TanhGaussianPolicy(10, [-1, -1], [1, 1])
    settings = {"methods": "td", "seeds": 3, "steps": steps, "evaluations": 1, "rollouts": 0}
    return lambda: fit_module(
        tdtorch.lightning.OffPolicyEvaluation("Reacher-v5", policy, **settings)
    )


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


@feature("command line", "the module in a script", "steps of 3 seeds", 1_000, 100_000)
def run(steps, use_tdtorch):
    if not use_tdtorch:
        script = f"import runpy; runpy.run_path({__file__!r})['agent']({steps})"
        return partial(run_python, "-c", script)
    with open("study.yaml", "w") as file:
        file.write("control: {tasks: Reacher-v5, methods: off-pac, seeds: 3, evaluations: 1,")
        file.write(" episodes: 1, excursions: 0}")
    arguments = "-m", "tdtorch", "run", "study.yaml", "--workers", 1, "--steps", steps, "--out"
    return lambda: run_python(*arguments, tempfile.mkdtemp(dir="."))


PLOT = """
import sys, matplotlib.figure, pandas
rows = pandas.read_csv(sys.argv[1] + "/results.csv")
for metric, metric_rows in rows.query("step > 0 and metric != 'diverged'").groupby("metric"):
    figure = matplotlib.figure.Figure(figsize=(12, 7))
    tasks = metric_rows.groupby("task")
    for axes, (task, of_task) in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks):
        for method, curve in of_task.groupby("method"):
            axes.plot(curve.groupby("step")["value"].mean(), label=method)
        axes.legend()
    figure.savefig(metric + ".png")
"""


@feature("command line", "pandas and Matplotlib", "seeds of mujoco-control", 10, 100)
def plot(seeds, use_tdtorch):
    import pandas as pd
    import yaml

    source, directory = os.path.join(os.path.dirname(__file__), "../mujoco-control"), f"{seeds}"
    os.mkdir(directory)
    rows = pd.read_csv(f"{source}/results.csv")
    copies = (rows.assign(seed=rows["seed"] + first) for first in range(0, seeds, 10))
    pd.concat(copies).to_csv(f"{directory}/results.csv", index=False)
    with open(f"{source}/config.yaml") as old, open(f"{directory}/config.yaml", "w") as new:
        document = yaml.safe_load(old)
        document["control"]["seeds"] = list(range(seeds))
        yaml.dump(document, new)
    return partial(
        run_python, *(["-m", "tdtorch", "plot"] if use_tdtorch else ["-c", PLOT]), directory
    )


def create_loader(kind, rows, use_tdtorch):
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    from pyarrow import csv, parquet

    fields, path = create_logs(rows, 17, 6), f"logs.{kind}"
    columns = {name: x for name, x in fields.items() if x.ndim == 1}
    columns |= {f"{k}_{i}": y for k, x in fields.items() if x.ndim > 1 for i, y in enumerate(x.T)}
    if kind == "npz":
        np.savez(path, **fields)
    elif kind == "h5":
        import h5py

        with h5py.File(path, "w") as file:
            file.update(fields)
    else:
        (csv.write_csv if kind == "csv" else parquet.write_table)(pa.table(columns), path)
    if use_tdtorch:
        import tdtorch

        return partial(tdtorch.data.read_logs, path)
    return {
        "npz": lambda: dict(np.load(path)),
        "h5": lambda: [x[()] for x in h5py.File(path).values()],
        "csv": lambda: pd.read_csv(path),
        "parquet": lambda: pd.read_parquet(path),
    }[kind]


for kind in ("npz", "h5", "csv", "parquet"):
    sizes = 2_000, 1_000_000
    peer = "the format's library with no checks"
    FEATURES[f"read_{kind}"] = partial(create_loader, kind), "file loading", peer, "rows", sizes


def measure(name, use_tdtorch):
    """Print each size's seconds and peak megabytes, and the start-up's seconds."""
    build, *_, sizes = FEATURES[name]
    figures, start, start_up = [], time.perf_counter(), None
    for size in sizes:
        call, seconds = build(size, use_tdtorch), []
        if start_up is None:
            call()
            start_up = time.perf_counter() - start
        while len(seconds) < 5 and sum(seconds) < SECONDS_PER_SIZE[len(seconds) > 1]:
            began = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - began)
        whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
        peak = max(resource.getrusage(each).ru_maxrss for each in whose)
        figures.append([min(seconds), peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)])
    print(json.dumps([figures, max(0, start_up - figures[0][0])]))


def main(names):
    print("feature,interface,peer,size,unit,seconds,peer_seconds,ratio,mb,peer_mb,", end="")
    print("start_up_seconds,peer_start_up_seconds")
    for name in names or FEATURES:
        sides = []
        for side in ("tdtorch", "peer"):
            with tempfile.TemporaryDirectory() as scratch:
                arguments = [sys.executable, __file__, "--measure", name, side]
                ran = subprocess.run(arguments, cwd=scratch, capture_output=True, text=True)
            if ran.returncode:
                sys.exit(ran.stderr)
            sides.append(json.loads(ran.stdout.splitlines()[-1]))
        (_, interface, peer, unit, sizes), (actual, start), (theirs, their_start) = (
            FEATURES[name],
            *sides,
        )
        for size, (seconds, mb), (peer_seconds, peer_mb) in zip(sizes, actual, theirs, strict=True):
            times = f"{seconds:.3g},{peer_seconds:.3g},{seconds / peer_seconds:.2g}"
            rest = f"{mb:.0f},{peer_mb:.0f},{start:.1f},{their_start:.1f}"
            print(name, interface, peer, size, unit, times, rest, sep=",", flush=True)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], sys.argv[3] == "tdtorch")
    else:
        main(sys.argv[1:])
