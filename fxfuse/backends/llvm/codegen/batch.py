"""One module for many small kernels, which spares each a call from Python and lets threads share them."""

import re
from collections.abc import Sequence

from fxfuse.backends.llvm.codegen.builder import Builder, Val, constant
from fxfuse.backends.llvm.codegen.module import ARGUMENTS, BEGIN, END, Module, write_module

_OWN_NAMES = re.compile(r"@(body|run)\b")
_MEMBERS = Val("@members", "ptr")  # for each, its function and the slot of its first argument


def write_batch(members: Sequence[Module], starts: Sequence[int], grain: int) -> Module:
    """A step runs one of the `members`, none of which may fail. A thread gets `grain` of them or more."""
    numbers = {module: at for at, module in enumerate(dict.fromkeys(members))}
    rows = (f"{{ptr, i64}} {{ptr @run{numbers[each]}, i64 {start}}}" for each, start in zip(members, starts))
    table = f"{_MEMBERS.text} = private constant [{len(members)} x {{ptr, i64}}] [{', '.join(rows)}]"
    declarations = dict.fromkeys([*(line for module in numbers for line in module.declarations), table])
    b = Builder(declarations)
    with b.loop(BEGIN, END) as index:
        row = b.offset(_MEMBERS, "{ptr, i64}", index)
        run, start = b.load(row, "ptr"), b.load(b.offset(row, "i64", 1), "i64")
        b.effect(f"call i32 {run.text}({b.offset(ARGUMENTS, 'i64', start)})", "i32")
    own = write_module(b, Builder(declarations), constant(len(members)), constant(grain))
    renamed = [_OWN_NAMES.sub(rf"@\g<1>{at}", module.functions) for module, at in numbers.items()]
    return Module("\n".join([*renamed, own.functions]), own.declarations)
