"""The follow-on trace of streams in the layout of `Sweep`, [seeds, steps]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtorch._utils import validation
from tdtorch._utils.serialization import FORMAT_VERSION
from tdtorch.linear import inputs
from tdtorch.linear.inputs import Array
from tdtorch.linear.migration import migrate_state
from tdtorch.nn import FollowOnTrace


class FollowOn:
    """Compute F_t = i_t + γ_t ρ_{t−1} F_{t−1} for `seeds` streams, continuing from call to call.

    This is `nn.FollowOnTrace` in float64, for validated arrays [seeds, steps].

    >>> FollowOn().update(discount=[[0.5, 0.5]], rho=[[2.0, 0.0]]).tolist()
    [[1.0, 2.0]]
    """

    def __init__(self, seeds: int = 1) -> None:
        self._seed_count = validation.validate_int("seeds", seeds)
        self._trace = FollowOnTrace([self._seed_count], torch.float64)

    def update(self, discount: Any, rho: Any = 1.0, interest: Any = 1.0) -> Tensor:
        """Advance each stream by the next transitions.

        Args:
            discount: [seeds, steps], and 0 where an episode ends.
            rho, interest: numbers, or arrays of the same shape.

        Returns:
            F_t as [seeds, steps].

        Raises:
            ValueError: for a wrong shape, or a value out of range.
        """
        shape = inputs.get_stream_shape("discount", discount, self._seed_count)
        streams = inputs.validate_streams(
            shape, np.float64, discount=discount, rho=rho, interest=interest
        )
        return torch.from_numpy(advance_trace(self._trace, *streams))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state that the next call continues from."""
        return {"format_version": FORMAT_VERSION, "trace_state": self._trace.trace_state.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, from this or an earlier release."""
        self._trace.load_state_dict({"trace_state": migrate_state(state)["trace_state"]})


def advance_trace(trace: FollowOnTrace, discount: Array, rho: Array, interest: Array) -> Array:
    """Call `trace` on arrays [seeds, steps], or on numbers for `rho` and `interest`."""
    tensors = (
        torch.from_numpy(np.require(x, requirements=["C", "W"])) for x in (discount, rho, interest)
    )
    return trace(*(x.expand(discount.shape).T for x in tensors)).T.numpy()
