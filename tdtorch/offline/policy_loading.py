"""Loading the policy that a command line names."""

import json
import math
import operator
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdtorch._utils import imports
from tdtorch.envs.policy_adapters import Policy
from tdtorch.nn import load_policy

_MAX_PROGRAM_BYTES = 2**32
# Besides the operators that torch tags as core or pointwise. None of these reads or writes a file.
_ALLOWED_OPERATORS = """
    adaptive_avg_pool1d adaptive_avg_pool2d alias arange argmax avg_pool2d batch_norm cat chunk
    clamp_min concat contiguous conv1d conv2d conv3d detach detach_ dropout einsum elu embedding
    expand expand_as flatten gelu group_norm layer_norm leaky_relu lift_fresh_copy
    linalg_vector_norm linear log_softmax logsumexp matmul max max_pool1d max_pool2d mean min mish
    movedim narrow numpy_T one_hot ones ones_like pad relu_ reshape rms_norm
    scaled_dot_product_attention silu softmax softplus split split_with_sizes squeeze stack sum t
    to transpose type_as unbind unflatten where zeros zeros_like
""".split()  # noqa: SIM905
_SIZE_OPERATORS = {
    f"_operator.{name}": getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "mod", "getitem", "eq", "ne", "ge", "le")
}


def resolve_policy(name: str, method: str | None = None, seed: int | None = None) -> Policy:
    """Return the policy in a checkpoint or a .pt2 file, or the object `module:name`.

    Args:
        method: with `seed`, the member of a checkpoint.
    """
    is_reference = imports.is_reference(name) and not Path(name).exists()
    if name.endswith(".py"):
        raise ValueError(f"say which object in {name} is the policy, as in {name}:policy")
    if not is_reference and not name.lower().endswith(".pt2"):
        return load_policy(name, method, seed)
    if method is not None or seed is not None:
        raise ValueError("--policy-method and --policy-seed choose within a checkpoint")
    if not is_reference:
        return ExportedPolicy(name)
    policy = imports.import_object(name)
    is_policy = callable(policy) or hasattr(policy, "predict")
    if isinstance(policy, type) or not (
        is_policy or isinstance(policy, torch.export.ExportedProgram)
    ):
        raise ValueError(
            f"{name} must be a function, an instance of nn.Module or an object with a predict "
            f"method, got {policy!r}"
        )
    return policy


