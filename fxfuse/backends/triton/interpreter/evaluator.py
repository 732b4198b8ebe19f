"""Runs @triton.jit functions on Triton's front end and numpy builder, with nothing patched.

Triton's own driver for its interpreter patches `triton.language` for the whole process, which breaks any
compilation in another thread. Here a function is rewritten so that each call and operator is handed the
semantic object, which is what Triton's compiler does as it walks the same tree.
"""

import ast
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from fxfuse.backends.triton.interpreter.builder import GpuLikeBuilder, SpanPointerType
from fxfuse.backends.triton.interpreter.memory import Memory, Span
from fxfuse.backends.triton.triton_source import parsing
from fxfuse.errors import KernelCheckError

_JITTED = (JITFunction, InterpretedFunction)  # the second under TRITON_INTERPRET=1
_RUN = "_fxfuse_run"  # the first parameter of a rewritten function
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Not: "not", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_plain = tl.core._unwrap_if_constexpr


class _Rewriter(ast.NodeTransformer):
    """Turns each expression that may involve a tensor into a call of a method of `Evaluator`."""

    def visit(self, node: Any) -> Any:
        def run(method: str, *args: Any, keywords: Sequence[ast.keyword] = ()) -> ast.expr:
            function = ast.Attribute(ast.Name(_RUN, ast.Load()), method, ast.Load())
            nodes = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
            return ast.copy_location(ast.Call(function, nodes, list(keywords)), node)

        match self.generic_visit(node):
            case ast.Call(function, args, keywords):
                return run("call", (node.lineno, node.col_offset), function, *args, keywords=keywords)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return run("operate", _OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand):
                return run("operate", _OPERATORS[type(op)], operand)
            case ast.Subscript(value, index, ast.Load()):
                return run("operate", "getitem", value, index)
            case ast.BoolOp(op, values):
                name = "and" if isinstance(op, ast.And) else "or"
                return functools.reduce(lambda x, y: run("operate", name, x, y), values)
            case ast.Attribute(value, name, ast.Load()):
                return run("attribute", value, name)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                result = run("operate", _OPERATORS[type(op)], ast.Name(name, ast.Load()), value)
                return ast.copy_location(ast.Assign([target], result), node)
            case ast.Assign():
                node.value = run("variable", node.value)
            case ast.If() | ast.While() | ast.IfExp():
                node.test = run("scalar", node.test)
        return node


def _scoped(definition: ast.FunctionDef) -> Iterator[ast.stmt]:
    """Its statements. As in a compiled kernel, a name that is first set in a loop ends with the loop."""
    known = {argument.arg for argument in definition.args.args}
    for statement in definition.body:
        yield statement
        names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
        new = {name.id for name in names if isinstance(name.ctx, ast.Store)} - known
        if new and isinstance(statement, ast.For) and "static_range" not in ast.unparse(statement.iter):
            ending = ast.parse(f"{' = '.join(new)} = None; del {', '.join(new)}")
            yield from ast.increment_lineno(ending, statement.lineno - 1).body
        else:
            known |= new


@parsing()
def _rewritten(function: Any) -> Callable[..., Any]:
    lines, first = inspect.getsourcelines(function)
    tree: Any = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    definition = tree.body[0]
    definition.decorator_list = []
    definition.args.posonlyargs.insert(0, ast.arg(_RUN))
    definition.body = [_Rewriter().visit(statement) for statement in _scoped(definition)]
    code = compile(ast.fix_missing_locations(tree), function.__code__.co_filename, "exec")
    defined: dict[str, Any] = {}
    exec(code, function.__globals__, defined)
    return defined[definition.name]


