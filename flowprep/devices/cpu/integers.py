"""Integer instructions for the `packed` codec that Numba has no word for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT = ir.IntType(32)
_FOUR = ir.VectorType(ir.IntType(16), 4)
_BYTES = ir.VectorType(ir.IntType(8), 16)


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """How many bits of a uint64 are set."""
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def first_bit(_: Any, word: Any) -> Any:
    """The number of the lowest set bit of a uint64 that is not 0."""
    is_never_zero = ir.IntType(1)(1)
    return types.uint64(types.uint64), lambda context, builder, signature, args: builder.cttz(args[0], is_never_zero)


@intrinsic
def add_up_codes(_: Any, codes: Any, table: Any, escaped_sums: Any, taken: Any, small_sum: Any, out: Any) -> Any:
    """Write the running sum of the residuals that `codes` stand for to `out`. Returns the new `taken` and `small_sum`.

    A running sum is that of the escaped residuals plus that of the small ones, so a byte takes a shuffle and three
    additions. Sums wrap around at 16 bits, and no bounds are checked.

    Parameters
    ----------
    codes : uint8, four codes each
    table : (256, 4, 4) int16. For each byte: the two bytes of `escaped_sums` that each code takes, from `taken` on;
        the running sum of its small residuals; their total, four times; and its number of escapes
    escaped_sums : int16, the sums of the first 0, 1, 2, ... escaped residuals, and then seven to spare
    taken, small_sum : the escapes and the sum of the small residuals before `codes`
    out : int16, four values for each byte
    """
    result = types.Tuple((types.intp, types.int16))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        codes, table, escaped_sums, out = (
            context.make_array(signature.args[n])(context, builder, args[n]) for n in (0, 1, 2, 5)
        )
        index = args[3].type

        def at(array: Any, offset: Any, kind: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [offset]), kind.as_pointer())

        def lanes(vector: Any, numbers: list[int]) -> Any:
            return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(numbers))(numbers))

        taken = cgutils.alloca_once_value(builder, args[3])
        small_sum = cgutils.alloca_once_value(
            builder, lanes(builder.insert_element(_FOUR(None), args[4], _INT(0)), [0] * 4)
        )
        with cgutils.for_range(builder, codes.nitems) as loop:
            byte = builder.zext(builder.load(builder.gep(codes.data, [loop.index])), index)
            rows = [builder.add(builder.mul(byte, index(16)), index(4 * row)) for row in range(4)]
            choices = builder.load(at(table, rows[0], _BYTES), align=2)  # only its first half counts
            own_sums, own_total = (builder.load(at(table, row, _FOUR), align=2) for row in rows[1:3])
            escapes = builder.zext(builder.load(builder.gep(table.data, [rows[3]])), index)
            offered = builder.load(at(escaped_sums, builder.load(taken), _BYTES), align=2)
            escaped = builder.bitcast(lanes(_picked_bytes(context, builder, offered, choices), list(range(8))), _FOUR)
            sums = builder.add(builder.add(escaped, own_sums), builder.load(small_sum))
            builder.store(sums, at(out, builder.mul(loop.index, index(4)), _FOUR), align=2)
            builder.store(builder.add(builder.load(small_sum), own_total), small_sum)
            builder.store(builder.add(builder.load(taken), escapes), taken)
        last = builder.extract_element(builder.load(small_sum), _INT(0))
        return context.make_tuple(builder, result, [builder.load(taken), last])

    return result(codes, table, escaped_sums, types.intp, types.int16, out), generate


def _picked_bytes(context: Any, builder: Any, offered: Any, choices: Any) -> Any:
    """For each of the first 8 `choices`, that byte of `offered`."""
    _, _, features = context.codegen().magic_tuple()
    if "+ssse3" in features.split(","):  # LLVM does not find this one instruction by itself
        shape = ir.FunctionType(_BYTES, [_BYTES, _BYTES])
        shuffle = cgutils.get_or_insert_function(builder.module, shape, "llvm.x86.ssse3.pshuf.b.128")
        return builder.call(shuffle, [offered, choices])
    picked = _BYTES(None)
    for lane in map(_INT, range(8)):
        byte = builder.extract_element(offered, builder.extract_element(choices, lane))
        picked = builder.insert_element(picked, byte, lane)
    return picked
