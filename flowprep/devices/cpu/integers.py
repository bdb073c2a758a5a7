"""Integer instructions that Numba has no word for. Its cache does not notice edits to this file."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

RUN = 16  # values that `add_up` takes at once
_INT = ir.IntType(32)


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
def add_up(_: Any, array: Any, offset: Any, before: Any) -> Any:
    """Replace RUN int16 values by their running sum, begun at `before`, and return its end. Sums wrap around."""
    vector = ir.VectorType(ir.IntType(16), RUN)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def pick(source: Any, lanes: list[int]) -> Any:
            """Lane RUN is 0."""
            return builder.shuffle_vector(source, vector(None), ir.VectorType(_INT, RUN)(lanes))

        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer())
        sums = builder.load(address, align=2)
        for half in (1, 2, 4, 8):  # the upper half of each group of lanes takes on the sum of its lower half
            lower_ends = [lane // half * half - 1 if lane & half else RUN for lane in range(RUN)]
            sums = builder.add(sums, pick(sums, lower_ends))
        start = pick(builder.insert_element(vector(None), args[2], _INT(0)), [0] * RUN)
        builder.store(builder.add(sums, start), address, align=2)
        return builder.add(args[2], builder.extract_element(sums, _INT(RUN - 1)))

    return types.int16(array, types.intp, types.int16), generate
