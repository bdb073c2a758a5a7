"""Explicit SIMD for Numba kernels: float32 vectors that LLVM maps to AVX-512, AVX2 or NEON.

Vectors support + - * / and unary minus; a scalar operand is repeated in every lane. Loads and stores take a
C-ordered array and a flat element offset, and check no bounds.

An operation's result is as wide as its operands. The functions here that make a vector give 16 lanes, which the
matchers' layouts are built on; those in `native.py` give as many as suit the CPU.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"float32x{count}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.count))


_FULL = Vector(LANES)


def _ints(values: Any) -> ir.Constant:
    values = list(values)
    return ir.Constant(ir.VectorType(_INT, len(values)), values)


def _repeat(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(single, single, _ints([0] * count))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *args: _call(builder, f"llvm.{name}.v{args[0].type.count}f32", args[0].type, *args)


def _lanewise(emit: Callable[..., Any], *operands: Any, default: Vector = _FULL) -> tuple[Any, Any]:
    """An intrinsic's signature and code generator, for `emit` applied to operands that are all made vectors."""
    vector = next((operand for operand in operands if isinstance(operand, Vector)), default)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg if kind == vector else _repeat(builder, context.cast(builder, arg, kind, types.float32), vector.count)
            for arg, kind in zip(args, signature.args)
        ]
        return emit(builder, *vectors)

    return vector(*operands), generate


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a: _lanewise(emit, a))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: _lanewise(emit, a, b))


def _overload_operator(symbol: Any, instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if Vector in (type(a), type(b)) else None)


for _name in ("add", "sub", "mul"):
    _overload_operator(getattr(operator, _name), f"f{_name}")
_overload_operator(operator.truediv, "fdiv")
_negate = _unary(lambda builder, a: builder.fneg(a))
overload(operator.neg)(lambda a: (lambda a: _negate(a)) if isinstance(a, Vector) else None)


def _as_ints(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(_INT, vector.type.count))


def _exponent(builder: Any, a: Any) -> Any:
    lanes = a.type.count
    biased = builder.lshr(_as_ints(builder, a), _ints([23] * lanes))
    return builder.sitofp(builder.sub(biased, _ints([127] * lanes)), a.type)


def _power_of_two(builder: Any, a: Any) -> Any:
    lanes = a.type.count
    biased = builder.add(builder.fptosi(a, ir.VectorType(_INT, lanes)), _ints([127] * lanes))
    return builder.bitcast(builder.shl(biased, _ints([23] * lanes)), a.type)


