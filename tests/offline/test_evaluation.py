import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from logged_problems import FiniteProblem, LinearGaussianProblem
from torch import nn
from torch.distributions import Categorical, Normal

import tdtorch
from tdtorch import Transitions
from tdtorch.offline import dataset, evaluation
from tdtorch.offline.estimators.ensemble import DynamicsEnsemble, _NoiseTable
from tdtorch.offline.estimators.invariants import Invariants

GAMMA, STEPS = 0.8, 60
FINITE, LINEAR = FiniteProblem(3), LinearGaussianProblem(0)


def assert_covers(report, expected, max_width):
    low, high = report.interval
    assert report.trusted, report
    assert low < expected < high < low + max_width * abs(expected), (expected, report)


def list_failed_codes(report):
    return [diagnostic.code for diagnostic in report.diagnostics if not diagnostic.passed]


def create_episodes(obs, action, reward):
    """Return logs of truncated episodes, from obs [episodes, steps + 1, ...]."""
    episode_count, step_count = reward.shape
    fields = {"obs": obs[:, :-1], "next_obs": obs[:, 1:], "action": action, "reward": reward}
    truncated = np.tile(np.arange(step_count) == step_count - 1, episode_count)
    flags = {"truncated": truncated, "terminated": np.zeros_like(truncated)}
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in fields.items()} | flags


def create_line_logs(low=-1.0, high=1.0, episode_count=100, hole=0.0):
    """s′ = s/2 + a and r = s + a, from s = 1, so that a ~ N(m, ·) has a value linear in m."""
    action = np.random.default_rng(0).uniform(low, high, (episode_count, 10, 1))
    action += hole * np.sign(action)
    obs = np.ones((episode_count, 11, 1))
    for step in range(10):
        obs[:, step + 1] = obs[:, step] / 2 + action[:, step]
    return Transitions(**create_episodes(obs, action, (obs[:, :-1] + action)[..., 0]))


def compute_line_value(mean):
    slope = 1 / (1 - GAMMA / 2)
    return slope + mean * (1 + GAMMA * slope) / (1 - GAMMA)


@pytest.fixture(scope="module")
def report():
    return tdtorch.evaluate(FINITE.collect(1_500, 4), FINITE.policy, GAMMA)


def test_stochastic_policy_is_evaluated_past_the_time_limit(report):
    assert_covers(report, FINITE.compute_value(GAMMA), 0.1)
    assert report.estimates.keys() == {"model", "lstd", "pdis", "wpdis", "dr"}
    expected, states = FINITE.compute_action_values(GAMMA), torch.arange(4)
    assert report.critic(states, [1] * 4).numpy() == pytest.approx(expected[:, 1], abs=0.2)
    values = (FINITE.probabilities * expected).sum(1)
    assert report.critic(states).numpy() == pytest.approx(values, abs=0.2)


@pytest.mark.parametrize("method", ["model", "wpdis", "dr"])
def test_intervals_cover_exact_values_of_random_finite_problems(method):
    z_scores = []
    for seed in range(25):
        problem, (gamma, horizon) = FiniteProblem(seed), [(0.8, None), (1.0, 6)][seed % 2]
        logs = problem.collect(400, 6, seed)
        report = tdtorch.evaluate(logs, problem.policy, gamma, horizon=horizon, method=method)
        error = report.value - problem.compute_value(gamma, horizon)
        z_scores.append(1.96 * error / report.estimate.half_width)
    assert (np.abs(z_scores) < 1.96).sum() >= 22
    assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 1.35


@pytest.mark.parametrize(
    ("method", "gamma", "horizon"),
    [("td", 1.0, 3), ("tdrc", GAMMA, None), ("etd", GAMMA, None), ("tderc", GAMMA, None)],
)
def test_td_methods_match_exact_values(method, gamma, horizon):
    logs = FINITE.collect(1_500, 4)
    report = tdtorch.evaluate(logs, FINITE.policy, gamma, horizon=horizon, method=method, steps=300)
    expected = FINITE.compute_value(gamma, horizon)
    assert report.method == method
    assert report.value == pytest.approx(expected, rel=0.06)
    assert report.interval[0] < expected < report.interval[1]
    start_value = (
        FINITE.start @ report.critic(torch.arange(4).repeat(50)).view(-1, 4).mean(0).numpy()
    )
    assert start_value == pytest.approx(report.value, rel=0.05)


