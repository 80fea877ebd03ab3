import numpy as np
import pytest
import torch

from tdtorch.nn import FollowOnTrace, follow_on


def create_inputs(shape, step_count=37):
    rng = np.random.default_rng(0)
    discount = rng.choice([0, 0.9, 0.9, 0.9, 1], (step_count, *shape))
    return torch.tensor(np.stack([discount, *rng.uniform(0, 2, (2, step_count, *shape))]))


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)])
@pytest.mark.parametrize("scan", [follow_on._scan_sequentially, follow_on._scan_in_parallel])
def test_trace_matches_recursion_across_blocks(shape, scan, monkeypatch):
    monkeypatch.setattr(follow_on, "_scan_sequentially", scan)
    discount, rho, interest = inputs = create_inputs(shape)
    expected = interest.clone()
    for t in range(1, len(expected)):
        expected[t] += discount[t - 1] * rho[t - 1] * expected[t - 1]
    trace = FollowOnTrace(shape).double()
    actual = torch.cat([trace(*block) for block in inputs.split([1, 0, 16, 3, 17], dim=1)])
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=0)
    final_state = torch.stack([actual[-1], discount[-1], rho[-1]])
    assert torch.equal(trace.state_dict()["trace_state"], final_state)


def test_stream_is_bitwise_independent_of_other_streams_and_block_size():
    inputs = create_inputs((40,)).float()
    single = FollowOnTrace()
    actual = torch.cat([single(*block) for block in inputs[..., 7].split(5, dim=1)])
    assert torch.equal(actual, FollowOnTrace([40])(*inputs)[:, 7])


def test_trace_on_accelerator_makes_no_host_read():
    trace = FollowOnTrace([2]).to("meta")
    assert trace(torch.ones(9, 2, device="meta")).shape == (9, 2)


@pytest.mark.parametrize(("discount", "rho"), [((4, 3), (4, 3)), ((4, 2), (4, 1)), ((2,), (2,))])
def test_mismatched_shape_raises(discount, rho):
    with pytest.raises(ValueError, match=r"has shape .*, expected \[\d, 2\]"):
        FollowOnTrace([2])(torch.ones(discount), torch.ones(rho))