def _woven(start: int, lanes: int) -> list[int]:
    return [start + lane // 2 + lane % 2 * lanes for lane in range(lanes)]


def _shuffle(order: Callable[[int], Iterable[int]]) -> Any:
    """`order(lanes)` says which of the lanes of both operands, numbered through, make up the result."""
    return _binary(lambda builder, a, b: builder.shuffle_vector(a, b, _ints(order(a.type.count))))


sqrt = _unary(_llvm("sqrt"))
floor = _unary(_llvm("floor"))
rint = _unary(_llvm("rint"))
absolute = _unary(_llvm("fabs"))
exponent = _unary(_exponent)  # floor(log2(a)) of a positive, normal number
power_of_two = _unary(_power_of_two)  # 2 ** a for a whole a from -126 to 127
copysign = _binary(_llvm("copysign"))
# If `a` is NaN, both give `b`.
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
# `a` moved one lane up with the last lane of `before` in front; and one lane down, with the first of `after` behind.
shift_up = _shuffle(lambda lanes: range(lanes - 1, 2 * lanes - 1))
shift_down = _shuffle(lambda lanes: range(1, lanes + 1))
# Every second one of the lanes of `a` and `b`; and the two halves of `a` and `b` taken in turns, which undoes it.
evens = _shuffle(lambda lanes: range(0, 2 * lanes, 2))
odds = _shuffle(lambda lanes: range(1, 2 * lanes, 2))
weave_low = _shuffle(lambda lanes: _woven(0, lanes))
weave_high = _shuffle(lambda lanes: _woven(lanes // 2, lanes))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _lanewise(_llvm("fmuladd"), a, b, c)


@intrinsic
def if_less(_: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """`yes` where a < b, and `no` elsewhere."""
    return _lanewise(lambda builder, a, b, *rest: builder.select(builder.fcmp_ordered("<", a, b), *rest), a, b, yes, no)


def make_splat(lanes: int) -> Any:
    """`splat(a)` is the scalar `a` in every lane."""
    return intrinsic(lambda _, a: _lanewise(lambda builder, a: a, a, default=Vector(lanes)))


def make_lane_numbers(lanes: int) -> Any:
    """`lane_numbers()` is 0, 1, 2 and so on."""
    numbers = ir.Constant(ir.VectorType(ir.FloatType(), lanes), list(map(float, range(lanes))))
    return intrinsic(lambda _: (Vector(lanes)(), lambda *_: numbers))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, taken in order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.vector.reduce.fadd.v{vector.count}f32", ir.FloatType(), ir.FloatType()(0), args[0])

    return types.float32(vector), generate


def _address(context: Any, builder: Any, signature: Any, args: Any, count: int) -> Any:
    """A pointer to `count` elements of the array args[0], from the offset args[1]."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    element = context.get_data_type(signature.args[0].dtype)
    return builder.bitcast(builder.gep(data, [args[1]], inbounds=True), ir.VectorType(element, count).as_pointer())


def make_load(lanes: int) -> Any:
    """`load(array, offset)` reads float32 or uint8 elements."""
    vector = Vector(lanes)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(_address(context, builder, signature, args, vector.count), align=1)
        is_float = signature.args[0].dtype == types.float32
        return loaded if is_float else builder.uitofp(loaded, context.get_value_type(vector))

    return intrinsic(lambda _, array, offset: (vector(array, types.intp), generate))


def make_load_within(lanes: int) -> Any:
    """`load_within` is like `load` of float32, but lanes that lie outside the array are not read, and are 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(signature.args[0])(context, builder, args[0])
        vector = context.get_value_type(signature.return_type)
        first, count = (_repeat(builder, builder.trunc(each, _INT), lanes) for each in (args[1], source.nitems))
        inside = builder.icmp_unsigned("<", builder.add(first, _ints(range(lanes))), count)  # negative is huge
        address = builder.bitcast(builder.gep(source.data, [args[1]]), vector.as_pointer())
        return _call(builder, f"llvm.masked.load.v{lanes}f32.p0", vector, address, _INT(4), inside, vector(None))

    return intrinsic(lambda _, array, offset: (Vector(lanes)(array, types.intp), generate))


def make_load_columns(lanes: int) -> Any:
    """`load_columns(array, offset, pitch)` gives, as a tuple, the four float32 columns of a row for each lane."""
    result = types.UniTuple(Vector(lanes), 4)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, offset, pitch = args
        starts = [builder.add(offset, builder.mul(pitch, pitch.type(row))) for row in range(lanes)]
        rows = [builder.load(_address(context, builder, signature, (array, start), 4), align=4) for start in starts]
        blocks = [_joined(builder, rows[first::4]) for first in range(4)]
        # Each run of four lanes is transposed by itself, which takes the cheapest shuffles.
        for _ in range(2):
            weaves = [
                _ints(run + lane for run in range(0, lanes, 4) for lane in (n, lanes + n, n + 1, lanes + n + 1))
                for n in (0, 2)
            ]
            blocks = [builder.shuffle_vector(blocks[i], blocks[i + 2], weave) for i in range(2) for weave in weaves]
        return context.make_tuple(builder, result, blocks)

    return intrinsic(lambda _, array, offset, pitch: (result(array, types.intp, types.intp), generate))


def _joined(builder: Any, parts: list[Any]) -> Any:
    """One vector of all `parts`, whose number is a power of two."""
    while len(parts) > 1:
        both = _ints(range(2 * parts[0].type.count))
        parts = [builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


splat, lane_numbers = make_splat(LANES), make_lane_numbers(LANES)
load, load_within = make_load(LANES), make_load_within(LANES)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write the lanes. Into an integer array they are truncated, and must be within its range."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[2]
        if array.dtype != types.float32:
            value = builder.fptosi(value, ir.VectorType(_INT, vector.count))
            if array.dtype.bitwidth < 32:
                value = builder.trunc(value, ir.VectorType(ir.IntType(array.dtype.bitwidth), vector.count))
        builder.store(value, _address(context, builder, signature, args, vector.count), align=1)

    return types.void(array, types.intp, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start bringing an element into the L2 cache. It may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        for_reading, second_level, as_data = _INT(0), _INT(2), _INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, second_level, as_data)

    return types.void(array, types.intp), generate


@intrinsic
def load_transposed(_: Any, array: Any, offset: Any) -> Any:
    """The 16 columns of the 16x16 block at `offset`, as a tuple."""
    result = types.UniTuple(_FULL, LANES)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _address(context, builder, signature, args, LANES)
        rows = [builder.load(builder.gep(first, [_INT(row)]), align=4) for row in range(LANES)]
        half = LANES // 2
        weaves = [_ints(_woven(start, LANES)) for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], weave) for i in range(half) for weave in weaves]
        return context.make_tuple(builder, result, rows)

    return result(array, types.intp), generate


@intrinsic
def any_less(_: Any, a: Any, b: Any) -> Any:
    """Whether a < b in any lane."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = ir.IntType(a.type.count)
        return builder.icmp_unsigned("!=", builder.bitcast(builder.fcmp_ordered("<", a, b), bits), bits(0))

    return types.boolean(a, b), _lanewise(emit, a, b)[1]


@intrinsic
def load_one(_: Any, array: Any, offset: Any) -> Any:
    """One float32 element, repeated in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        single = builder.load(_address(context, builder, signature, args, 1), align=4)
        return builder.shuffle_vector(single, single, _ints([0] * LANES))

    return _FULL(array, types.intp), generate


@intrinsic
def gather_pairs(_: Any, array: Any, offset: Any, indices: Any) -> Any:
    """The float32 elements at `offset` plus each lane's whole number, and those right after them."""
    result, lanes = types.UniTuple(indices, 2), indices.count

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = builder.fptosi(args[2], ir.VectorType(_INT, lanes))
        parts = []
        for lane in range(lanes):
            at = builder.add(args[1], builder.sext(builder.extract_element(whole, _INT(lane)), args[1].type))
            parts.append(builder.load(_address(context, builder, signature, (args[0], at), 2), align=4))
        both = _joined(builder, parts)
        halves = [builder.shuffle_vector(both, both, _ints(range(start, 2 * lanes, 2))) for start in (0, 1)]
        return context.make_tuple(builder, result, halves)

    return result(array, types.intp, indices), generate