def test_model_that_explores_once_per_predict_call():
    class EpsilonGreedyModel:
        def predict(self, obs, deterministic=False):
            return np.full(len(obs), np.random.random() < 0.05, int), None

    logs, probabilities = FINITE.collect(1_500, 4), np.array([[0.95, 0.05]] * 4)
    actual = tdtorch.evaluate(logs, EpsilonGreedyModel(), GAMMA, method="model").value
    exact_policy = lambda obs: Categorical(torch.tensor(probabilities)[obs])  # noqa: E731
    expected = tdtorch.evaluate(logs, exact_policy, GAMMA, method="model").value
    greedy = tdtorch.evaluate(logs, torch.zeros_like, GAMMA, method="model").value
    assert abs(actual - expected) < abs(greedy - expected) / 3


def test_importance_sampling_matches_its_equations():
    logs, gamma, horizon = FINITE.collect(60, 5), 0.9, 5
    weights, rewards, episode, step = np.ones((60, horizon)), np.zeros((60, horizon)), 0, 0
    for row, (state, action) in enumerate(zip(logs["obs"], logs["action"], strict=True)):
        weights[episode, step:] *= (FINITE.probabilities / FINITE.behaviour)[state, action]
        rewards[episode, step] = gamma**step * logs["reward"][row]
        is_done = logs["terminated"][row] or logs["truncated"][row]
        episode, step = (episode + 1, 0) if is_done else (episode, step + 1)
    estimates = tdtorch.evaluate(logs, FINITE.policy, gamma, horizon=horizon).estimates
    assert estimates["pdis"].value == pytest.approx((weights * rewards).mean(0).sum())
    assert estimates["wpdis"].value == pytest.approx((weights * rewards / weights.sum(0)).sum())


def test_degenerate_ratios_are_reported():
    logs = FINITE.collect(300, 12)
    report = tdtorch.evaluate(logs, torch.ones_like, 0.95, method="pdis")
    assert "effective_sample_size" in list_failed_codes(report)
    logs["log_prob"] -= 1
    report = tdtorch.evaluate(logs, torch.ones_like, GAMMA, method="etd", steps=20)
    assert "mean_ratio" in list_failed_codes(report)


@pytest.mark.parametrize(
    "policy",
    [
        lambda obs: np.full(len(obs), 0.3),
        lambda obs: 0.3 + 0.2 * torch.randn_like(obs),
        lambda obs: Normal(0.3 + obs @ torch.zeros(1, 1), 0.2),
    ],
    ids=["arrays", "samples", "a distribution that needs float32"],
)
def test_continuous_policies(policy):
    report = tdtorch.evaluate(create_line_logs(), policy, GAMMA, steps=STEPS)
    assert_covers(report, compute_line_value(0.3), 0.1)
    assert report.estimates["lstd"].value == pytest.approx(compute_line_value(0.3), rel=0.1)
    slope = 1 / (1 - GAMMA / 2)
    expected = compute_line_value(0.3) - slope - 0.8 * (1 + GAMMA * slope)
    assert float(report.critic([[0.0]], [[-0.5]])) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("gamma", "horizon"), [(GAMMA, None), (1.0, 15)])
def test_transition_noise_is_simulated(gamma, horizon):
    logs = LINEAR.collect(300, 10)
    report = tdtorch.evaluate(logs, LINEAR.policy, gamma, horizon=horizon, steps=STEPS)
    assert_covers(report, LINEAR.compute_value(gamma, horizon), 0.3)


def test_overfitted_scales_do_not_inflate_the_noise():
    noise, std = torch.randn(5_000, 1), (0.5 * torch.randn(5_000, 1)).exp()
    inputs = torch.randn(5_000, 2)
    table = _NoiseTable(inputs, noise / std)
    table.limit_variance(std, torch.tensor([True]))
    assert float((std * table.sample(inputs, torch.rand(5_000))).std()) == pytest.approx(1, abs=0.1)


