"""What the data sources put in a batch, against loops over the stored rows."""

import numpy as np
import pytest
import torch
from toy_tasks import Corridor, counter

from tdtorch import TDRC, ExponentialHorizonLR, RegularizedExponentialLR
from tdtorch.data import ReplayBuffer
from tdtorch.training.config import OnlineConfig, ReplayConfig, RunConfig
from tdtorch.training.online_source import OnlineSource
from tdtorch.training.replay_source import ReplaySource
from tdtorch.training.schedule import Schedule


class IdleActor:
    def snapshot(self):
        pass


@pytest.mark.parametrize("block_count", [1, 2, 3])
def test_replay_buffer_keeps_the_latest_rows(block_count):
    rows, replay, restored = torch.arange(18).view(2, 9), ReplayBuffer(5), ReplayBuffer(5)
    for block in rows.split(3, dim=1)[:block_count]:
        replay.add({"x": {"a": block}})
    restored.load_state_dict(replay.state_dict())
    indices = torch.arange(restored.oldest_index, restored.insert_count)
    assert len(indices) == min(5, 3 * block_count)
    assert torch.equal(restored.gather(indices.expand(2, -1))["x"]["a"], rows[:, indices])


@pytest.mark.parametrize("task", ["CartPole-v1", lambda: counter(4)])
def test_n_step_transitions_stop_at_episode_ends_and_at_the_newest_row(task):
    online = OnlineConfig(warm_up=10_000, lookahead=3, architecture="mlp")
    source = OnlineSource(task, [0], ReplayConfig(envs=5, replay_size=1_000), 0.9, 2_000, online)
    source.host_actor = IdleActor()
    source.advance(1_200, lambda count: None)  # the replay wraps around
    batch, rows = source.gather(torch.arange(200, 1_200)[None]), source.replay.get_seed_rows(0)
    offset, scale = source.value_normalizer.get_units()
    rewards = (batch.n_step_reward * scale + (1 - batch.n_step_discount) * offset)[0]
    for first in range(1_000):
        total, discount = 0.0, 1.0
        for row in range(first, min(first + 15, 1_000), 5):
            total += discount * rows["reward"][row].item()
            discount *= 0.0 if rows["terminated"][row] else 0.9
            if not rows["not_done"][row]:
                break
        assert rewards[first].item() == pytest.approx(total, abs=1e-4)
        assert batch.n_step_discount[0, first].item() == pytest.approx(discount)
        assert torch.equal(batch.n_step_next_obs[0, first], batch.next_obs[0, row])


@pytest.mark.parametrize(("task", "terminates"), [(Corridor, True), (lambda: counter(3), False)])
def test_discount_and_follow_on_trace_across_episode_ends(task, terminates):
    source = ReplaySource(task, [0], ReplayConfig(envs=2), 0.9, 1_011)
    source.compute_trace_ratios = lambda batch: 1.0 + batch.elapsed
    for count in (1_000, 11):
        source.advance(count, lambda count: None)
    batch = source.gather(torch.arange(1_011)[None])
    np.testing.assert_array_equal(batch.elapsed[0], np.arange(1_011) // 2 % 3)
    np.testing.assert_allclose(
        batch.follow_on, np.array([1, 1.9, 1 + 0.9 * 2 * 1.9])[batch.elapsed], 1e-6
    )
    np.testing.assert_allclose(batch.discount, 0.9 * ~(terminates & (batch.elapsed == 2)))
    indices = source.sample_indices(11)[0]
    assert indices[:, :2].flatten().tolist() == [*range(1_000, 1_011), 1_010]
    assert 0 <= indices[:, 2:].min() < 20 < 990 < indices[:, 2:].max() < 1_011


def test_wide_observations_are_scaled_down_online():
    for architecture, expected in (("mlp", 20 / 105), ("normalized", (30 / 105) ** 0.5)):
        source = OnlineSource(
            "Ant-v5", [0], ReplayConfig(), 0.9, 100, OnlineConfig(architecture=architecture)
        )
        source.host_actor = IdleActor()
        source.advance(100, lambda count: None)
        obs = source.gather(torch.arange(100)[None]).obs[0, :, :27]
        np.testing.assert_allclose(obs.std(0, correction=0), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "scheduler_class"),
    [("exponential", ExponentialHorizonLR), ("regularized", RegularizedExponentialLR)],
)
def test_schedule_matches_the_public_scheduler_after_a_constant_phase(name, scheduler_class):
    actual, expected = (TDRC([torch.zeros(1)], [torch.zeros(1)], lr=0.1) for _ in range(2))
    schedule = Schedule([actual], RunConfig(schedule=name, decay_share=0.4), 10)
    for update in range(11):
        if update == 6:
            scheduler = scheduler_class(expected, 4)
        schedule.apply(update)
        for groups in zip(actual.param_groups, expected.param_groups, strict=True):
            assert len({(group["lr"], group["weight_decay"]) for group in groups}) == 1
        if update >= 6:
            expected.step()
            scheduler.step()
