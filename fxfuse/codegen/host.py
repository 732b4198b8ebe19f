"""The one flat Python function that runs a program."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from keyword import iskeyword
from typing import Any

import torch
from torch import fx

from fxfuse._compat import bindings
from fxfuse._compat.ownership import is_spare
from fxfuse.codegen.indexing import Pointer, Scalar
from fxfuse.codegen.kernel import Generated, Table
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.sizes import Poly, Size, example
from fxfuse.ir.steps import Call, Python, values_in
from fxfuse.program.program import Allocation, Program
from fxfuse.schedule.facts import Questions
from fxfuse.schedule.launches import Launch


@dataclass(frozen=True)
class Platform:
    """What differs between a GPU and the interpreter. The namespace has `_empty`, `_conform` and the kernels."""

    namespace: Mapping[str, Any]
    launch: Callable[[int, str, list[str]], str]  # a command's position, grid and arguments, to a statement
    table: Callable[[int, str], str]
    by_address: bool  # kernels take addresses, not tensors
    enter: Sequence[str] = ()
    leave: Sequence[str] = ()


@dataclass(frozen=True)
class Host:
    text: str  # defines `run(args)`
    namespace: dict[str, Any]


def write_host(
    program: Program,
    kernels: Mapping[Launch, Generated],
    platform: Platform,
    questions: Questions | None,
    watch: bool = False,
) -> Host:
    """With `questions`, a call whose key isn't `_KEY` goes to `_other(key)`.

    With `watch`, `_watch(position, tensors)` sees what each command wrote.
    """
    writer = _Writer(program, kernels, platform, watch)
    entry = writer.entry(questions)
    body = writer.body()
    if platform.enter:
        body = [
            *platform.enter,
            "try:",
            *(f"    {line}" for line in body),
            "finally:",
            *(f"    {x}" for x in platform.leave),
        ]
    return Host("def run(args):\n" + "".join(f"    {line}\n" for line in entry + body), writer.namespace)


@dataclass(frozen=True)
class _Place:
    """Where a buffer is: `offset` elements into the tensor named `holder`, which has some layout."""

    holder: str
    layout: View | None = None
    offset: int = 0
    address: str | None = None


class _Writer:
    def __init__(
        self, program: Program, kernels: Mapping[Launch, Generated], platform: Platform, watch: bool
    ) -> None:
        self.program, self.kernels, self.platform, self.watch = program, kernels, platform, watch
        self.namespace: dict[str, Any] = {
            "math": math,
            "torch": torch,
            "_view": bindings.view,
            **platform.namespace,
        }
        self.constants: dict[int, str] = {}
        self.functions: dict[Any, str] = {}
        self.places: dict[Value, _Place] = {}
        self.lines: list[str] = []
        launches = [command for command in program.commands if isinstance(command, Launch)]
        self.addressed = {v.home for each in launches for v in (*each.reads, *each.writes)}
        calls = [command for command in program.commands if isinstance(command, Call)]
        views = [
            x
            for x in (*program.graph.outputs, *(x for call in calls for x in call.operands))
            if isinstance(x, View)
        ]
        reused = {each.reuses.value for each in program.homes.values() if each.reuses}
        self.relied_on = self.addressed | reused | {view.buffer.home for view in views if not view.is_whole}

    def entry(self, questions: Questions | None) -> list[str]:
        graph = self.program.graph
        self.namespace.update((value.name, constant) for value, constant in graph.constants.items())
        names = "".join(f"{value.name}, " for value in graph.inputs)
        self.lines += [f"{names}= args"] * bool(names) + [
            f"{name} = {source}" for name, source in graph.binds
        ]
        for value in (*graph.inputs, *graph.constants):
            # Dynamo guards the forward's arguments, but what it saves has the layouts that eager calls gave.
            checked = self.program.name == "backward" and value not in graph.constants
            self.arrive(value, value.name, checked and value in self.relied_on, aligned=False)
        if questions and (questions.pointers or questions.strides or questions.rows or questions.reaches):
            key = questions.key_source([self.address(buffer) for buffer in questions.pointers])
            self.lines += [
                f"if (_key := {key}) != _KEY:",
                *[f"    del {names}"] * bool(names),
                "    return _other(_key)(args)",
            ]
        lines, self.lines = [*self.lines, "args.clear()"], []
        return lines

    def body(self) -> list[str]:
        program = self.program
        starting, ending = defaultdict(list), defaultdict(list)
        for each in program.homes.values():
            starting[each.first].append(each)
            ending[each.last].append(each)
        handed_on = {
            each.reuses.value for each in program.homes.values() if each.reuses and self.inherits(each)
        }
        self.arena()
        for position, command in enumerate(program.commands):
            if isinstance(command, Call):
                self.call(command)
            else:
                for each in starting[position]:
                    self.allocate(each)
                self.launch(position, self.kernels[command])
            if self.watch:
                seen = [
                    self.tensor(v.view()) if isinstance(v, Buffer) else self.text(v) for v in command.writes
                ]
                self.lines.append(f"_watch({position}, [{', '.join(seen)}])")
            dead = [
                each.value
                for each in ending[position]
                if each.value not in (*handed_on, *program.graph.constants)
            ]
            if holders := [self.places[v].holder for v in dead if not self.places[v].holder.startswith("_")]:
                self.lines.append(f"del {', '.join(holders)}")
        return [*self.lines, *self.returned()]

    def inherits(self, allocation: Allocation) -> bool:
        """Whether it keeps the variable of the buffer that it reuses. A call's result has its own."""
        return isinstance(self.program.commands[allocation.first], Launch) and not allocation.borrows

    def arena(self) -> None:
        inside = [each.value for each in self.program.homes.values() if each.offset is not None]
        buffers = [value for value in inside if isinstance(value, Buffer)]
        if buffers:
            device = self.text(buffers[0].device)
            self.lines.append(
                f"_arena = torch.empty({self.program.arena_bytes}, dtype=torch.uint8, device={device})"
            )
            self.lines += ["_arena_at = _arena.data_ptr()"] * self.platform.by_address
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
            self.lines.append(f"_arena{self.text(dtype)} = _arena.view({self.text(dtype)})")

    def in_arena(self, allocation: Allocation, buffer: Buffer) -> _Place:
        assert allocation.offset is not None
        holder = f"_arena{self.text(buffer.dtype)}"
        return _Place(
            holder, None, allocation.offset // buffer.dtype.itemsize, f"_arena_at + {allocation.offset}"
        )

    def allocate(self, allocation: Allocation) -> None:
        buffer, name = allocation.value, allocation.name
        assert isinstance(buffer, Buffer)
        if allocation.reuses and allocation.borrows:
            saved, layout = allocation.reuses.name, self.layout(buffer)
            spare = f"{self.constant(is_spare, 'is_spare')}({saved}, {buffer.span * buffer.dtype.itemsize})"
            fresh = f"_empty({layout}, {self.text(buffer.dtype)})"
            self.lines.append(f"{name} = _view({saved}, {layout}, 0) if {spare} else {fresh}")
            self.arrive(buffer, name)
        elif allocation.reuses:
            self.places[buffer] = self.places[allocation.reuses.value]
        elif allocation.offset is not None:
            self.places[buffer] = self.in_arena(allocation, buffer)
        else:
            self.lines.append(f"{name} = _empty({self.layout(buffer)}, {self.text(buffer.dtype)})")
            self.arrive(buffer, name)

    def arrive(
        self, value: Value, name: str, checked: bool = False, aligned: bool = True, certain: bool = True
    ) -> None:
        """Note that a variable now holds a value. Unless `certain`, even its sizes may not be as traced."""
        self.places[value] = _Place(name, value.view() if isinstance(value, Buffer) else None)
        if not isinstance(value, Buffer):
            return
        if checked:
            dtype = self.text(value.dtype)
            conform = f"{name} = _conform({name}, {self.layout(value)}, {dtype}, {aligned})"
            differs = f"if {name}.stride() != {self.text(value.strides)} or {name}.dtype is not {dtype}: "
            self.lines.append(differs * certain + conform)
        if value in self.addressed and self.platform.by_address and value.device.type != "cpu":
            self.lines.append(f"_{name}_at = {name}.data_ptr()")
            self.places[value] = replace(self.places[value], address=f"_{name}_at")

    def address(self, buffer: Buffer) -> str:
        place = self.places[buffer.home]
        return place.address or f"{place.holder}.data_ptr()"

    def layout(self, view: Buffer | View) -> str:
        return f"{self.text(view.sizes)}, {self.text(view.strides)}"

    def tensor(self, view: View) -> str:
        place = self.places[view.buffer.home]
        text = place.holder
        if place.layout is None or (view.sizes, view.strides, view.offset) != (
            place.layout.sizes,
            place.layout.strides,
            0,
        ):
            text = f"_view({text}, {self.layout(view)}, {place.offset + view.offset})"
        return text if view.dtype == view.buffer.dtype else f"{text}.view({self.text(view.dtype)})"

    def text(self, x: Any) -> str:
        """Python for an argument. Only numbers are written out, so that no user's text becomes code."""
        if isinstance(x, View):
            return self.tensor(x)
        if isinstance(x, Value):
            return self.places[x.home].holder
        if isinstance(x, Python):
            return x.source
        if x is None or type(x) in (bool, int, Poly) or (type(x) is float and math.isfinite(x)):
            return repr(x)
        if isinstance(x, list):
            return f"[{', '.join(map(self.text, x))}]"
        if isinstance(x, tuple) and not hasattr(x, "_fields"):
            return f"({', '.join(map(self.text, x))}{',' * (len(x) == 1)})"
        if isinstance(x, dict):
            return "{" + ", ".join(f"{self.text(key)}: {self.text(value)}" for key, value in x.items()) + "}"
        if isinstance(x, slice):
            return f"{self.constant(slice)}{self.text((x.start, x.stop, x.step))}"
        if isinstance(x, tuple):
            return f"{self.constant(type(x))}{self.text(tuple(x))}"
        return self.constant(x, str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else "constant")

    def constant(self, x: Any, stem: str = "constant") -> str:
        if id(x) not in self.constants:
            stem = "_" + re.sub(r"\W", "_", stem, flags=re.ASCII)
            name = stem if isinstance(x, torch.dtype) else f"{stem}_{len(self.constants)}"
            self.constants[id(x)], self.namespace[name] = name, x
        return self.constants[id(x)]

    def function(self, call: Call, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        def sample(x: Any) -> Any:
            if isinstance(x, Python):
                return 0.5 if x.dtype == torch.float64 else True
            return (x.dtype, x.ndim) if isinstance(x, View) else example(x) if isinstance(x, Poly) else x

        kinds = fx.node.map_aggregate((args, kwargs), lambda x: sample(x) if isinstance(x, View) else type(x))
        if (key := (op, repr(kinds))) not in self.functions:
            stand_in = lambda x: bindings.stand_in(x.dtype, x.ndim) if isinstance(x, View) else sample(x)
            self.functions[key] = self.constant(
                bindings.cheapest(op, *fx.node.map_aggregate((args, kwargs), stand_in)), call.origin.op
            )
        return self.functions[key]

    def call(self, call: Call) -> None:
        op, kwargs = self.program.destinations.get(call, call.target), dict(call.kwargs)
        if op is not call.target and (keyword := bindings.out_name(op)):
            allocation = self.program.homes[call.result]
            reused = allocation.reuses and self.places[allocation.reuses.value]
            self.places[call.result] = reused or self.in_arena(allocation, call.result)
            kwargs[keyword] = call.result.view()
        plain = {name: value for name, value in kwargs.items() if name.isidentifier() and not iskeyword(name)}
        texts = [*map(self.text, call.args), *(f"{name}={self.text(value)}" for name, value in plain.items())]
        texts += [f"**{self.text({name: value})}" for name, value in kwargs.items() if name not in plain]
        self.lines.append(
            f"{_pattern(call.result)} = {self.function(call, op, call.args, kwargs)}({', '.join(texts)})"
        )
        self.lines += [f"{name} = {source}" for name, source in call.binds]
        for value in values_in(call.result):
            owned = isinstance(value, Buffer) and value.owned
            checked = op is call.target and (value in self.relied_on or call.exact_layout)
            self.arrive(
                value, value.name, checked, isinstance(value, Buffer) and not value.is_view, certain=owned
            )
        for value in call.mutates:  # it may have been given other memory
            self.arrive(value.home, self.places[value.home].holder)

    def launch(self, position: int, kernel: Generated) -> None:
        def argument(x: Pointer | Scalar | Table) -> str:
            if isinstance(x, Table):
                return self.platform.table(position, "".join(f"{argument(entry)}, " for entry in x.entries))
            if isinstance(x, Scalar):
                return (
                    x.source if isinstance(x.source, str) else f"{self.tensor(_elements(*x.source))}.item()"
                )
            if self.platform.by_address:
                return self.address(x.buffer) + f" + {x.offset * x.buffer.dtype.itemsize}" * bool(x.offset)
            return self.tensor(
                _elements(x.buffer, x.offset, x.buffer.span - x.offset) if x.offset else x.buffer.view()
            )

        self.lines.append(
            self.platform.launch(position, str(kernel.grid), list(map(argument, kernel.arguments)))
        )

    def returned(self) -> list[str]:
        """Each tensor gets an object of its own. Views share their base's version counter, as in eager."""
        lines, texts = [], {}
        outputs = self.program.graph.outputs
        for buffer in dict.fromkeys(x.buffer.home for x in outputs if isinstance(x, View)):
            assert isinstance(buffer, Buffer)
            if (text := self.tensor(buffer.view())) != (name := self.places[buffer].holder):
                lines.append(f"{name} = {text}")
                self.places[buffer] = _Place(name, buffer.view())
        for x in (x for x in outputs if id(x) not in texts):
            texts[id(x)] = self.text(x)
            if isinstance(x, View) and x.kind != "base":
                base, cast = (
                    self.places[x.buffer.home].holder,
                    f".view({self.text(x.dtype)})" * (x.dtype != x.buffer.dtype),
                )
                if x.kind == "view":
                    start = f", {base}.storage_offset() + {x.offset}" * (x.offset != 0)
                    lines.append(f"_out{len(texts)} = {base}.as_strided({self.layout(x)}{start}){cast}")
                else:
                    lines.append(f"_out{len(texts)} = _view({base}, {self.layout(x)}, {x.offset}){cast}")
                texts[id(x)] = f"_out{len(texts)}"
        return [*lines, f"return ({''.join(f'{texts[id(x)]}, ' for x in outputs)})"]


def _elements(buffer: Buffer, start: Size, count: Size | None = None) -> View:
    return View(buffer, buffer.dtype, () if count is None else (count,), () if count is None else (1,), start)


def _pattern(result: Any) -> str:
    if isinstance(result, list | tuple):
        return f"[{', '.join(map(_pattern, result))}]"
    return result.name if result else "_"
