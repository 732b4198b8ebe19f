"""The `philox` primitive: the 32 random bits that ATen's CUDA dropout draws for one element.

Its kernel (Dropout.cu) runs `threads` threads. In each turn, each takes `groups` groups of four elements, in
the order of memory. A thread has a Philox4x32-10 sequence of its own, with a counter for each group.
"""

from collections.abc import Callable
from typing import Any

WORDS = 4  # that one counter gives
# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", as in curand_philox4x32_x.h.
ROUNDS, MULTIPLIERS, KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_LOW = 2**32 - 1


def philox(
    seed: Any, offset: Any, group: Any, word: Any, groups: Any, threads: Any, quotient: Callable
) -> Any:
    """For the element at `group * 4 + word`. On int64 tensors or expressions, which `quotient` divides."""
    vector = quotient(group, groups)
    turn = quotient(vector, threads)
    counter = ((offset >> 2) & (2**62 - 1)) + turn * groups + (group - vector * groups)
    (a, b), (c, d), keys = _halves(counter), _halves(vector - turn * threads), _halves(seed)
    for _ in range(ROUNDS):
        (low_a, high_a), (low_c, high_c) = _halves(a * MULTIPLIERS[0]), _halves(c * MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [(key + step) & _LOW for key, step in zip(keys, KEY_STEPS)]
    odd, late = word & 1, word >> 1
    return _either(late, _either(odd, a, b), _either(odd, c, d))


def _halves(x: Any) -> list[Any]:
    return [x & _LOW, (x >> 32) & _LOW]


def _either(bit: Any, if_0: Any, if_1: Any) -> Any:
    return if_0 + bit * (if_1 - if_0)
