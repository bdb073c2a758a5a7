"""Cutting a count of items into parts."""


def slices(count: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `count` items."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def ceil_div(count: int, size: int) -> int:
    """How many parts of `size` it takes to hold `count` items."""
    return -(-count // size)