def test_termination_and_its_reward_are_learned_without_the_terminal_observation():
    rng, rows = np.random.default_rng(0), []
    for _ in range(200):
        position = rng.uniform(0, 0.1)
        while position < 1:
            action = rng.uniform(0, 0.3)
            reached = position + action >= 1
            rows.append(
                (
                    [position],
                    [action],
                    10 * reached - 1,
                    [math.nan if reached else position + action],
                    reached,
                    False,
                )
            )
            position += action
    names = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
    logs = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    report = tdtorch.evaluate(logs, lambda obs: 0 * obs + 0.28, 1.0, horizon=50, steps=150)
    assert_covers(report, 10 - 4, 0.3)


def test_simulated_states_stay_on_the_logged_circle():
    angles = torch.linspace(0, 7, 500)
    states = torch.stack([angles.cos(), angles.sin(), torch.randn(500)], 1)
    projected = Invariants(states, torch.ones(3)).project(1.02 * states)
    assert projected[:, :2].norm(dim=1).numpy() == pytest.approx(1, abs=1e-3)
    assert projected[:, 2].numpy() == pytest.approx(1.02 * states[:, 2].numpy(), abs=1e-4)


def test_correction_removes_the_error_of_a_biased_model(monkeypatch):
    predict = DynamicsEnsemble._predict_baseline

    def shift_baseline(self, *_):
        self._network.requires_grad_(False).weights[-1].zero_()
        self._predict_baseline = lambda x: predict(self, x) + torch.tensor([0.2, 0, 0])

    monkeypatch.setattr(DynamicsEnsemble, "_train", shift_baseline)
    report = tdtorch.evaluate(create_line_logs(), lambda obs: 0 * obs + 0.3, GAMMA, steps=1)
    assert report.value > 1.15 * compute_line_value(0.3)
    assert report.estimates["corrected"].value == pytest.approx(compute_line_value(0.3), rel=0.01)
    assert "prediction_error" in list_failed_codes(report)


def test_dict_observations_with_a_random_flag():
    rng = np.random.default_rng(0)
    flag, level = rng.random((300, 11)) < 0.2, rng.normal(size=(300, 11, 1))
    action = rng.integers(2, size=(300, 10))
    logs = create_episodes(flag, action, 1.0 + (action == flag[:, :-1]) + flag[:, :-1])
    levels = create_episodes(level, action, action)
    logs |= {name: {"flag": logs[name], "level": levels[name]} for name in ("obs", "next_obs")}
    report = tdtorch.evaluate(logs, lambda obs: obs["flag"].long(), GAMMA, steps=200)
    assert_covers(report, 2.2 / (1 - GAMMA), 0.15)
    values = report.critic({"flag": [False, True], "level": [[0.0], [0.0]]})
    assert float(values[1] - values[0]) == pytest.approx(1, abs=0.3)


def test_images_through_an_encoder():
    rng, logs = np.random.default_rng(0), FINITE.collect(300, 4)
    del logs["log_prob"]
    images = rng.integers(20, size=(len(logs["obs"]) + 1, 1, 4, 4), dtype=np.uint8)
    for name, noise in (("obs", images[:-1]), ("next_obs", images[1:])):
        logs[name] = noise + (200 * (logs[name][:, None] == np.arange(4)))[:, None, None].astype(
            "u1"
        )
    seen = []

    def build_encoder(space):
        seen.append(space.shape)
        return nn.Sequential(nn.Conv2d(1, 2, (4, 1)), nn.Flatten())

    def policy(obs):
        return FINITE.policy(obs.float().sum((1, 2)).argmax(1))

    report = tdtorch.evaluate(logs, policy, GAMMA, encoder=build_encoder, steps=200)
    assert (report.method, seen[0]) == ("td", (1, 4, 4))
    for method in ("td", "model"):
        assert report.estimates[method].value == pytest.approx(
            FINITE.compute_value(GAMMA), rel=0.15
        )


