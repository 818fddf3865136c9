"""Numbers as text, with enough digits whatever their unit."""

import math

MAX_DECIMALS = 7  # beyond which a number gets an exponent


def shown(value: float, decimals: int, interval: tuple[float, float] | None = None) -> str:
    """`value`, or `value [low, high]`, with three significant digits or more.

    Args:
        value: The number.
        decimals: The fewest that it gets.
        interval: Its ends get the same decimals, and enough of them to differ.
    """
    numbers = [value, *(interval or ())]
    size, width = max(map(abs, numbers)), max(numbers) - min(numbers)
    if 0 < size < math.inf:
        decimals = max(decimals, 2 - math.floor(math.log10(size)))
    if width > 1e-6 * size:  # any less is rounding
        decimals = max(decimals, -math.floor(math.log10(width)))
    form = f"z.{decimals}f" if decimals <= MAX_DECIMALS else "z.2e"
    middle, *ends = (format(number, form) for number in numbers)
    return f"{middle} [{', '.join(ends)}]" if ends else middle
