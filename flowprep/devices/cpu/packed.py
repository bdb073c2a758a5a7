"""The `packed` codec's work on the host, a field at a time. docs/format.md has the layout.

Indices into the streams are unsigned, which spares Numba its test for negative ones.
"""

import numpy as np

from flowprep.devices.cpu.integers import RUN, add_up, count_bits, first_bit
from flowprep.devices.cpu.jit import inline, jit

_ESCAPE = 3  # the 2-bit code of a residual that is spelled out among the escapes
_HUGE = 255  # the escape of a residual that takes two more bytes
_CODES_PER_WORD = 32
_LOW_BITS = np.uint64(0x5555555555555555)  # of each code in a word

# For each byte of codes, its four residuals as one word of int16. Escapes are filled in afterwards.
_CODES_OF_BYTE = np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3
_RESIDUALS_OF_BYTE = np.array([0, -1, 1, 0], np.int16)[_CODES_OF_BYTE].view(np.uint64).ravel()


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
    words = np.zeros((2 * height * width + _CODES_PER_WORD - 1) // _CODES_PER_WORD, np.uint64)
    all_codes = words.view(np.uint8)
    for i in range(len(codes)):
        all_codes[i] = codes[i]
    fours = np.empty(len(all_codes), np.uint64)
    for i in range(len(all_codes)):
        fours[i] = _RESIDUALS_OF_BYTE[all_codes[i]]
    changes = fours.view(np.int16)
    if not _fill_in_escapes(words, escapes, changes):
        return False
    total = np.int16(0)
    for start in range(0, len(changes), RUN):
        total = add_up(changes, start, total)

    for component in range(2):
        values = np.zeros(out.shape[2], np.int16)
        for y in range(top + out.shape[1]):
            row = changes[(component * height + y) * width + left :]
            for x in range(len(values)):
                values[x] += row[x]
            if y >= top:
                out_row = out[component, y - top]
                for x in range(len(values)):
                    out_row[x] = np.float32(values[x]) * step
    return True


@jit
def _fill_in_escapes(words: np.ndarray, escapes: np.ndarray, residuals: np.ndarray) -> bool:
    count = 0
    for word in words:
        count += count_bits(_escape_bits(word))
    if count > len(escapes):
        return False
    taken, next_huge = 0, count
    for word_number, word in enumerate(words):
        bits = _escape_bits(word)
        while bits:
            excess = np.int64(escapes[np.uint64(taken)])
            taken += 1
            if excess == _HUGE:
                if next_huge + 2 > len(escapes):
                    return False
                excess = np.int64(escapes[next_huge] | escapes[next_huge + 1] << 8)
                next_huge += 2
            zigzag = excess + _ESCAPE
            residuals[_first_place(word_number, bits)] = (zigzag >> 1) ^ -(zigzag & 1)
            bits = _without_first(bits)
    return next_huge == len(escapes)
