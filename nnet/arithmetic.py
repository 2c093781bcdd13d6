"""Whole-number arithmetic that Python lacks."""


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide and round up, exactly however large the numbers are."""
    return -(-numerator // denominator)
