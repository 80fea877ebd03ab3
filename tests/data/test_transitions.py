import numpy as np
import pytest
import torch

from tdtorch import Transitions


def make_fields(**changes):
    obs = np.arange(8.0).reshape(4, 2)
    return {
        "obs": obs,
        "action": [0, 1, 1, 0],
        "reward": np.array([1.0, 2, 3, 4]),
        "next_obs": obs + 2,
        "terminated": [0, 1, 0, 0],
        "truncated": torch.tensor([False, True, True, False]),
        "rho": np.array([0.5, 1, 2, 3]),
    } | changes


def test_discount_is_zero_on_termination_and_emphasis_resets_on_both_ends():
    data = Transitions(**make_fields())
    assert len(data) == 4
    assert data.discount(0.9).tolist() == [0.9, 0, 0.9, 0.9]
    rows = data.for_emphasis(0.9)
    assert rows.discount.tolist() == [0, 0.9, 0, 0]
    assert (rows.rho[1], rows.obs[1].tolist(), rows.next_obs[1].tolist()) == (0.5, [0, 1], [2, 3])


@pytest.mark.parametrize("gamma", [0.9, 0.999, 1 - 1e-6, 1 - 1e-10])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
def test_discount_preserves_the_horizon_for_every_dtype(dtype, gamma):
    obs = torch.ones(4, 2, dtype=dtype)
    data = Transitions(**make_fields(obs=obs, next_obs=obs, reward=obs[:, 0]))
    for discount in (data.discount(gamma)[0], data.for_emphasis(gamma).discount[1]):
        assert 1 / (1 - discount.item()) == pytest.approx(1 / (1 - gamma), rel=1e-4)
    assert data.discount(gamma, torch.float64)[0].item() == gamma


def test_no_field_is_rounded_to_the_dtype_of_another(tmp_path):
    assert Transitions(**make_fields(reward=torch.ones(4))).discount(0.9)[0].item() == 0.9
    obs = torch.full((4, 2), 0.5, dtype=torch.bfloat16)
    data = Transitions(**make_fields(obs=obs, next_obs=obs.long(), reward=[257, 0, 0, 0]))
    assert (data.reward[0].item(), data.for_emphasis(0.9).next_obs[0, 0].item()) == (257, 0.5)
    data.save(tmp_path / "logs.npz")
    assert Transitions.load(tmp_path / "logs.npz").obs.tolist() == obs.tolist()


def test_join_truncates_unfinished_streams():
    data = Transitions(**make_fields())
    assert Transitions.join([data[:1], data[:2]]).done.tolist() == [True, False, True]
    assert not data.truncated[0]


def test_non_finite_terminal_next_obs_becomes_zero():
    next_obs = np.ones((4, 2))
    next_obs[1] = np.nan, np.inf
    assert Transitions(**make_fields(next_obs=next_obs)).next_obs[1].tolist() == [0, 0]
    assert np.isnan(next_obs[1, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": np.ones((4, 1))}, r"reward has shape \[4, 1\].*needs \[4\]"),
        ({"action": [0]}, r"action has shape \[1\]"),
        ({"next_obs": np.ones((4, 3))}, r"next_obs has shape \[4, 3\]"),
        ({"reward": [0, 0, np.nan, 0]}, "reward is not finite in row 2"),
        ({"next_obs": np.full((4, 2), np.inf)}, "next_obs is not finite in row 0"),
        ({"rho": [1, 1, 1, -1]}, "rho is negative in row 3"),
        ({"terminated": [0, 0.99, 0, 0]}, "terminated is neither true nor false in row 1"),
        ({"obs": [[1], [2, 3]]}, "obs must be a rectangular array"),
        ({"reward": None}, "reward must be a rectangular array"),
    ],
)
def test_invalid_fields_are_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        Transitions(**make_fields(**changes))


def test_save_and_load_round_trip(tmp_path):
    data, path = Transitions(**make_fields()), tmp_path / "logs.npz"
    data.save(path)
    torch.testing.assert_close(vars(Transitions.load(path)), vars(data), rtol=0, atol=0)
    np.savez_compressed(path, **{name.title(): value for name, value in make_fields().items()})
    torch.testing.assert_close(vars(Transitions.load(path)), vars(data), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": [1]}, "there is no reward among 'obs'"),
        (make_fields(log_porb=[0] * 4), "the nearest is 'log_prob'"),
        (make_fields(obs=np.array([{}] * 4)), "allow_pickle"),
        (None, "not an .npz file"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, arrays, message):
    path = tmp_path / "logs.npz"
    path.write_text("obs,reward")
    if arrays:
        np.savez(path, **arrays)
    with pytest.raises(ValueError, match=message):
        Transitions.load(path)