class ExportedPolicy(nn.Module):
    """Interprets the graph of a .pt2 file, which must map one observation batch to actions.

    `torch.export.load` unpickles parts of a file and evaluates others as Python. This reads only
    its JSON and its raw tensors, and calls only tensor operators.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MAX_PROGRAM_BYTES:
                    raise ValueError(f"it holds more than {_MAX_PROGRAM_BYTES:,} bytes")
                self._read(archive)
        except OSError:
            raise
        except Exception as error:  # a damaged archive raises almost any type
            raise ValueError(
                f"cannot read {path} as an exported policy: {type(error).__name__}: {error}"
            ) from error

    def _read(self, archive: zipfile.ZipFile) -> None:
        from torch._export.serde import serialize  # deferred, since it is slow to import

        root = archive.namelist()[0].partition("/")[0]
        module = json.loads(archive.read(f"{root}/models/model.json"))["graph_module"]
        self._enums = {
            "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
            "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
            "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
        }
        tensors = {}
        for kind in ("weights", "constants"):
            directory = f"{root}/data/{kind}"
            config = json.loads(archive.read(f"{directory}/model_{kind}_config.json"))["config"]
            for name, entry in config.items():
                if entry["use_pickle"]:
                    raise ValueError(f"{name} is a pickled object, and not a plain tensor")
                data = archive.read(f"{directory}/{entry['path_name']}")
                tensors[name] = self._decode_tensor(data, entry["tensor_meta"])
        self._constants, self._input_names = {}, []
        for spec in module["signature"]["input_specs"]:
            ((kind, fields),) = spec.items()
            if kind == "user_input":
                self._input_names.append(fields["arg"]["as_tensor"]["name"])
            else:
                self._constants[fields["arg"]["name"]] = tensors[fields[f"{kind}_name"]]
        graph = module["graph"]
        metadata = (graph["tensor_values"][name] for name in self._input_names)
        self._input_dtypes = [self._enums["as_scalar_type"][x["dtype"]] for x in metadata]
        arguments = json.loads(module["module_call_graph"][0]["signature"]["in_spec"])[1]
        (self._input_structure,) = arguments["children_spec"][0]["children_spec"]
        nodes = [x for x in graph["nodes"] if not x["target"].startswith("torch.ops.aten._assert")]
        self._nodes = [(_resolve_operator(node["target"]), node) for node in nodes]
        (self._output,) = graph["outputs"]

    def _decode_tensor(self, data: bytes, metadata: dict[str, Any]) -> Tensor:
        sizes, strides = ([x["as_int"] for x in metadata[key]] for key in ("sizes", "strides"))
        dtype = self._enums["as_scalar_type"][metadata["dtype"]]
        if not math.prod(sizes):
            return torch.zeros(sizes, dtype=dtype)
        storage = torch.frombuffer(bytearray(data), dtype=dtype)
        return storage.as_strided(sizes, strides, metadata["storage_offset"]["as_int"])

    def _decode_argument(self, argument: dict[str, Any], values: dict[str, Any]) -> Any:
        ((kind, content),) = argument.items()
        if kind in ("name", "as_name"):
            return values[content]
        if kind in self._enums:
            return self._enums[kind][content]
        if kind in ("as_none", "as_device"):
            return None if kind == "as_none" else torch.device("cpu")
        if kind == "as_float":
            return float(content)  # infinities are stored as text
        if isinstance(content, list):
            return [self._decode_argument(x, values) if isinstance(x, dict) else x for x in content]
        return self._decode_argument(content, values) if isinstance(content, dict) else content

    def forward(self, obs: Any) -> Tensor:
        leaves = _flatten_inputs(obs, self._input_structure)
        inputs = zip(self._input_names, leaves, self._input_dtypes, strict=True)
        values = self._constants | {name: x.to(dtype) for name, x, dtype in inputs}
        for function, node in self._nodes:
            positional, keywords = [], {}
            for entry in node["inputs"]:
                value = self._decode_argument(entry["arg"], values)
                if entry["kind"] == 1:
                    positional.append(value)
                else:
                    keywords[entry["name"]] = value
            result = function(*positional, **keywords)
            results = result if isinstance(result, list | tuple) else [result]
            values.update(zip(_list_names(node["outputs"]), results, strict=False))
        return self._decode_argument(self._output, values)


def _resolve_operator(target: str) -> Callable[..., Any]:
    if target in _SIZE_OPERATORS:
        return _SIZE_OPERATORS[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    if target.startswith("torch.ops.aten."):
        function = getattr(getattr(torch.ops.aten, name), overload)
        is_tagged = {torch.Tag.core, torch.Tag.pointwise} & set(function.tags)
        if is_tagged or name in _ALLOWED_OPERATORS:
            return function
    raise ValueError(
        f"the operator {target} is not supported; if you trust the file, load it with "
        "torch.export.load in a module, and pass module:name"
    )


def _flatten_inputs(obs: Any, structure: dict[str, Any]) -> Iterator[Tensor]:
    if structure["type"] is None:
        yield obs
        return
    children = structure["children_spec"]
    keys = json.loads(structure["context"]) or range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from _flatten_inputs(obs[key], child)


def _list_names(outputs: Any) -> Iterator[str | None]:
    """Yield the name of each output in order, or None for one that is unused."""
    if isinstance(outputs, list | dict):
        for part in outputs.values() if isinstance(outputs, dict) else outputs:
            yield from _list_names(part)
    else:
        yield outputs if isinstance(outputs, str) else None
