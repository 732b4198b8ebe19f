"""Chains of ops that have a name. A kernel made of one is called by it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fxfuse.options import Options

# "scale" is multiplication by a scalar.
CHAINS = {
    ("add", "relu"): "add_relu",
    ("mul", "add"): "mul_add",
    ("add", "mul"): "add_mul",
    ("sigmoid", "mul"): "sigmoid_mul",
    ("tanh", "scale"): "tanh_scale",
    ("add", "relu", "mul"): "add_relu_mul",
}


def chain_name(ops: Sequence[str]) -> str | None:
    """The name of the chain that is exactly these ops. A `scale` counts as `mul` where it has no name."""
    ops = _checked(ops)
    return CHAINS.get(ops) or CHAINS.get(tuple("mul" if op == "scale" else op for op in ops))


def analyze_sequence(ops: Sequence[str]) -> list[tuple[int, str]]:
    """`(position, name)` for each named chain in `ops`, except those that lie inside a longer one."""
    ops, found, covered = _checked(ops), [], 0
    lengths = sorted({len(chain) for chain in CHAINS}, reverse=True)
    for start in range(len(ops)):
        for end in (start + length for length in lengths):
            if covered < end <= len(ops) and (name := chain_name(ops[start:end])):
                found.append((start, name))
                covered = end
    return found


def should_fuse(ops: Sequence[str], options: Mapping[str, Any] | Options | None = None) -> bool:
    """Whether the options `fuse` and `fusion_threshold` allow a kernel for a chain of these ops."""
    parsed = Options.parse(options)
    return len(_checked(ops)) >= parsed.fusion_threshold and parsed.fuse


def _checked(ops: Sequence[str]) -> tuple[str, ...]:
    if isinstance(ops, str) or not isinstance(ops, Sequence) or not all(isinstance(op, str) for op in ops):
        raise TypeError(f"expected a list of op names, such as ['add', 'relu'], not {ops!r}")
    return tuple(ops)