class Evaluator:
    """One launch. `functions` keeps rewritten functions from one launch to the next."""

    def __init__(self, memory: Memory, grid: int, asserts: bool, functions: dict[Any, Any]) -> None:
        self.memory, self.functions = memory, functions
        self.builder = GpuLikeBuilder(memory, asserts)
        self.builder.set_grid_dim(grid, 1, 1)
        self.semantic = TritonSemantic(self.builder)
        self.stack: list[tuple[int, int]] = []
        # Builtins that need the compiler's code generator, or its kind of value.
        self.own: dict[Any, Callable[..., Any]] = {
            range: self.range,
            tl.range: self.range,
            tl.static_range: lambda *bounds, step=None: range(*bounds, *([step] if step else [])),
            tl.reduce: self.reduce,
            tl.associative_scan: self.scan,
            tl.core._reduce_with_indices: self.reduce_with_indices,
            tl.multiple_of: self.multiple_of,
            tl.max_contiguous: lambda x, values: x,
            tl.max_constancy: lambda x, values: x,
        }

    def argument(self, type: str, value: Any) -> tl.tensor:
        """A parameter's value, from a number or the span of a tensor."""
        dtype = tl.str_to_ty(type, None)
        if isinstance(value, Span):
            pointer = SpanPointerType(dtype.element_ty.to_ir(self.builder), value)
            return tl.tensor(TensorHandle(np.array([value.start], np.uint64), pointer), dtype)
        return tl.tensor(getattr(self.builder, f"get_{dtype.name}")(value), dtype)

    def program(self, index: int, kernel: Any, args: list[Any], constants: dict[str, int]) -> None:
        self.builder.set_grid_idx(index, 0, 0)
        self.memory.program = index
        self.call((0, 0), kernel, *args, **constants)

    # What rewritten code calls

    def call(self, site: tuple[int, int], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.stack.append(site)
        result = self._apply(function, *map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()})
        self.stack.pop()
        return _plain(result)

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, _JITTED):
            if function.fn not in self.functions:
                self.functions[function.fn] = _rewritten(function.fn)
            return self.functions[function.fn](self, *args, **kwargs)
        if inspect.isfunction(function) or inspect.isclass(function):
            if function in self.own:
                return self.own[function](*args, **kwargs)
            if function.__module__ == libdevice.__name__:
                function = getattr(cuda_libdevice, function.__name__)
        if function in (min, max) and any(isinstance(arg, tl.tensor) for arg in args):
            function = tl.minimum if function is min else tl.maximum
        if tl.core.is_builtin(function):
            self.memory.site, self.builder.callee = tuple(self.stack), function.__name__
            kwargs["_semantic"] = self.semantic
        return function(*args, **kwargs)

    def operate(self, name: str, *operands: Any) -> Any:
        first, *rest = map(_plain, operands)
        if isinstance(first, tl.tensor):
            return getattr(first, f"__{name}__")(*rest, _semantic=self.semantic)
        if rest and isinstance(rest[0], tl.tensor):
            return getattr(rest[0], f"__r{name}__")(first, _semantic=self.semantic)
        return getattr(operator, f"__{name}__")(first, *rest)

    def attribute(self, owner: Any, name: str) -> Any:
        found = getattr(owner, name)
        if isinstance(owner, tl.tensor) and isinstance(found, _JITTED):  # as in x.sum()
            return functools.partial(self._apply, found, owner)
        return found

    def variable(self, value: Any) -> Any:
        """An assigned number becomes a tensor, as it does in a compiled kernel."""
        if isinstance(value, tuple):
            return tuple(map(self.variable, value))
        value = _plain(value)
        return self.semantic.to_tensor(value) if isinstance(value, int | float) else value

    def scalar(self, value: Any) -> Any:
        return value.handle.data.item() if isinstance(value, tl.tensor) else _plain(value)

    # Builtins

    def range(self, *bounds: Any, step: Any = None, **hints: Any) -> Iterator[tl.tensor]:
        tensors = [self.variable(bound) for bound in (*bounds, step) if bound is not None]
        dtype = functools.reduce(self.semantic.integer_promote_impl, (bound.dtype for bound in tensors))
        steps = range(*map(self.scalar, tensors))
        if steps and steps[-1] + steps.step > dtype.get_int_max_value():
            raise KernelCheckError(f"the loop's {dtype} counter overflows")
        return (self.semantic.scalar_constant(index, dtype) for index in steps)

    def multiple_of(self, x: Any, values: Any) -> Any:
        # Of a block, the hint speaks only of where each contiguous group starts.
        if isinstance(x, tl.tensor) and isinstance(values, int) and x.handle.data.flat[0] % values:
            raise KernelCheckError(f"tl.multiple_of({x.handle.data.flat[0]}, {values}) is false")
        return x

    def reduce(self, input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
        """Combine whole halves until one element is left. A block's sizes are powers of two."""
        if isinstance(input, tl.tensor):
            return self.reduce((input,), axis, combine_fn, keep_dims)[0]
        shape = input[0].handle.data.shape
        axes = range(len(shape)) if axis is None else [range(len(shape))[axis]]
        for dim in axes:
            while input[0].handle.data.shape[dim] > 1:
                halves = zip(*([_like(x, half) for half in np.split(x.handle.data, 2, dim)] for x in input))
                result = self._apply(combine_fn, *(x for half in halves for x in half))
                input = (result,) if isinstance(result, tl.tensor) else result
        return tuple(x if keep_dims else _like(x, x.handle.data.squeeze(tuple(axes))) for x in input)

    def scan(self, input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
        """Each step combines every element with the one that is twice as far before it."""
        if isinstance(input, tl.tensor):
            return self.scan((input,), axis, combine_fn, reverse)[0]
        arrays = [np.array(x.handle.data) for x in input]
        rows = [np.moveaxis(each, axis, 0)[:: -1 if reverse else 1] for each in arrays]  # views
        for gap in (1 << step for step in range((len(rows[0]) - 1).bit_length())):
            sides = slice(None, -gap), slice(gap, None)
            # Blocks keep their size, which must be a power of two.
            pairs = [(x, np.resize(row[side], row.shape)) for side in sides for x, row in zip(input, rows)]
            result = self._apply(combine_fn, *(_like(*pair) for pair in pairs))
            for row, new in zip(rows, (result,) if isinstance(result, tl.tensor) else result):
                row[gap:] = new.handle.data[:-gap]
        return tuple(map(_like, input, arrays))

    def reduce_with_indices(self, input: Any, axis: int, combine_fn: Any, keep_dims: bool = False) -> Any:
        index = np.indices(input.handle.data.shape, np.int32)[axis]
        return self.reduce((input, _like(self.variable(0), index)), axis, combine_fn, keep_dims)


def _like(x: tl.tensor, data: np.ndarray) -> tl.tensor:
    type = tl.block_type(x.dtype, list(data.shape)) if data.ndim else x.dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), x.handle.dtype), type)
