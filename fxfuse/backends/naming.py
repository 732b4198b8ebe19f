"""What a launch is called, and what it says of where it came from."""

import itertools
import keyword
import re
from collections.abc import Iterable

from fxfuse.ir.chains import chain_name
from fxfuse.ir.launches import Launch
from fxfuse.ir.steps import Kernel, Origin

NAMED_OPS, NAME_LENGTH = 4, 18  # a kernel's name takes no further op after either
QUOTED_LINES = 12  # of the user's, at the top of a kernel
_NOISE = re.compile("^native_|^fused_|_legit.*|_forward$|_data$|_with_indices")
_UNREMARKABLE = {"to_copy", "convert_element_type", "clone", "copy", "empty", "empty_like"}


def describe(launch: Launch, main: Kernel) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Its name, which is after the first ops of its `main` kernel, all its ops, and the user's lines."""
    ops = tuple("mul" if op == "scale" else op for op in ops_of(launch.origins))  # only names tell them apart
    lines = tuple(dict.fromkeys(origin.line for origin in launch.origins if origin.line))
    return _name(main), ops, lines


def ops_of(origins: Iterable[Origin]) -> tuple[str, ...]:
    """The ops as the user called them: the parts of a decomposed one count once."""
    return tuple(op for op, _ in dict.fromkeys((origin.op, origin.call) for origin in origins))


def _name(main: Kernel) -> str:
    ops = ops_of(sorted(main.origins))
    distinct = list(dict.fromkeys(_NOISE.sub("", op) for op in ops if op not in _UNREMARKABLE)) or ["copy"]
    lengths = itertools.accumulate(map(len, distinct[:NAMED_OPS]), initial=0)
    named = [op for op, before in zip(distinct[:NAMED_OPS], lengths) if before < NAME_LENGTH]
    name = re.sub(r"\W", "_", chain_name(ops) or "_".join(named), flags=re.ASCII) + "_partial" * main.partial
    # Alone, a name could be a keyword, a builtin that the body uses, or a function of CUDA's.
    return name if "_" in name and not keyword.iskeyword(name) else f"{name}_kernel"
