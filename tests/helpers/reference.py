"""The papers' linear updates in NumPy. Nothing here comes from tdtorch."""

from typing import NamedTuple

import numpy as np

VALUES = ["TD", "GTD2", "TDC", "TDRC"]
TRACES = ["TDLambda", "ETD"]
EMPHASES = ["EmphasisTD", "GEM", "TDEC", "TDERC"]
CORRECTED = ["GTD2", "TDC", "TDRC", "GEM", "TDEC", "TDERC"]
ALL = VALUES + TRACES + EMPHASES


class Row(NamedTuple):
    """One step of B streams. For an emphasis learner, `reward` is the next interest."""

    phi: np.ndarray
    next_phi: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    rho: np.ndarray
    weight: np.ndarray
    interest: np.ndarray


def create_random_rows(seed, steps, streams, d):
    rng = np.random.default_rng(seed)
    return [
        Row(
            *rng.normal(size=(2, streams, d)) / np.sqrt(d),
            rng.normal(size=streams),
            rng.choice([0, 0.5, 0.9, 1.0], streams),
            *rng.uniform(0, 2, (3, streams)),
        )
        for _ in range(steps)
    ]


class Learner:
    def __init__(self, name, w, lr, secondary_lr=None, decay=None, ridge=0.0, lam=0.0):
        self.name, self.lr, self.ridge, self.lam = name, lr, ridge, lam
        self.secondary_lr = lr if secondary_lr is None else secondary_lr
        self.decay = float(name in ("TDRC", "TDERC")) if decay is None else decay
        self.w, self.u = np.array(w, dtype=float), np.zeros(len(w))
        self.memory = {}

    def step(self, row, scale=1.0):
        updates = [
            self._compute_update(b, *fields) for b, fields in enumerate(zip(*row, strict=True))
        ]
        dw, du = np.mean(updates, axis=0)
        self.w = self.w + scale * self.lr * (dw - self.ridge * self.w)
        self.u = self.u + scale * self.secondary_lr * (du - self.decay * self.u)

    def _compute_update(self, stream, x, y, r, gamma, rho, weight, i):
        w, u, zeros = self.w, self.u, 0 * x
        if self.name in EMPHASES:
            delta, h = r + gamma * rho * (x @ w) - y @ w, y @ u
            if self.name == "EmphasisTD":
                return weight * delta * y, zeros
            if self.name == "GEM":
                return weight * h * (y - gamma * rho * x), weight * (delta - h) * y
            return weight * (delta * y - gamma * rho * h * x), weight * (delta - h) * y
        delta, h = r + gamma * (y @ w) - x @ w, x @ u
        if self.name == "TD":
            return weight * rho * delta * x, zeros
        if self.name == "GTD2":
            return weight * rho * h * (x - gamma * y), weight * (rho * delta - h) * x
        if self.name in ("TDC", "TDRC"):
            return weight * rho * (delta * x - gamma * h * y), weight * (rho * delta - h) * x
        trace, follow_on, gamma_in, previous_rho = self.memory.get(stream, (zeros, 0, 0, 0))
        follow_on = i + gamma_in * previous_rho * follow_on
        m = self.lam * i + (1 - self.lam) * follow_on if self.name == "ETD" else i
        trace = rho * (gamma_in * self.lam * trace + weight * m * x)
        self.memory[stream] = trace, follow_on, gamma, rho
        return delta * trace, zeros
