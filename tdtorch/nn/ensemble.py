"""Populations of networks: member m maps index m of inputs [members, batch, ...]."""

import copy
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from tdtorch._utils import runtime, seeding
from tdtorch._utils.trees import Tree, map_leaves

_CPU = torch.device("cpu")


class Ensemble(nn.Module):
    """One copy of any module per seed, with stacked parameters and buffers.

    Args:
        build_module: returns a new module. It runs once per seed, with torch's generator seeded.
        example_inputs: arguments of the module's `forward`, for a batch of at least two rows.
        seeds: one per member. Its initial weights depend on its seed and on `name` alone.
        name: identifies the network in error messages.
        vectorize: run the members under `torch.func.vmap`, or else one after another.

    Attributes:
        example_output: the first member's output for `example_inputs`.

    Raises:
        ValueError: the module fails on `example_inputs`, or under `vmap`. It names the layer.

    >>> ensemble = Ensemble(lambda: nn.Linear(3, 2), [torch.zeros(2, 3)], seeds=[0, 1, 2])
    >>> ensemble(torch.ones(3, 5, 3)).shape
    torch.Size([3, 5, 2])
    """

    def __init__(
        self,
        build_module: Callable[[], nn.Module],
        example_inputs: Sequence[Tree],
        seeds: Sequence[int],
        name: str = "network",
        *,
        vectorize: bool = True,
    ) -> None:
        super().__init__()
        self.member_count, self.vectorize = len(seeds), vectorize and len(seeds) > 1
        members, outputs = [], []
        for seed in seeds:
            with runtime.seed_global_generators(seeding.derive_seed(seed, name), _CPU):
                if not isinstance(module := build_module(), nn.Module):
                    raise TypeError(f"{name} must return an nn.Module, got {type(module).__name__}")
                members.append(module := copy.deepcopy(module))  # it may be one shared instance
                with torch.no_grad(), runtime.use_eval_mode(module):  # this initializes lazy layers
                    problem = f"{name} failed on a batch of inputs"
                    outputs.append(_call_traced(module, module, example_inputs, problem))
        self.example_output = outputs[0]
        stacked = dict(chain(*(part.items() for part in stack_module_state(members))))
        self.module = copy_with_tensors(members[0], lambda key, _: stacked[key].detach())
        if self.vectorize:
            probe = copy.deepcopy(self)
            inputs = [
                repeat_members(map_leaves(lambda x: x[None], tree), len(seeds))
                for tree in example_inputs
            ]
            problem = (
                f"{name} cannot run in a population of {len(seeds)} under torch.func.vmap; replace "
                "that layer, or train one seed and one method per module"
            )
            _call_traced(probe.module, probe, inputs, problem)

    def forward(self, *inputs: Tree) -> Tree:
        tensors = _get_tensors(self.module)
        if self.vectorize:
            return vmap(self._call_member)(tensors, *inputs)
        slices = (
            zip(*(x.unbind() for x in tensors.values()), strict=True)
            if tensors
            else [()] * self.member_count
        )
        outputs = [
            self._call_member(
                dict(zip(tensors, member_tensors, strict=True)),
                *(map_leaves(lambda x, index=index: x[index], tree) for tree in inputs),
            )
            for index, member_tensors in enumerate(slices)
        ]
        return map_leaves(lambda *parts: torch.stack(parts), *outputs)

    def _call_member(self, tensors: dict[str, Tensor], *inputs: Tree) -> Tree:
        return functional_call(self.module, tensors, inputs)

    def extract_member(self, index: int) -> nn.Module:
        """Return a copy of one member, as the module that was built."""
        return copy_with_tensors(self.module, lambda _, x: x[index].detach().clone())


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def copy_with_tensors[ModuleT: nn.Module](
    module: ModuleT, convert: Callable[[str, Tensor], Tensor]
) -> ModuleT:
    """Copy `module`, with `convert(name, tensor)` in place of each parameter and buffer."""
    replacements = {
        id(x): nn.Parameter(convert(key, x), x.requires_grad)
        if isinstance(x, nn.Parameter)
        else convert(key, x)
        for key, x in _get_tensors(module).items()
    }
    return copy.deepcopy(module, replacements)


def _call_traced(
    module: nn.Module, call: Callable[..., Any], inputs: Sequence[Tree], problem: str
) -> Any:
    """Call `call`, and on an error name the innermost layer of `module` that was running."""
    names = {layer: name for name, layer in module.named_modules()}
    stack: list[nn.Module] = []
    hooks = [x.register_forward_pre_hook(lambda layer, _: stack.append(layer)) for x in names]
    hooks += [x.register_forward_hook(lambda *_: stack.__delitem__(-1)) for x in names]
    try:
        return call(*inputs)
    except Exception as error:  # the user's own code
        layer = stack[-1] if stack else module
        raise ValueError(
            f"layer {names[layer] or 'forward'!r} ({type(layer).__name__}) of {problem}. "
            f"{type(error).__name__}: {error}"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()


def extract_member[ModuleT: nn.Module](population: ModuleT, index: int) -> ModuleT:
    """Copy one member out of a network built with `seeds`, as a network of ordinary layers."""
    replacements = {
        id(layer): layer.extract_member(index)  # type: ignore[operator]
        for layer in population.modules()
        if hasattr(layer, "extract_member")
    }
    return copy.deepcopy(population, replacements)


def repeat_members(stack: Tree, count: int) -> Tree:
    """Concatenate `count` copies of `stack` along the member axis."""
    return stack if count == 1 else map_leaves(lambda x: torch.cat([x] * count), stack)


def find_finite_members(population: nn.Module) -> Tensor:
    """Return whether all of each member's weights are finite."""
    parameters = population.parameters()
    return torch.stack([x.isfinite().reshape(len(x), -1).all(1) for x in parameters]).all(0)
