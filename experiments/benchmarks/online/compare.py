"""Turn the curves that mlp_agent.py and sac.py wrote into summary.csv and returns.png."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

HERE = Path(__file__).parent
STEPS = 100_000
STYLES = {
    "tdtorch": ("tdtorch", "#D55E00"),
    "sbx": ("SAC in SBX", "#0072B2"),
    "stable_baselines3": ("SAC in Stable-Baselines3", "#009E73"),
}


def summarize(curves):
    rows = []
    for (task, method), runs in curves.groupby(["task", "method"]):
        mean = runs.groupby("step")[["return", "cpu_seconds"]].mean()
        columns = {
            "return": mean["return"],
            "min": runs.groupby("step")["return"].min(),
            "max": runs.groupby("step")["return"].max(),
            "mean_action": runs.groupby("step")["mean_action"].mean(),
        }
        # SAC's level is the better of its sampled and its mean actions; ours are always sampled.
        final = curves.query("task == @task and method == 'sbx' and step == @STEPS")
        level = final[["return", "mean_action"]].mean().max()
        reached = mean[mean["return"] >= level].reset_index().reindex([0]).iloc[0]
        rows.append(
            {
                "task": task,
                "method": method,
                "seeds": runs["seed"].nunique(),
                "steps": mean.index[-1],
                "steps_per_cpu_second": mean.index[-1] / mean["cpu_seconds"].iloc[-1],
                **{
                    f"{name}_at_{step}": values.get(step)
                    for step in (40_000, STEPS)
                    for name, values in columns.items()
                },
                "sac_level": level,
                "steps_to_level": reached["step"],
                "cpu_seconds_to_level": reached["cpu_seconds"],
                "cpu_seconds": mean["cpu_seconds"].iloc[-1],
            }
        )
    return pd.DataFrame(rows)


def draw_curves(curves):
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(2, curves["task"].nunique(), sharey="col", squeeze=False)
    for column, (task, of_task) in zip(panels.T, curves.groupby("task"), strict=True):
        for axes, x in zip(column, ("step", "cpu_seconds"), strict=True):
            for method, runs in of_task.groupby("method"):
                label, color = STYLES[method]
                for _, run in runs.groupby("seed"):
                    axes.plot(run[x], run["return"], color=color, alpha=0.3, linewidth=1)
                mean = runs.groupby("step", as_index=False)[["return", "cpu_seconds"]].mean()
                axes.plot(mean[x], mean["return"], ".-", color=color, label=label)
            axes.set(xlabel="steps" if x == "step" else "CPU-seconds", ylabel="episode return")
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        column[0].set_title(task)
    legend = panels[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(HERE / "returns.png", dpi=110)


if __name__ == "__main__":
    curves = pd.concat(map(pd.read_csv, sorted(HERE.glob("curves/*.csv")))).query("step <= @STEPS")
    summarize(curves).to_csv(HERE / "summary.csv", index=False, float_format="%.0f")
    draw_curves(curves)
