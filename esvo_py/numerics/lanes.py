"""Eight numbers that a kernel works on at once, in the processor's vector registers (SIMD).

The compiler vectorises only long, plain loops by itself. Lanes do it for short and irregular ones, on any processor.
They take the usual operators, `abs`, `min`, `max` and `math.sqrt`. A plain number beside them counts for all eight,
and takes their type. A comparison gives a mask for `where`. All this works inside kernels only.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable
from numba.np.arrayobj import populate_array

Lanes = Any  # for annotations
WIDTH = 8
LANE_NUMBERS = np.arange(WIDTH, dtype=np.int32)


class _LanesType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


_MASK = _LanesType(types.boolean)


@lower_cast(types.Number, _LanesType)
def _broadcast(context: Any, builder: Any, source: Any, kind: _LanesType, value: Any) -> Any:
    empty, number = context.get_value_type(kind)(None), context.cast(builder, value, source, kind.dtype)
    first = builder.insert_element(empty, number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _common_type(*kinds: Any) -> _LanesType | None:
    """The type of those that are Lanes, if they agree and the others are numbers."""
    found = {kind for kind in kinds if not isinstance(kind, types.Number)}
    return kind if len(found) == 1 and isinstance(kind := found.pop(), _LanesType) else None


def _is_float(vector: Any) -> bool:
    return not isinstance(vector.type.element, ir.IntType)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls the LLVM intrinsic `name` for the type of its last argument."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.{name}.v{WIDTH}{arguments[-1].type.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, fastmath=("reassoc", "nsz") if _is_float(arguments[-1]) else ())


def _compare(builder: Any, relation: str, a: Any, b: Any) -> Any:
    return (builder.fcmp_ordered if _is_float(a) else builder.icmp_signed)(relation, a, b)


def _define_binary(function: Any, emit: Callable[[Any, Any, Any], Any], gives_mask: bool = False) -> None:
    @type_callable(function)
    def typer(_: Any) -> Any:
        return lambda a, b: (kind := _common_type(a, b)) and (_MASK if gives_mask else kind)

    @lower_builtin(function, _LanesType, _LanesType)
    @lower_builtin(function, _LanesType, types.Number)
    @lower_builtin(function, types.Number, _LanesType)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _common_type(*signature.args)
        return emit(builder, *(context.cast(builder, *typed, kind) for typed in zip(values, signature.args)))


def _define_arithmetic(name: str, on_floats: str, on_integers: str) -> None:
    for function in getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"):
        _define_binary(function, lambda code, a, b: getattr(code, on_floats if _is_float(a) else on_integers)(a, b))


def _define_comparison(function: Any, relation: str) -> None:
    _define_binary(function, lambda code, a, b: _compare(code, relation, a, b), gives_mask=True)


def _define_on_floats(function: Any, emit: Callable[[Any, Any], Any]) -> None:
    type_callable(function)(lambda _: lambda a: _common_type(a))
    lower_builtin(function, _LanesType)(lambda context, builder, signature, values: emit(builder, *values))


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", "sdiv")
_define_arithmetic("and", "and_", "and_")
_define_arithmetic("lshift", "shl", "shl")
_define_arithmetic("rshift", "ashr", "ashr")
_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")
_define_binary(max, lambda code, a, b: code.select(_compare(code, ">", a, b), a, b))
_define_binary(min, lambda code, a, b: code.select(_compare(code, "<", a, b), a, b))
_define_on_floats(operator.neg, lambda code, a: code.fneg(a))
_define_on_floats(abs, lambda code, a: _call(code, "fabs", a.type, a))
_define_on_floats(math.sqrt, lambda code, a: _call(code, "sqrt", a.type, a))


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    parts = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        for end in index, builder.add(index, index.type(WIDTH - 1)):
            cgutils.do_boundscheck(context, builder, end, parts.nitems)
    vector = context.get_value_type(_LanesType(kind.dtype))
    return builder.bitcast(builder.gep(parts.data, [index]), vector.as_pointer())


def _load(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=1)

    return (_LanesType(array.dtype)(array, types.intp), generate) if array.layout == "C" else None


def _store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, *values[:2]), align=1)

    return (types.void(array, types.intp, _LanesType(array.dtype)), generate) if array.layout == "C" else None


def _as_lanes(_: Any, array: Any) -> Any:
    kind = types.Array(_LanesType(array.dtype), array.ndim - 1, "C", aligned=False)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old, new = context.make_array(array)(context, builder, values[0]), context.make_array(kind)(context, builder)
        shape, strides = (cgutils.unpack_tuple(builder, field)[:-1] for field in (old.shape, old.strides))
        populate_array(new, builder.bitcast(old.data, new.data.type), shape, strides, strides[-1], old.meminfo)
        context.nrt.incref(builder, kind, new._getvalue())
        return new._getvalue()

    return (kind(array), generate) if array.layout == "C" else None


def _converted(_: Any, lanes: Any, to: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = context.get_value_type(signature.return_type)
        on_floats, on_integers = (builder.fpext, builder.sitofp), (builder.fptosi, builder.trunc)
        convert = (on_floats if isinstance(to.instance_type, types.Float) else on_integers)[not _is_float(values[0])]
        return convert(values[0], result)

    return _LanesType(to.instance_type)(lanes, to), generate


def _where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    kind = _common_type(a, b) or _LanesType(types.int32)
    return kind(_MASK, kind, kind), lambda context, builder, signature, values: builder.select(*values)


def _total(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = values[0].type.element
        if _is_float(values[0]):
            return _call(builder, "vector.reduce.fadd", number, number(0), *values)
        return _call(builder, "vector.reduce.add", number, *values)

    return _common_type(lanes) and (lanes.dtype(lanes), generate)


def _greatest(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = "vector.reduce.fmax" if _is_float(values[0]) else "vector.reduce.smax"
        return _call(builder, name, values[0].type.element, *values)

    return _common_type(lanes) and (lanes.dtype(lanes), generate)


load: Any = intrinsic(_load)  # (array, flat_index): eight elements of a contiguous array
store: Any = intrinsic(_store)  # (array, flat_index, lanes)
as_lanes: Any = intrinsic(
    _as_lanes
)  # (array): a view whose elements are Lanes, of an array whose last axis is WIDTH long
converted: Any = intrinsic(
    _converted
)  # (lanes, dtype): signed integers to or from floats, wider floats, narrower integers
where: Any = intrinsic(_where)  # (mask, a, b); two plain numbers give Lanes of int32
total: Any = intrinsic(_total)  # (lanes): their sum
greatest: Any = intrinsic(_greatest)  # (lanes)