def test_large_logs_are_sampled(monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_SAMPLE_ROWS", 640)
    monkeypatch.setattr("tdtorch.training.logged_source._MAX_POOL_ROWS", 1_000)
    report = tdtorch.evaluate(create_line_logs(), lambda obs: 0 * obs + 0.3, GAMMA, steps=STEPS)
    assert_covers(report, compute_line_value(0.3), 0.1)
    report = tdtorch.evaluate(
        FINITE.collect(1_500, 4), FINITE.policy, GAMMA, method="td", steps=300
    )
    assert_covers(report, FINITE.compute_value(GAMMA), 0.4)


@pytest.mark.parametrize(
    ("logs", "policy"),
    [
        (create_line_logs(-1, 0), lambda obs: torch.full_like(obs, 0.5)),
        (create_line_logs(hole=0.6), torch.zeros_like),
        (create_line_logs(0, 0), lambda obs: torch.full_like(obs, 0.01)),
        (create_line_logs(-0.1, 0.1), lambda obs: Normal(0 * obs, 1.0)),
        (FINITE.collect(200, 4), lambda obs: torch.where(obs == 0, 2, 1)),
    ],
)
def test_unlogged_actions_are_not_trusted(logs, policy):
    report = tdtorch.evaluate(logs, policy, GAMMA, steps=20)
    assert "do not cover the policy's actions" in str(report.reasons)


@pytest.mark.parametrize("noise_std", [0.0, 0.05], ids=["finite", "continuous"])
@pytest.mark.parametrize("dtype", [int, float], ids=["discrete", "box"])
def test_one_unlogged_start_action_is_bounded_by_the_reward_range(noise_std, dtype):
    rng = np.random.default_rng(0)
    is_later = np.minimum(np.arange(41), 1) * np.ones((40, 1))
    action = is_later[:, :-1] * (
        rng.integers(2, size=(40, 40)) if dtype is int else rng.random((40, 40))
    )
    obs = rng.normal(is_later, noise_std)[..., None]
    logs = create_episodes(obs, action.astype(dtype), is_later[:, :-1])
    report = tdtorch.evaluate(logs, lambda obs: (obs[:, 0] < 0.5).long(), 0.9, steps=STEPS)
    assert "unsupported_actions" in list_failed_codes(report)
    assert report.interval[0] <= 1e-6  # the unlogged action may lead to no reward


@pytest.mark.parametrize("noise_std", [0.0, 0.1], ids=["finite", "continuous"])
def test_states_past_the_time_limit_are_not_trusted_unless_a_horizon_excludes_them(noise_std):
    steps = np.arange(21.0) * np.ones((100, 1))
    obs = np.random.default_rng(0).normal(steps, noise_std)[..., None]
    logs = create_episodes(obs, np.zeros((100, 20), int), -0.01 * steps[:, :-1])
    policy = lambda obs: np.zeros(len(obs), int)  # noqa: E731
    assert "unlogged_steps" in list_failed_codes(tdtorch.evaluate(logs, policy, 0.95, steps=STEPS))
    assert_covers(tdtorch.evaluate(logs, policy, 1.0, horizon=20, steps=STEPS), -1.9, 0.15)


def test_reward_trend_that_observations_hide_widens_the_interval():
    zeros = np.zeros((100, 21), int)
    logs = create_episodes(zeros, zeros[:, 1:], -0.01 * np.arange(20) + zeros[:, 1:])
    report = tdtorch.evaluate(logs, lambda obs: obs, 0.95)
    assert not report.trusted
    assert report.interval[0] < -0.01 * 0.95 / 0.05**2


@pytest.mark.parametrize(("reward_count", "code"), [(0, "no_reward"), (2, "interval_width")])
def test_rare_rewards_are_not_trusted(reward_count, code):
    logs = FINITE.collect(500, 6)
    logs["reward"] = np.arange(len(logs["obs"])) < reward_count
    assert code in list_failed_codes(tdtorch.evaluate(logs, FINITE.policy, GAMMA))


def test_importance_sampling_overrules_a_model_that_lacks_the_state():
    # The first action sets the second reward, and the observation does not show it.
    action = np.random.default_rng(0).integers(2, size=(2_000, 2))
    obs = np.arange(3) * np.ones((2_000, 1), int)
    logs = create_episodes(obs, action, 1.0 + action[:, ::-1] * [0, 4])
    logs |= {"terminated": logs["truncated"], "log_prob": np.full(4_000, math.log(0.5))}
    report = tdtorch.evaluate(logs, torch.ones_like, 1.0, horizon=2)
    assert report.estimates["model"].value == pytest.approx(4, abs=0.2)
    assert "disagreement" in list_failed_codes(report)
    assert report.estimates["dr"].value == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("logs", [FINITE.collect(1, 1), create_line_logs(episode_count=1)[:1]])
def test_one_row_is_not_trusted(logs):
    assert not tdtorch.evaluate(logs, torch.zeros_like, GAMMA, steps=5).trusted


def test_divergence_is_reported(monkeypatch, tmp_path):
    def diverge(self, *_):
        self._network.requires_grad_(False).weights[0][2] = math.nan

    monkeypatch.setattr(DynamicsEnsemble, "_train", diverge)
    report = tdtorch.evaluate(create_line_logs(), torch.zeros_like, GAMMA, steps=5)
    assert math.isnan(report.value)
    assert "diverged" in list_failed_codes(report)
    assert "NOT TRUSTED" in str(report)
    report.save_json(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["value"], saved["trusted"]) == (None, False)
    report.save_figure(tmp_path / "report.pdf")
    assert (tmp_path / "report.pdf").read_bytes().startswith(b"%PDF")


def test_report_shows_each_estimator_and_diagnostic(report):
    assert f"dr {report.estimates['dr'].value:.3f}" in str(report)
    saved = report.as_dict()
    assert saved["estimates"]["pdis"]["value"] == report.estimates["pdis"].value
    assert all(x["value"] <= x["limit"] and x["code"] in x["message"] for x in saved["diagnostics"])
    assert math.hypot(*saved["errors"].values()) == pytest.approx(np.diff(report.interval)[0] / 2)
    assert not replace(report.diagnostics[0], value=math.nan).passed


def test_evaluation_is_repeatable_and_has_no_side_effects(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    policy = nn.Sequential(nn.BatchNorm1d(1), tdtorch.nn.TanhGaussianPolicy(1, -1, 1))
    logs, options = create_line_logs(episode_count=20), {"steps": 5, "progress": False}
    before = copy.deepcopy((policy.state_dict(), vars(logs), torch.get_rng_state()))
    first = tdtorch.evaluate(logs, policy, 0.5, **options)
    after = policy.state_dict(), vars(logs), torch.get_rng_state()
    torch.testing.assert_close(before, after, rtol=0, atol=0)
    with torch.inference_mode():
        assert tdtorch.evaluate(logs, policy, 0.5, **options).as_dict() == first.as_dict()
    assert policy[0].training
    assert torch.tensor(1e-30) * 1e-10 > 0
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])
    monkeypatch.setattr(evaluation, "_PROGRESS_DELAY_SECONDS", 0)
    assert tdtorch.evaluate(logs, policy, 0.5, steps=5, seed=1).value != first.value
    assert "dynamics model" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda obs: obs.repeat(1, 3), {}, r"logs.npz: .*\[509, 3\].*action needs \[509, 1\]"),
        (lambda obs: 0 / (obs == 1), {}, "logs.npz: the policy's action is not finite in row 1$"),
        (torch.zeros_like, {"method": "pdis"}, "no column log_prob"),
        (torch.zeros_like, {"method": "tdrec"}, "the nearest is"),
        (torch.zeros_like, {"gamma": 1}, "gamma must be below 1, unless horizon"),
        (torch.zeros_like, {"horizon": 0}, "horizon must be an integer of at least 1"),
        (torch.zeros_like, {"device": "cuda:99"}, "device 'cuda:99' is not available"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, policy, options, message):
    create_line_logs(episode_count=20).save(tmp_path / "logs.npz")
    with pytest.raises(ValueError, match=message):
        tdtorch.evaluate(tmp_path / "logs.npz", policy, **options)
