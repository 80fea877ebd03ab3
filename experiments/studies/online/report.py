"""Compare the curves that train.py wrote into curves/ with earlier agents and published returns."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

HERE, STEPS = Path(__file__).parent, 100_000
# The best mean return of FlashSAC, XQC and SimbaV2 after 100,000 steps, on the v4 tasks.
PUBLISHED = {"HalfCheetah-v5": 9_815, "Hopper-v5": 2_828, "Walker2d-v5": 3_612, "Ant27-v5": 3_881}
STYLES = {
    "default": ("default agent", "#D55E00"),
    "tdtorch": ('"mlp" agent, sampled actions', "#009E73"),
    "sbx": ("SAC in SBX", "#0072B2"),
}


def read_curves():
    runs = pd.concat(map(pd.read_csv, sorted(HERE.glob("curves/*.csv"))))
    peers = pd.concat(map(pd.read_csv, sorted(HERE.glob("../../benchmarks/online/curves/*.csv"))))
    peers["return"] = peers["mean_action"].fillna(peers["return"])
    curves = pd.concat([runs, peers.rename(columns={"method": "variant"})])
    return curves.query("step <= @STEPS and variant in @STYLES and task in @PUBLISHED")


def draw_curves(curves):
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axes, (task, published) in zip(figure.subplots(1, 4), PUBLISHED.items(), strict=True):
        for variant, runs in curves[curves["task"] == task].groupby("variant"):
            (label, color), returns = STYLES[variant], runs.groupby("step")["return"]
            axes.plot(returns.mean(), color=color, label=label)
            axes.fill_between(
                returns.min().index, returns.min(), returns.max(), color=color, alpha=0.15, lw=0
            )
        axes.plot(STEPS, published, "k*", markersize=10, label="best published (v4)")
        axes.set(title=task, xlabel="steps", xlim=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.axes[0].set_ylabel("episode return")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(HERE / "returns.png", dpi=110)


if __name__ == "__main__":
    curves = read_curves()
    table = curves.query("step == @STEPS").pivot_table("return", "task", "variant").round()
    table["published"] = pd.Series(PUBLISHED)
    table["default_over_published"] = (table["default"] / table["published"]).round(2)
    table.to_csv(HERE / "summary.csv")
    print(table, "geometric mean:", np.exp(np.log(table["default_over_published"]).mean()).round(2))
    draw_curves(curves)
