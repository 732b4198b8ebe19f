"""Where a node came from in the user's code."""

import functools
import os
import re
from pathlib import Path, PurePath

import torch
from torch import fx

from fxfuse._compat.aten import name_of
from fxfuse.ir.backend import SAME_OP
from fxfuse.ir.steps import Origin

PART_OF = "fxfuse_part_of"  # in a node's meta: the op that it was decomposed from, and which call of it
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n    (?!File ")(.*))?')
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1]) + os.sep


def origin_of(node: fx.Node, position: int) -> Origin:
    name = name_of(node.target).strip("_")
    if name == "mul" and len(node.all_input_nodes) == 1 and node.args[0] is not node.args[1]:
        name = "scale"
    name, call = node.meta.get(PART_OF, (name, node.name))
    call = node.meta.get("custom", {}).get(SAME_OP, call)
    return Origin(position, name, call, user_line(node.meta.get("stack_trace") or ""))


@functools.lru_cache(1024)
def user_line(trace: str) -> str:
    """The innermost frame outside torch and fxfuse, as one line of printable text."""
    frames = _FRAME.findall(trace)
    if not frames:
        return ""
    path, number, code = ([frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames)[-1]
    text = f"{PurePath(path).name}:{number}  {code.strip()}".rstrip()
    return "".join(letter if letter.isprintable() else " " for letter in text)
