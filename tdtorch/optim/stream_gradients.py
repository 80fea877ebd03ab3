"""The gradient of each stream's prediction, from the autograd graph of one batched forward pass.

If every operation keeps the batch's rows separate, one backward pass gives each layer's output
gradient, and a stream's weight gradient follows from its own rows of that and of the layer's
input. The cost is then linear in the number of streams. Any other graph takes one backward pass
per stream. Only the graph's structure and shapes are inspected, so nothing is read from a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

_STREAMS_PER_PASS = 64  # bounds the memory of the batched backward pass


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Autograd node names, without the suffix "Backward0".
_ELEMENTWISE = _parse_names(
    "Abs Add Addcmul Alias Celu Clamp ClampMax ClampMin Clone Cos Div Elu Exp Expm1 Gelu Hardswish "
    "Hardtanh LeakyRelu Log Log1P LogSigmoid MaskedFill Maximum Minimum Mish Mul NativeDropout Neg "
    "Pow Reciprocal Relu Rsqrt Rsub Sigmoid Silu Sin Softplus Sqrt Sub Tanh ToCopy Where Expand "
    "AdaptiveAvgPool2D AvgPool2D MaxPool2DWithIndices"
)
_RESHAPING = _parse_names("ReshapeAlias Squeeze Unsqueeze UnsafeView View")
_ALONG_AXIS = _parse_names(
    "Amax Amin Cat Gather LinalgVectorNorm LogSoftmax Logsumexp Max Mean Min Select Slice Softmax "
    "Split SplitWithSizes Stack Sum Unbind"
)
# Layer -> the index of the input that holds the rows; the other inputs are parameters.
_LAYER_INPUTS = {"Addmm": 1, "Mm": 0, "Mv": 0, "Convolution": 0, "NativeLayerNorm": 0}
_LAYER_INPUTS |= {"Embedding": -1, "Index": -1}
_POPULATION_LAYER_INPUTS = {"Baddbmm": 1, "Bmm": 0, "NativeLayerNorm": 0}


class _UnsupportedGraphError(Exception):
    """The graph may mix rows, or uses a parameter in an operation with no per-stream formula."""


def compute_stream_gradients(
    output: Tensor, gain: Tensor, params: list[Tensor], stream_count: int, population: bool
) -> list[Tensor]:
    """Compute gain · ∇output for each stream, as [streams, *parameter] per parameter.

    A single stream has no leading axis. A population's members are independent, so they share
    the entries of a stream.
    """
    if stream_count == 1:
        return _differentiate(output, params, gain)
    try:
        graph = _RowGraph(output, params, stream_count, population)
    except _UnsupportedGraphError:
        one_hot = torch.diag_embed(gain.reshape(-1, stream_count), dim1=0, dim2=2)
        chunks = one_hot.reshape(stream_count, *gain.shape).split(_STREAMS_PER_PASS)
        passes = [_differentiate_batch(output, params, chunk) for chunk in chunks]
        return passes[0] if len(passes) == 1 else list(map(torch.cat, zip(*passes, strict=True)))
    with torch.autocast(output.device.type if output.is_cuda else "cpu", enabled=False):
        return graph.compute_gradients(gain)


def _differentiate(
    output: Tensor, params: list[Tensor], gain: Tensor, batch_shape: tuple[int, ...] = ()
) -> list[Tensor]:
    gradients = torch.autograd.grad(
        output,
        params,
        gain,
        retain_graph=True,  # another loss may share the critic's layers
        allow_unused=True,
        is_grads_batched=bool(batch_shape),
    )
    return [
        param.new_zeros((*batch_shape, *param.shape)) if gradient is None else gradient.to_dense()
        for gradient, param in zip(gradients, params, strict=True)
    ]


def _differentiate_batch(output: Tensor, params: list[Tensor], gains: Tensor) -> list[Tensor]:
    try:
        return _differentiate(output, params, gains, (len(gains),))
    except RuntimeError:  # sparse gradients and some custom functions cannot be batched
        passes = [_differentiate(output, params, gain) for gain in gains]
        return list(map(torch.stack, zip(*passes, strict=True)))


class _RowGraph:
    """The uses of `params` in a graph whose tensors all hold one block of rows per stream."""

    def __init__(
        self, output: Tensor, params: list[Tensor], stream_count: int, population: bool
    ) -> None:
        self._output, self._params, self._stream_count = output, params, stream_count
        self._member_shape = tuple(output.shape[:population])
        self._row_axis = int(population)
        self._layer_inputs = _POPULATION_LAYER_INPUTS if population else _LAYER_INPUTS
        self._indices = {id(param): index for index, param in enumerate(params)}
        # Node -> (the parameter's index, whether it is transposed, the formula) for each use.
        self._uses: dict[Any, list[tuple[int, bool, Callable[[Tensor], Tensor]]]] = {}
        _require(output.grad_fn is not None and self._holds_rows(output.shape))
        queue, visited = [output.grad_fn], {output.grad_fn}
        for node in queue:
            for child in self._visit_node(node):
                if child not in visited:
                    visited.add(child)
                    queue.append(child)

    def compute_gradients(self, gain: Tensor) -> list[Tensor]:
        """Run the backward pass, and apply each use's formula to its layer's output gradient."""
        totals: dict[int, Tensor] = {}
        if edges := [GradientEdge(node, 0) for node in self._uses]:
            gradients = torch.autograd.grad(self._output, edges, gain, retain_graph=True)
            for uses, gradient in zip(self._uses.values(), gradients, strict=True):
                for index, is_transposed, compute_gradient in uses:
                    term = compute_gradient(gradient).to(self._params[index].dtype)
                    term = term.mT if is_transposed else term
                    totals[index] = totals[index] + term if index in totals else term
        return [
            totals[index] if index in totals else p.new_zeros((self._stream_count, *p.shape))
            for index, p in enumerate(self._params)
        ]

    def _holds_rows(self, shape: Any) -> bool:
        axis = self._row_axis
        return (
            len(shape) > axis
            and shape[axis] % self._stream_count == 0
            and tuple(shape[:axis]) == self._member_shape
        )

    def _visit_node(self, node: Any) -> list[Any]:
        """Record the node's parameters, and return the nodes that give it rows."""
        name, _, overload = type(node).__name__.partition("Backward")
        _require(overload.isdigit())  # custom functions have no overload number
        shape, row_ndim = list(node._input_metadata[0].shape), self._row_axis + 1
        children = []
        for slot, (child, output_index) in enumerate(node.next_functions):
            if child is None:
                continue
            leaf, is_transposed = _find_leaf(child)
            if leaf is not None and id(leaf) not in self._indices:
                continue
            child_shape = list(child._input_metadata[output_index].shape)
            if leaf is not None:
                formula = self._select_formula(node, name, slot, child_shape, shape)
                use = self._indices[id(leaf)], is_transposed, formula
                self._uses.setdefault(node, []).append(use)
                continue
            _require(self._holds_rows(child_shape))
            _require(name in _RESHAPING or child_shape[:row_ndim] == shape[:row_ndim])
            if name in _ELEMENTWISE:
                _require(len(child_shape) == len(shape))
            elif name in _ALONG_AXIS:
                axes = getattr(node, "_saved_dim", None)
                _require(axes is not None and axes != ())
                ndim = max(len(shape), len(child_shape))
                axes = axes if isinstance(axes, tuple) else (axes,)
                _require(all(_to_signed(axis) % ndim >= row_ndim for axis in axes))
            elif name not in _RESHAPING:
                _require(self._layer_inputs.get(name) == slot)
            children.append(child)
        if name == "NativeLayerNorm":
            _require(len(shape) - len(node._saved_normalized_shape) >= row_ndim)
        return children

    def _split_streams(self, rows: Tensor) -> Tensor:
        """Return a view with a new first axis of streams, each with its own block of rows."""
        return rows.unflatten(self._row_axis, (self._stream_count, -1)).movedim(self._row_axis, 0)

    def _select_formula(
        self, node: Any, name: str, slot: int, param_shape: list[int], shape: list[int]
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from the node's output gradient to the streams' gradients."""
        split, stream_count = self._split_streams, self._stream_count
        padded_shape = [1] * (len(shape) - len(param_shape)) + param_shape

        def sum_broadcast(gradient: Tensor) -> Tensor:
            total = split(gradient).sum_to_size(stream_count, *padded_shape)
            return total.reshape(stream_count, *param_shape)

        def multiply_inputs(gradient: Tensor) -> Tensor:
            saved_name = {"Addmm": "mat1", "Baddbmm": "batch1"}.get(name, "self")
            inputs = split(getattr(node, f"_saved_{saved_name}"))
            outputs = split(gradient.unsqueeze(-1) if name == "Mv" else gradient)
            # As [outputs, inputs] in memory for `nn.Linear`, whose weight is stored transposed.
            left, right = (outputs, inputs) if name in ("Addmm", "Mm") else (inputs, outputs)
            product = left.mT * right if inputs.shape[-2] == 1 else left.mT @ right
            product = product.mT if name in ("Addmm", "Mm") else product
            return product.squeeze(-1) if name == "Mv" else product

        def scatter_rows(gradient: Tensor) -> Tensor:
            rows = indices.reshape(stream_count, -1)
            streams = torch.arange(stream_count, device=rows.device).unsqueeze(1)
            return gradient.new_zeros((stream_count, *param_shape)).index_put_(
                (streams, rows), gradient.reshape(*rows.shape, *param_shape[1:]), accumulate=True
            )

        def scale_normalized(gradient: Tensor) -> Tensor:
            normalized = (node._saved_input - node._saved_result1) * node._saved_result2
            return sum_broadcast(gradient * normalized)

        def correlate_inputs(gradient: Tensor) -> Tensor:
            names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
            options = [getattr(node, f"_saved_{option}") for option in names]
            return torch.vmap(
                lambda outputs, inputs: torch.ops.aten.convolution_backward(
                    outputs, inputs, node._saved_weight, None, *options, (False, True, False)
                )[1]
            )(split(gradient), split(node._saved_input))

        _require(name in ("Add", "Mul") or self._layer_inputs.get(name, slot) != slot)
        _require(getattr(node, "_saved_alpha", 1) == getattr(node, "_saved_beta", 1) == 1)
        if name in ("Embedding", "Index"):
            indices = node._saved_indices
            if name == "Index":
                _require(len(indices) == 1 and indices[0] is not None)
                indices = indices[0]
            else:
                _require(_to_signed(node._saved_padding_idx) < 0)
                _require(not node._saved_scale_grad_by_freq)
            _require(indices.ndim > 0 and indices.dtype in (torch.int32, torch.int64))
            return scatter_rows
        if name == "Convolution":
            if slot == 1:
                return correlate_inputs
            return lambda gradient: split(gradient).flatten(3).sum((1, 3))
        if name in ("Mm", "Mv", "Bmm") or (name in ("Addmm", "Baddbmm") and slot == 2):
            return multiply_inputs
        _require(padded_shape[self._row_axis] == 1)
        if name == "Mul":
            other_name = "_saved_self" if slot else "_saved_other"
            return lambda gradient: sum_broadcast(gradient * getattr(node, other_name))
        return scale_normalized if (name, slot) == ("NativeLayerNorm", 1) else sum_broadcast


def _find_leaf(node: Any) -> tuple[Tensor | None, bool]:
    """Return the leaf that `node` casts or transposes, if any, and whether it is transposed."""
    is_transposed = False
    while (name := type(node).__name__) in ("TBackward0", "ToCopyBackward0"):
        is_transposed ^= name == "TBackward0" and len(node._input_metadata[0].shape) == 2
        node = node.next_functions[0][0]
    return (node.variable if name == "AccumulateGrad" else None), is_transposed


def _to_signed(integer: int) -> int:
    """Undo autograd's conversion of saved integers to unsigned 64-bit ones."""
    return integer - 2**64 if integer >= 2**63 else integer


def _require(condition: bool) -> None:
    if not condition:
        raise _UnsupportedGraphError
