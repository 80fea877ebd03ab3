"""A user's network and optimizer, for fault_injection.py."""

from torch import nn

import tdtorch


class MyTDERC(tdtorch.TDERC):
    pass


def build_encoder(observation_space):
    return nn.Sequential(nn.Linear(observation_space.shape[0], 16), nn.LayerNorm(16), nn.Tanh())
