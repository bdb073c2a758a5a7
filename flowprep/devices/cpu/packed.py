"""The `packed` codec's work on the host, a field at a time. docs/format.md has the layout.

Indices into the streams are unsigned, which spares Numba its test for negative ones.
"""

import numpy as np

from flowprep.devices.cpu.integers import add_up_codes, count_bits, first_bit
from flowprep.devices.cpu.jit import inline, jit

_ESCAPE = 3  # the 2-bit code of a residual that is spelled out among the escapes
_HUGE = 255  # the escape of a residual that takes two more bytes
_CODES_PER_WORD = 32
_LOW_BITS = np.uint64(0x5555555555555555)  # of each code in a word

_BLOCK_ROWS = 16  # decoded at once. They stay in the processor's first cache, and begin on a byte of codes


def _byte_table() -> np.ndarray:
    """The table of `add_up_codes`."""
    codes = np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3
    escapes = (codes == _ESCAPE).cumsum(axis=1)
    small_sums = np.array([0, -1, 1, 0])[codes].cumsum(axis=1)
    byte_pairs = 2 * escapes + ((2 * escapes + 1) << 8)
    last = [3] * 4
    return np.stack([byte_pairs, small_sums, small_sums[:, last], escapes[:, last]], axis=1).astype(np.int16, order="C")


_BYTE_TABLE = _byte_table()


@inline
def _escape_bits(word: np.uint64) -> np.uint64:
    """The low bit of each of the word's codes that is an escape."""
    return word & (word >> np.uint64(1)) & _LOW_BITS


@inline
def _first_place(word_number: int, bits: np.uint64) -> np.uint64:
    """The place in the field of the code that the lowest of `bits` belongs to."""
    return np.uint64(word_number * _CODES_PER_WORD) + (first_bit(bits) >> np.uint64(1))


@inline
def _without_first(bits: np.uint64) -> np.uint64:
    return bits & (bits - np.uint64(1))


@jit
def split(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the escapes, both uint8, of a field's (2, 2, H, W) low and high bytes."""
    values = planes[0].size
    zigzags = _zigzag_residuals(planes)
    codes = _codes(zigzags)
    escapes, huge = np.empty(3 * values, np.uint8), np.empty(values, np.uint16)
    count = huge_count = 0
    for word_number, word in enumerate(codes.view(np.uint64)):
        bits = _escape_bits(word)
        while bits:
            excess = zigzags[_first_place(word_number, bits)] - _ESCAPE
            escapes[np.uint64(count)] = min(excess, _HUGE)
            count += 1
            if excess >= _HUGE:
                huge[huge_count] = excess
                huge_count += 1
            bits = _without_first(bits)
    escapes[count : count + 2 * huge_count] = huge[:huge_count].view(np.uint8)
    return codes[: (values + 3) // 4], escapes[: count + 2 * huge_count]


@jit
def _zigzag_residuals(planes: np.ndarray) -> np.ndarray:
    """The residuals, with 0, -1, 1, -2, ... as 0, 1, 2, 3, ..., and then zeros up to a whole word of codes."""
    _, _, height, width = planes.shape
    values = 2 * height * width
    zigzags = np.empty(values + -values % _CODES_PER_WORD, np.uint16)
    zigzags[values:] = 0
    changes = np.zeros(1 + width, np.int16)  # from the row above; the first is the last of the row before
    for component in range(2):
        above = np.zeros(width, np.int16)
        for y in range(height):
            low, high = planes[0, component, y], planes[1, component, y]
            changes[0] = changes[width]
            for x in range(width):
                value = np.int16(low[x] | high[x] << 8)
                changes[1 + x] = value - above[x]
                above[x] = value
            row = zigzags[(component * height + y) * width :]
            for x in range(width):
                residual = np.int16(changes[1 + x] - changes[x])
                row[x] = (residual << 1) ^ (residual >> 15)
    return zigzags


@jit
def _codes(zigzags: np.ndarray) -> np.ndarray:
    singles = np.empty(len(zigzags), np.uint8)
    for i in range(len(zigzags)):
        singles[i] = min(zigzags[i], np.uint16(_ESCAPE))
    fours = singles.view(np.uint32)
    codes = np.empty(len(fours), np.uint8)
    for i in range(len(fours)):
        codes[i] = fours[i] | fours[i] >> 6 | fours[i] >> 12 | fours[i] >> 18
    return codes


@jit
def join(
    codes: np.ndarray,
    escapes: np.ndarray,
    step: np.float32,
    size: tuple[int, int],
    corner: tuple[int, int],
    out: np.ndarray,
) -> bool:
    """Write a window of a field to `out`, (2, rows, columns) float32, in pixels. False if the streams do not agree.

    `size` is the field's (height, width), and `corner` the window's (top, left).
    """
    (height, width), (top, left) = size, corner
    count = _count_escapes(codes)
    escaped_sums = np.empty(count + 8, np.int16)
    if not _add_up_escapes(escapes, count, escaped_sums):
        return False
    changes = np.zeros(_BLOCK_ROWS * width, np.int16)  # from the row above
    values = np.zeros(out.shape[2], np.int16)
    taken, small_sum = 0, np.int16(0)
    for row_number in range(height + top + out.shape[1]):
        row_in_block = row_number % _BLOCK_ROWS
        if row_in_block == 0:
            block = codes[row_number * width // 4 :][: len(changes) // 4]
            taken, small_sum = add_up_codes(block, _BYTE_TABLE, escaped_sums, taken, small_sum, changes)
        if row_number == height:
            values[:] = 0
        component = int(row_number >= height)
        y, row = row_number - component * height - top, changes[row_in_block * width + left :]
        if 0 <= y < out.shape[1]:
            out_row = out[component, y]
            for x in range(len(values)):
                values[x] += row[x]
                out_row[x] = np.float32(values[x]) * step
        else:
            for x in range(len(values)):
                values[x] += row[x]
    return True


@jit
def _count_escapes(codes: np.ndarray) -> int:
    in_words = len(codes) // 8 * 8
    count = 0
    for word in codes[:in_words].view(np.uint64):
        count += count_bits(_escape_bits(word))
    for byte in codes[in_words:]:
        count += count_bits(_escape_bits(np.uint64(byte)))
    return count


@jit
def _add_up_escapes(escapes: np.ndarray, count: int, sums: np.ndarray) -> bool:
    """Write the sums of the first 0 to `count` residuals that `escapes` spell out. False unless there are so many."""
    if count > len(escapes):
        return False
    residuals = sums[1:]
    for i in range(count):
        residuals[i] = _residual(escapes[i])
    total, next_huge = 0, count
    sums[0] = 0
    for i in range(count):
        if escapes[i] == _HUGE:
            if next_huge + 2 > len(escapes):
                return False
            residuals[i] = _residual(escapes[next_huge] | escapes[next_huge + 1] << 8)
            next_huge += 2
        total += residuals[i]
        residuals[i] = total
    return next_huge == len(escapes)


@inline
def _residual(excess: int) -> np.int16:
    zigzag = np.int32(excess) + _ESCAPE
    return np.int16((zigzag >> 1) ^ -(zigzag & 1))
