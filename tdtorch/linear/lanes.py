"""A numba number type that holds several floats in SIMD registers.

The rules are plain arithmetic, so they run on it unchanged. LLVM's own vectorizer does not suit
the learning loop: it targets long loops, and checks for aliasing each time that it enters one.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_INT32 = ir.IntType(32)
_FLAGS = ("contract", "nsz")  # nsz makes `zero + x` a free broadcast; NaN and infinity are kept


class Lanes(types.Type):
    """A vector of `count` floats. An operand with one value applies to every lane."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, count: Any, valid_count: Any) -> Any:
    """Load `count` lanes, a compile-time constant, from a flat `offset` in a contiguous array.

    Only the first `valid_count` are read, and the others are 0.
    """
    lanes = Lanes(array.dtype, count.literal_value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = _get_pointer(context, builder, lanes, array, *args[:2])
        limit = _broadcast(builder, builder.trunc(args[3], _INT32), lanes.count)
        mask = builder.icmp_signed("<", _create_indices(range(lanes.count)), limit)
        zeros = context.get_value_type(lanes)(None)
        return _call_llvm(builder, "masked.load", [pointer, _INT32(1), mask, zeros], ".p0")

    return lanes(array, types.intp, count, types.intp), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, lanes: Lanes) -> Any:
    """Store `lanes` at a flat `offset` in a contiguous array."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _get_pointer(context, builder, lanes, array, *args[:2]), align=1)

    return types.void(array, types.intp, lanes), generate


@intrinsic
def sum_lanes(_: Any, lanes: Lanes) -> Any:
    """Put the sum of all lanes, whose number is a power of two, into every lane."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector, distance = args[0], lanes.count
        while distance := distance // 2:
            partners = _create_indices(i ^ distance for i in range(lanes.count))
            vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, partners))
        return vector

    return lanes(lanes), generate


def _get_pointer(
    context: Any, builder: Any, lanes: Lanes, array_type: Any, array: Any, offset: Any
) -> Any:
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    return builder.bitcast(element, context.get_value_type(lanes).as_pointer())


def _create_indices(values: Iterable[int]) -> Any:
    constants = [_INT32(value) for value in values]
    return ir.VectorType(_INT32, len(constants))(constants)


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    """Repeat a scalar, or a vector of one lane, to fill `count` lanes."""
    if not isinstance(value.type, ir.VectorType):
        value = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT32(0))
    if value.type.count == count:
        return value
    return builder.shuffle_vector(value, value, _create_indices([0] * count))


def _call_llvm(builder: Any, name: str, arguments: list[Any], suffix: str = "") -> Any:
    """Call an LLVM intrinsic that returns the type of its last argument."""
    vector_type = arguments[-1].type
    name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}{suffix}"
    signature = ir.FunctionType(vector_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _infer_result(*operands: Any) -> Lanes | None:
    vectors = [operand for operand in operands if isinstance(operand, Lanes)]
    return max(vectors, key=lambda lanes: lanes.count, default=None)


def _define_operator(name: str, emit: Callable[..., Any]) -> None:
    """Define `operator.<name>` and its in-place form on lanes, and on lanes with numbers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = signature.return_type
        operands = [
            x if isinstance(x_type, Lanes) else context.cast(builder, x, x_type, result.dtype)
            for x, x_type in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *(_broadcast(builder, x, result.count) for x in operands))

    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        type_callable(function)(lambda _: lambda left, right: _infer_result(left, right))
        for operand_types in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(function, *operand_types)(generate)


_define_operator("add", partial(ir.IRBuilder.fadd, flags=_FLAGS))
_define_operator("sub", partial(ir.IRBuilder.fsub, flags=_FLAGS))
_define_operator("mul", partial(ir.IRBuilder.fmul, flags=_FLAGS))
_define_operator("truediv", partial(ir.IRBuilder.fdiv, flags=_FLAGS))
_define_operator("pow", lambda builder, *operands: _call_llvm(builder, "pow", [*operands]))
type_callable(operator.neg)(lambda _: lambda operand: _infer_result(operand))
lower_builtin(operator.neg, Lanes)(lambda _, builder, __, args: builder.fneg(args[0], flags=_FLAGS))
