"""Help with printing."""

from collections.abc import Iterable


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
