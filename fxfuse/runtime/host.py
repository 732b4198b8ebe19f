"""The one flat Python function that runs a program."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxfuse._compat import bindings
from fxfuse._compat.ownership import is_spare
from fxfuse.ir.backend import Platform
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.dtypes import FLOATS
from fxfuse.ir.launches import ArgumentTable, Launch, Pointer, RenderedKernel, Scalar
from fxfuse.ir.sizes import Size
from fxfuse.ir.steps import Call, values_in
from fxfuse.ir.text import indented
from fxfuse.runtime.conform import conform
from fxfuse.runtime.python_printer import Place, PythonPrinter
from fxfuse.schedule.program import Allocation, Program
from fxfuse.schedule.specialization_keys import SpecializationKeys

_TANGENT = re.compile(r"tangents_\d+")  # AOTAutograd's name for the gradient of an output


@dataclass(frozen=True)
class Host:
    text: str  # defines `run(args)`
    namespace: dict[str, Any]


def write_host(
    program: Program,
    kernels: Mapping[Launch, RenderedKernel],
    platform: Platform,
    keys: SpecializationKeys | None,
    watch: bool = False,
) -> Host:
    """With `keys`, a call whose key isn't `_KEY` goes to `_other(key)`.

    With `watch`, `_watch(position, tensors)` sees what each command wrote.
    """
    writer = _HostWriter(program, kernels, platform, watch)
    entry, body = writer.entry(keys), writer.body()
    if platform.enter:
        body = [*platform.enter, "try:", *indented(body), "finally:", *indented(platform.leave)]
    return Host("\n".join(["def run(args):", *indented(entry + body), ""]), writer.namespace)


class _HostWriter(PythonPrinter):
    def __init__(
        self, program: Program, kernels: Mapping[Launch, RenderedKernel], platform: Platform, watch: bool
    ) -> None:
        super().__init__(platform.namespace)
        self.namespace["_conform"] = conform
        self.program, self.kernels, self.platform, self.watch = program, kernels, platform, watch
        self.lines: list[str] = []
        launches = [command for command in program.commands if isinstance(command, Launch)]
        self.addressed = {value.storage for each in launches for value in (*each.reads, *each.writes)}
        self.relied_on = self.addressed | _viewed_or_reused(program)  # these must be laid out as traced

    def entry(self, keys: SpecializationKeys | None) -> list[str]:
        graph = self.program.graph
        self.namespace.update((value.name, constant) for value, constant in graph.constants.items())
        names = "".join(f"{value.name}, " for value in graph.inputs)
        if names:
            self.lines.append(f"{names}= args")
        self.lines += [f"{name} = {source}" for name, source in graph.symbol_bindings]
        # Dynamo guards the forward's arguments. The backward's come from eager calls, hooks and autograd.
        for value in graph.inputs if self.program.name == "backward" else ():
            if isinstance(value, Buffer) and _TANGENT.fullmatch(value.name):
                self.conform(value, False, f"{self.differs(value)} or {bindings.is_lazy(value.name)}")
            elif isinstance(value, Buffer) and value in self.relied_on:
                self.conform(value, False, self.differs(value))
        for value in (*graph.inputs, *graph.constants):
            self.arrive(value, value.name)
        if keys and (keys.pointers or keys.strides or keys.rows or keys.reaches):
            key = keys.key_source([self.address(buffer) for buffer in keys.pointers])
            hand_on = [*([f"del {names}"] if names else []), "return _other(_key)(args)"]
            self.lines += [f"if (_key := {key}) != _KEY:", *indented(hand_on)]
        lines, self.lines = [*self.lines, "args.clear()"], []
        return lines

    def body(self) -> list[str]:
        program = self.program
        starting, ending = defaultdict(list), defaultdict(list)
        kept = set(program.graph.constants)
        for each in program.storages.values():
            starting[each.first].append(each)
            ending[each.last].append(each.value)
            if each.reuses and self.inherits(each):
                kept.add(each.reuses.value)
        self.arena()
        for position, command in enumerate(program.commands):
            if isinstance(command, Call):
                self.eager(command)
            else:
                for each in starting[position]:
                    self.allocate(each)
                self.launch(position, self.kernels[command])
            if self.watch:
                written = [value.view() if isinstance(value, Buffer) else value for value in command.writes]
                self.lines.append(f"_watch({position}, {self.text(written)})")
            holders = (self.places[value].holder for value in ending[position] if value not in kept)
            if dead := [name for name in holders if not name.startswith("_arena")]:
                self.lines.append(f"del {', '.join(dead)}")
        self.leave()
        return self.lines

    def inherits(self, allocation: Allocation) -> bool:
        """Whether it keeps the variable of the buffer that it reuses. A call's result has its own."""
        return isinstance(self.program.commands[allocation.first], Launch) and not allocation.borrows

    def arena(self) -> None:
        inside = [each.value for each in self.program.storages.values() if each.offset is not None]
        if not (buffers := [value for value in inside if isinstance(value, Buffer)]):
            return
        size, device = self.program.arena_bytes, self.text(buffers[0].device)
        self.lines.append(f"_arena = torch.empty({size}, dtype=torch.uint8, device={device})")
        if self.platform.by_address:
            self.lines.append("_arena_start = _arena.data_ptr()")
        for dtype in dict.fromkeys(self.text(buffer.dtype) for buffer in buffers):
            self.lines.append(f"_arena{dtype} = _arena.view({dtype})")

    def in_arena(self, allocation: Allocation, dtype: torch.dtype) -> Place:
        assert allocation.offset is not None
        offset = allocation.offset
        return Place(f"_arena{self.text(dtype)}", None, offset // dtype.itemsize, f"_arena_start + {offset}")

    def allocate(self, allocation: Allocation) -> None:
        buffer, name = allocation.value, allocation.name
        assert isinstance(buffer, Buffer)
        if allocation.reuses and not allocation.borrows:
            self.places[buffer] = self.places[allocation.reuses.value]
        elif allocation.offset is not None:
            self.places[buffer] = self.in_arena(allocation, buffer.dtype)
        else:
            tensor = f"{self.platform.allocator(buffer)}({self.layout(buffer)}, {self.text(buffer.dtype)})"
            if allocation.reuses:
                saved, nbytes = allocation.reuses.name, buffer.span * buffer.dtype.itemsize
                spare = f"{self.constant(is_spare, 'is_spare')}({saved}, {nbytes})"
                tensor = f"_view({saved}, {self.layout(buffer)}, 0) if {spare} else {tensor}"
            self.lines.append(f"{name} = {tensor}")
            self.arrive(buffer, name)

    def arrive(self, value: Value, name: str) -> None:
        """Note that a variable now holds a value."""
        self.places[value] = Place(name, value.view() if isinstance(value, Buffer) else None)
        on_gpu = isinstance(value, Buffer) and value.device.type != "cpu"
        if on_gpu and self.platform.by_address and value in self.addressed:
            self.lines.append(f"_{name}_at = {name}.data_ptr()")
            self.places[value] = replace(self.places[value], address=f"_{name}_at")

    def differs(self, buffer: Buffer) -> str:
        strides, dtype = self.text(buffer.strides), self.text(buffer.dtype)
        return f"{buffer.name}.stride() != {strides} or {buffer.name}.dtype is not {dtype}"

    def conform(self, buffer: Buffer, aligned: bool, condition: str | None) -> None:
        name = buffer.name
        line = f"{name} = _conform({name}, {self.layout(buffer)}, {self.text(buffer.dtype)}, {aligned})"
        self.lines.append(f"if {condition}: {line}" if condition else line)

    def eager(self, call: Call) -> None:
        op, kwargs = self.program.destinations.get(call, call.target), dict(call.kwargs)
        if op is not call.target and (keyword := bindings.out_name(op)):
            storage = self.program.storages[call.result]
            reused = storage.reuses and self.places[storage.reuses.value]
            self.places[call.result] = reused or self.in_arena(storage, call.result.dtype)
            kwargs[keyword] = call.result.view()
        elif op is call.target and op in bindings.MATMULS and self.allocates_better(call.result):
            self.allocate(self.program.storages[call.result])
            op, kwargs["out"] = bindings.out_form(op), call.result.view()
        result, text = (
            call.result,
            self.call(self.platform.substitute(op, call), call.origin.op, call.args, kwargs),
        )
        if isinstance(result, dict):  # as from a user's Triton kernel, by the names of what it wrote
            result, text = list(result.values()), f"map({text}.__getitem__, {self.text(list(result))})"
        self.lines.append(f"{_pattern(result)} = {text}")
        self.lines += [f"{name} = {source}" for name, source in call.symbol_bindings]
        for value in values_in(call.result):
            checked = op is call.target and (value in self.relied_on or call.exact_layout)
            if checked and isinstance(value, Buffer) and not call.ours:
                # Of what an unknown op gives, even the sizes may not be as traced. A scatter keeps its
                # operand's offset, which may be another on each call.
                condition = self.differs(value)
                if value in self.addressed:
                    condition += f" or {value.name}.data_ptr() & 15"
                self.conform(value, not value.is_view, condition if value.owned else None)
            self.arrive(value, value.name)
        for value in call.mutates:  # it may have been given other memory
            self.arrive(value.storage, self.places[value.storage].holder)

    def allocates_better(self, result: Any) -> bool:
        """Whether it is a result for which the platform has more than torch's usual allocation."""
        is_plain = isinstance(result, Buffer) and result.owned and result.dtype in FLOATS
        return is_plain and self.platform.allocator(result) != "_empty"

    def launch(self, position: int, kernel: RenderedKernel) -> None:
        def argument(x: Pointer | Scalar | ArgumentTable) -> str:
            if isinstance(x, ArgumentTable):
                return self.platform.table(position, "".join(f"{argument(entry)}, " for entry in x.entries))
            if isinstance(x, Scalar):
                return x.source if isinstance(x.source, str) else f"{self.tensor(_element(*x.source))}.item()"
            if not x.offset:
                return self.address(x.buffer) if self.platform.by_address else self.tensor(x.buffer.view())
            if self.platform.by_address:
                return f"{self.address(x.buffer)} + {x.offset * x.buffer.dtype.itemsize}"
            return self.tensor(View(x.buffer, x.buffer.dtype, (x.buffer.span - x.offset,), (1,), x.offset))

        arguments = list(map(argument, kernel.arguments))
        self.lines.append(self.platform.launch(position, str(kernel.grid), arguments))

    def leave(self) -> None:
        """Each output gets an object of its own. Views share their base's version counter, as in eager."""
        outputs = self.program.graph.outputs
        for buffer in dict.fromkeys(x.buffer.storage for x in outputs if isinstance(x, View)):
            assert isinstance(buffer, Buffer)
            if (text := self.tensor(buffer.view())) != (name := self.places[buffer].holder):
                self.lines.append(f"{name} = {text}")
                self.places[buffer] = Place(name, buffer.view())
        views = {id(x): x for x in outputs if isinstance(x, View) and x.kind != "base"}
        names = {key: f"_out{position}" for position, key in enumerate(views)}
        for key, x in views.items():
            base = self.places[x.buffer.storage].holder
            if x.kind == "alias":
                text = f"_view({base}, {self.layout(x)}, {x.offset})"
            else:
                start = f", {base}.storage_offset() + {x.offset}" if x.offset != 0 else ""
                text = f"{base}.as_strided({self.layout(x)}{start}){'.detach()' * (x.kind == 'detached')}"
            self.lines.append(f"{names[key]} = {text}{self.cast(x)}")
        self.lines.append(f"return ({''.join(f'{names.get(id(x)) or self.text(x)}, ' for x in outputs)})")


def _viewed_or_reused(program: Program) -> set[Value]:
    operands = (x for command in program.commands if isinstance(command, Call) for x in command.operands)
    views = [x for x in operands if isinstance(x, View) and not x.is_whole]
    returned = [x for x in program.graph.outputs if isinstance(x, View)]
    views += [x for x in returned if x.kind != "base" or not x.is_whole]
    reused = {each.reuses.value for each in program.storages.values() if each.reuses}
    return reused | {view.buffer.storage for view in views}


def _element(buffer: Buffer, offset: Size) -> View:
    return View(buffer, buffer.dtype, (), (), offset)


def _pattern(result: Any) -> str:
    if isinstance(result, list | tuple):
        return f"[{', '.join(map(_pattern, result))}]"
    return result.name if result else "_"
