import io
import pickle
from collections import deque

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tdtorch.envs.encoding import Encoder, decode

DTYPES = st.sampled_from(["f4", "f8", "u1", "i8", "?", ">i2"])
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS | ARRAYS | DTYPES.flatmap(lambda dtype: hnp.arrays(dtype, ())).map(lambda x: x[()]),
    lambda children: (
        st.lists(children, max_size=3).flatmap(
            lambda x: st.sampled_from([x, tuple(x), deque(x, 3)])
        )
        | st.dictionaries(st.tuples(st.integers()) | st.text(max_size=2), children, max_size=3)
    ),
    max_leaves=6,
)


def serialize_exactly(value):
    """Pickle without its memo, so that only types and bits matter."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=4)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_values_survive_a_checkpoint_with_their_types_and_bits(value):
    torch.save(Encoder().encode(value), buffer := io.BytesIO())
    restored = decode(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert serialize_exactly(restored) == serialize_exactly(value)
