"""The frame of every module: `body` takes a range of steps, and `run` shares the steps out among threads."""

from typing import NamedTuple

from fxfuse.backends.llvm.codegen.builder import Builder, Val, constant

BEGIN, END = Val("%begin", "i64"), Val("%end", "i64")  # the body's range
ARGUMENTS = Val("%arguments", "ptr")  # 8 bytes each
_UNPACK = ["%arguments = load ptr, ptr %context", "%status = getelementptr i64, ptr %context, i64 1"]
# A large scratch buffer must not jump over the stack's guard page.
_ATTRIBUTES = 'attributes #0 = { nounwind "probe-stack"="inline-asm" }'
# LLVM's probe overwrites r11 even if that is in use. It is free at the start of a function, and a use of the
# stack there keeps the probe from being moved further in.
_PROBE_FIRST = ["%first = alloca i8", "store volatile i8 0, ptr %first"]


class Module(NamedTuple):
    functions: str
    declarations: tuple[str, ...]

    @property
    def text(self) -> str:
        return "\n".join([self.functions, *self.declarations, _ATTRIBUTES, ""])


def write_module(body: Builder, entry: Builder, steps: Val, grain: Val | None) -> Module:
    """`steps` and `grain` are values of the `entry`. A thread gets `grain` steps or more; with None, all."""
    b = entry
    context = b.allocate("[2 x i64]")
    status = b.offset(context, "i64", 1)
    b.store(ARGUMENTS, context)
    b.store(constant(0, "i32"), status)
    is_shared = constant(0, "i1")
    if grain:
        b.declarations["@parallel_for = external global ptr"] = None  # null in a forked process
        parallel_for = b.load(Val("@parallel_for", "ptr"), "ptr")
        has_threads = b.binary("icmp ne", parallel_for, Val("null", "ptr"))
        is_shared = b.binary("and", has_threads, b.binary("icmp sge", steps, b.binary("mul", grain, 2)))
        with b.when(is_shared):
            error = b.effect(
                f"call i32 {parallel_for.text}(i64 0, {steps}, {grain}, ptr @body, {context})", "i32"
            )
            with b.when(b.binary("icmp ne", error, 0), rarely=True):
                b.store(constant(-1, "i32"), status)
    with b.when(b.binary("xor", is_shared, 1)):
        b.lines.append(f"call void @body(i64 0, {steps}, {context})")
    body.entry[:0] = _PROBE_FIRST + _UNPACK
    functions = [
        body.text(f"private void @body({BEGIN}, {END}, ptr %context) noinline"),
        b.text(f"i32 @run({ARGUMENTS})", str(b.load(status, "i32"))),
    ]
    return Module("\n".join(functions), tuple(b.declarations))
