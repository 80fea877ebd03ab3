"""CPU time of the agents' updates beside hand-written eager torch, on one core. Prints CSV.

The first case is one seed with a user's MLP as the encoder, against the same update written by
hand. The second is a whole step of the default online agent, against one update of FlashSAC's
published architecture and batch size. The two sides alternate, and each time is a median.
"""

import copy
import math
import statistics
import time

import mujoco
import torch
from torch import nn
from torch.distributions import Normal

from tdtorch.lightning import ActorCritic

TASK, OBS_SIZE, ACTION_SIZE = "HalfCheetah-v5", 17, 6


def create_encoder(_=None):
    return nn.Sequential(nn.Linear(OBS_SIZE, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())


class EncodedCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, norm = create_encoder(), nn.LayerNorm(64, elementwise_affine=False)
        self.layers = nn.Sequential(
            nn.Linear(64 + ACTION_SIZE, 64), norm, nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, obs, action):
        return self.layers(torch.cat([self.encoder(obs), action], 1))[:, 0]


class FlashNetwork(nn.Module):
    """An embedding, two inverted residual blocks with batch normalization, and a head."""

    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.embed = nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, width, False))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.Linear(width, 4 * width, False), nn.BatchNorm1d(4 * width), nn.ReLU()),
                *(nn.Linear(4 * width, width, False), nn.BatchNorm1d(width), nn.ReLU()),
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, outputs))

    def forward(self, *inputs):
        x = self.embed(torch.cat(inputs, 1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class EagerAgent:
    """SAC's update with a target network, and the actor's on every second call."""

    def __init__(self, actor, critics, batch_size, categorical=False):
        self.actor, self.critics, self.targets = actor, critics, copy.deepcopy(critics)
        self.optimizers = [
            torch.optim.Adam(x.parameters(), 1e-4, fused=True) for x in (critics, actor)
        ]
        self.replay = torch.randn(10_000, 2 * OBS_SIZE + ACTION_SIZE + 1)
        self.batch_size, self.categorical, self.update_count = batch_size, categorical, 0

    def sample_action(self, obs):
        mean, raw_scale = self.actor(obs).chunk(2, -1)
        normal = Normal(mean, 0.05 + 0.95 * raw_scale.sigmoid(), validate_args=False)
        return normal, normal.rsample()

    def update(self):
        rows = self.replay[torch.randint(len(self.replay), (self.batch_size,))]
        obs, next_obs, action, reward = rows.split([OBS_SIZE, OBS_SIZE, ACTION_SIZE, 1], 1)
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self.targets.parameters()), list(self.critics.parameters()), 0.01
            )
            next_action = self.sample_action(next_obs)[1].tanh()
        if self.categorical:  # joint batches; projecting the target is left out, in its favor
            inputs = torch.cat([obs, next_obs]), torch.cat([action, next_action])
            with torch.no_grad():
                target = torch.stack([x(*inputs) for x in self.targets])[0, len(obs) :].softmax(-1)
            loss = sum(
                nn.functional.cross_entropy(x(*inputs)[: len(obs)], target) for x in self.critics
            )
        else:
            with torch.no_grad():
                values = [x(next_obs, next_action) for x in self.targets]
                target = reward[:, 0] + 0.99 * self.combine(values)
            loss = sum(nn.functional.mse_loss(x(obs, action), target) for x in self.critics)
        loss.backward()
        if updates_actor := self.update_count % 2 == 0:
            normal, raw = self.sample_action(obs)
            log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))
            bonus = (log_slope - normal.log_prob(raw) - 0.3 * normal.loc.square()).sum(1)
            value = self.combine([x(obs, raw.tanh()) for x in self.critics])
            (-value.mean() - 0.01 * bonus.mean()).backward(inputs=list(self.actor.parameters()))
        for optimizer in self.optimizers[: 1 + updates_actor]:
            optimizer.step()
            optimizer.zero_grad()
        self.update_count += 1

    @staticmethod
    def combine(values):
        return values[0] if len(values) == 1 else torch.minimum(*values)


def measure_milliseconds(function, count):
    start = time.process_time()
    function()
    return 1e3 * (time.process_time() - start) / count


def compare(name, run_ours, our_count, peer, peer_count, repeat_count):
    def run_peer():
        for _ in range(peer_count):
            peer.update()

    pairs = [
        (measure_milliseconds(run_ours, our_count), measure_milliseconds(run_peer, peer_count))
        for _ in range(repeat_count + 1)
    ]
    ours, theirs = map(statistics.median, zip(*pairs[1:], strict=True))
    print(f'"{name}",{ours:.2f},{theirs:.2f},{ours / theirs:.3f}', flush=True)


def start_agent(*arguments, **settings):
    agent = ActorCritic(TASK, *arguments, methods="off-pac", **settings)
    agent.prepare_training()
    agent.train_block(100)
    return agent


if __name__ == "__main__":
    torch.set_num_threads(1)
    mujoco.set_mju_user_warning(lambda message: None)
    print("case,tdtorch_ms,peer_ms,ratio")
    for name, critic_count, settings in [
        ("fixed behaviour", 1, {}),
        ("online", 2, {"behaviour": "policy", "architecture": "mlp"}),
    ]:
        agent = start_agent(encoder=create_encoder, hidden=[64], **settings)
        actor = nn.Sequential(
            create_encoder(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2 * ACTION_SIZE)
        )
        critics = nn.ModuleList(EncodedCritic() for _ in range(critic_count))
        stride = agent.settings.steps_per_update
        peer = EagerAgent(actor, critics, agent.settings.batch_size + stride)
        compare(
            f"user's MLP, {name}",
            lambda x=agent: x._runner.run(100),
            100 // stride,
            peer,
            100 // stride,
            40 // critic_count**2,
        )
    agent = start_agent("policy", warm_up=0)
    critics = nn.ModuleList(FlashNetwork(OBS_SIZE + ACTION_SIZE, 256, 101) for _ in range(2))
    peer = EagerAgent(FlashNetwork(OBS_SIZE, 128, 2 * ACTION_SIZE), critics, 512, categorical=True)
    compare("default online step, FlashSAC's update", lambda: agent.train_block(50), 50, peer, 2, 5)
