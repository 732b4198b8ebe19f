"""Reads launches and memory from the Python modules that Inductor generates."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass


@dataclass(eq=False)
class _Storage:
    nbytes: int


class Wrappers:
    """Follows the `call` of a forward graph, and then that of its backward."""

    def __init__(self) -> None:
        self.kernels: list[str] = []
        self.eager_calls: list[str] = []
        self.peak_bytes = 0  # the most that is live at once, arguments left out
        self._returned: list[_Storage | None] = []

    def read(self, source: str, nbytes: Callable[[str], int]) -> None:
        """`nbytes` gives a buffer's size by its name."""
        call = _call(source)
        self._read_launches(sources(source), call)
        self._read_memory(call, nbytes)

    def _read_launches(self, defined: Collection[str], call: ast.FunctionDef) -> None:
        for node in _in_order(call, ast.Call):
            callee = ast.unparse(node.func)
            owner, _, method = callee.rpartition(".")
            if owner in defined:
                self.kernels.append(owner)
            elif callee.startswith(("extern_kernels.", "torch.ops.", "aten.")):
                self.eager_calls.append(callee)
            elif method in ("sum", "amin", "amax", "to", "copy_", "zero_"):
                self.eager_calls.append(f"Tensor.{method}")

    def _read_memory(self, call: ast.FunctionDef, nbytes: Callable[[str], int]) -> None:
        live: dict[str, _Storage | None] = {}
        held: list[_Storage | None] = []  # the forward's results, while the backward runs

        def aliased(value: ast.expr) -> _Storage | None:
            match value:
                case ast.Name(name) | ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(name), *_]):
                    return live.get(name)
            return None

        for node in _in_order(call, ast.Assign | ast.Delete | ast.Return):
            match node:
                case ast.Assign([ast.Tuple(names)], ast.Name("args")) if self._returned:
                    # A backward takes what the forward returned last, and then the tangents.
                    saved = [name.id for name in names if not name.id.startswith("tangents")]
                    split = len(self._returned) - len(saved)
                    held, live = self._returned[:split], dict(zip(saved, self._returned[split:]))
                case ast.Assign(
                    [ast.Name(name)], ast.Name() | ast.Call(ast.Name("reinterpret_tensor")) as value
                ):
                    live[name] = aliased(value)
                case ast.Assign([ast.Name(name)], _) if name.startswith("buf"):
                    live[name] = _Storage(nbytes(name))
                case ast.Delete(targets):
                    for target in targets:
                        live.pop(ast.unparse(target), None)
                case ast.Return(ast.Tuple(values)):
                    self._returned = [aliased(value) for value in values]
            now = sum(storage.nbytes for storage in {*live.values(), *held} if storage)
            self.peak_bytes = max(self.peak_bytes, now)


def sources(wrapper: str) -> dict[str, str]:
    """The module of each kernel."""
    found = {}
    for node in ast.parse(wrapper).body:
        match node:
            case ast.Assign(_, ast.Call(ast.Attribute(_, "triton"), [name, source, *_])):
                found[name.value] = source.value
    return found


def launches(wrapper: str, sizes: Mapping[str, int]) -> Iterator[tuple[str, list[int | None]]]:
    """The kernel of each launch, and those of its arguments that are numbers."""
    known = dict(sizes)

    def number(node: ast.expr) -> int | None:
        plain = all(each.id in known for each in ast.walk(node) if isinstance(each, ast.Name))
        return eval(ast.unparse(node), {}, known) if plain else None

    for node in _in_order(_call(wrapper), ast.Assign | ast.Call):
        match node:
            case ast.Assign([ast.Name(name)], value) if isinstance(found := number(value), int):
                known[name] = found
            case ast.Call(ast.Attribute(ast.Name(kernel), "run"), arguments):
                yield kernel, list(map(number, arguments))


def _call(wrapper: str) -> ast.FunctionDef:
    return next(
        n for n in ast.walk(ast.parse(wrapper)) if isinstance(n, ast.FunctionDef) and n.name == "call"
    )


def _in_order(function: ast.FunctionDef, kind: type) -> list:
    found = (node for node in ast.walk(function) if isinstance(node, kind))
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))
