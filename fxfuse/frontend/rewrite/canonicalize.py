"""One form for the many ways to spell an op, so that patterns and graphs can be compared."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfuse._compat.rewriting import OP_MODULES, overloads, registered_name
from fxfuse.frontend.nodes import is_tensor, value_of
from fxfuse.lower.nodes import nodes_in

COMMUTATIVE = {"add", "mul", "eq", "ne", "maximum", "minimum"} | {
    f"{family}_{op}" for family in ("bitwise", "logical") for op in ("and", "or", "xor")
}
# These take a Python number in either place, whatever their schema says.
ARITHMETIC = COMMUTATIVE | {"sub", "div", "floor_divide", "remainder", "pow", "lt", "le"}

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul", "neg", "abs", "getitem", "setitem")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "pos": "positive"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_SYNONYMS = {
    **{"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "negative": "neg"},
    **{"absolute": "abs", "clip": "clamp", "concat": "cat", "concatenate": "cat", "fix": "trunc"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"swapaxes": "transpose", "swapdims": "transpose", "special_expit": "sigmoid"},
    **{"special_erf": "erf", "special_softmax": "softmax", "linalg_matmul": "matmul"},
}
_KEYWORDS = {
    **{"input": "self", "tensor": "self", "mat2": "other", "training": "train"},
    **{"axis": "dim", "keepdims": "keepdim", "split_size_or_sections": "split_size"},
}
_CASTS = {
    **{"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16},
    **{"long": torch.int64, "int": torch.int32, "short": torch.int16, "char": torch.int8},
    **{"byte": torch.uint8, "bool": torch.bool},
}
# op -> (the general op that it is a case of, further arguments, the rank that its tensors must have)
_CASES: dict[str, tuple[str, tuple, int | None]] = {
    **{name: ("to", (dtype,), None) for name, dtype in _CASTS.items()},
    **{name: ("transpose", (0, 1), 2) for name in ("t", "T", "numpy_T")},
    "mT": ("transpose", (-2, -1), None),
    "square": ("pow", (2,), None),
    "mm": ("matmul", (), 2),
    "bmm": ("matmul", (), 3),
}
_EMBEDDINGS = ("embedding", "embedding_bag")
_KINDS: dict[type, str] = {
    **{bool: "bool", int: "int", float: "float", complex: "float", type(None): "none", str: "str"},
    **{torch.SymBool: "bool", torch.SymInt: "int", torch.SymFloat: "float", torch.dtype: "dtype"},
}
_ACCEPTS = {
    **{"Tensor": {"tensor"}, "number": {"bool", "int", "float"}, "float": {"int", "float"}},
    **{"int": {"int"}, "SymInt": {"int"}, "bool": {"bool", "int"}, "ScalarType": {"dtype"}, "str": {"str"}},
    **{"Device": {"other", "str", "int"}, "List[int]": {"list", "int"}},
}


def kind_of(arg: Any) -> str:
    """The sort of argument that a node or a value is, as finely as overloads tell them apart."""
    if isinstance(value := value_of(arg), torch.Tensor):
        return "tensor"
    return "list" if isinstance(value, list | tuple) else _KINDS.get(type(value), "other")


@dataclass(slots=True)
class TorchCall:
    """`op` is an ATen name such as "add", or `namespace::name` for a custom op."""

    op: str
    args: tuple
    kwargs: dict[str, Any]
    inplace: bool = False
    rank: int | None = None  # `mm` is `matmul` on tensors of rank 2

    def forms(self, kind: Callable[[Any], str] = kind_of) -> list[dict[Any, Any]]:
        """The arguments by name, defaults included, under each overload that accepts them."""
        keywords = tuple((name, kind(value)) for name, value in self.kwargs.items())
        found = []
        for names, defaults, packs in _signatures(self.op, tuple(map(kind, self.args)), keywords):
            args = (*self.args[: len(names) - 1], self.args[len(names) - 1 :]) if packs else self.args
            found.append({**defaults, **dict(zip(names, args)), **self.kwargs})
        return found or [{**dict(enumerate(self.args)), **self.kwargs}]

    def written(self) -> list[Any]:
        """The arguments that the call may write to."""
        first = [*self.args[:1], self.kwargs.get("self")] if self.inplace else []
        if not (names := _mutated(self.op, self.inplace)):
            return [*first, self.kwargs.get("out")]
        form = self.forms()[0]
        if "::" not in self.op and form.get("train", form.get("use_input_stats")) is False:
            return first
        if self.op in _EMBEDDINGS and form.get("max_norm") is None:
            return []
        return [*first, *(value for name, value in form.items() if name in names or isinstance(name, int))]


def call_of(node: fx.Node) -> TorchCall | None:
    return spell(node.op, node.target, node.args, node.kwargs)


def written_by(node: fx.Node, call: TorchCall | None = None) -> list[fx.Node]:
    """The operands that it may write to."""
    call = call or call_of(node)
    return nodes_in(arguments) if call and any(arguments := call.written()) else []


def spell(how: str, target: Any, args: tuple, kwargs: dict[str, Any]) -> TorchCall | None:
    """The standard form of an FX node's call, or None if it is no torch op."""
    if target is getattr:
        how, target, args = "call_method", args[1], args[:1]
    op, inplace, signature = _name(target) if how.startswith("call_") else (None, False, None)
    if op is None or how == "call_module":
        return None
    if signature is not None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = (), dict(bound.arguments)
        inplace = bool(kwargs.pop("inplace", inplace))
        kwargs.pop("_stacklevel", None)
    if kwargs:
        kwargs = {keyword(op, name): x for name, x in kwargs.items() if (name, x) != ("out", None)}
        if not args and "self" in kwargs:
            args = (kwargs.pop("self"),)
        if len(args) == 1 and "other" in kwargs:
            args = (*args, kwargs.pop("other"))
    rank = None
    if op in _CASES:
        op, more, rank = _CASES[op]
        args = (*args, *more)
    elif op in ("max", "min") and len(args) == 2 and isinstance(args[1], fx.Node) and is_tensor(args[1]):
        op += "imum"
    elif op == "type_as" or (op == "type" and len(args) == 2 and not isinstance(args[1], str | type)):
        op = "to"
    elif op == "where" and how == "call_method" and len(args) > 1:
        args = (args[1], args[0], *args[2:])
    elif op in ("gt", "ge") and len(args) == 2 and not inplace:
        op, args = op.replace("g", "l"), args[::-1]
    return TorchCall(op, args, kwargs, inplace, rank)


def keyword(op: str, name: str) -> str:
    return name if "::" in op else _KEYWORDS.get(name, name)


@functools.cache
def has_tag(op: str, tag: str) -> bool:
    return any(getattr(torch.Tag, tag) in tags for _, tags in overloads(op))


@functools.cache
def _mutated(op: str, inplace: bool) -> frozenset[str]:
    """The parameters that an op writes to, besides the first of an in-place one."""
    # No schema tells of these.
    if "::" not in op and "backward" not in op and ("batch_norm" in op or "instance_norm" in op):
        return frozenset(("running_mean", "running_var"))
    if op in _EMBEDDINGS:
        return frozenset(("weight",))
    parameters = (each for schema, _ in overloads(op + "_" * inplace) for each in schema.arguments[inplace:])
    written = (each for each in parameters if each.alias_info and each.alias_info.is_write)
    return frozenset(keyword(op, each.name) for each in written)


@functools.lru_cache(maxsize=4096)
def _name(target: Any) -> tuple[str | None, bool, inspect.Signature | None]:
    """The op, whether it works in place, and the signature if it is a Python function's."""
    name, module = getattr(target, "__name__", ""), getattr(target, "__module__", None)
    signature = None
    if isinstance(target, str):
        name = target
    elif registered := registered_name(target):
        name = registered.removeprefix("aten::")
        if "::" in name:
            return name, False, None
    elif getattr(operator, name, None) is target:
        name = f"__{name.rstrip('_')}__"
    elif module not in OP_MODULES:
        return None, False, None
    elif inspect.isfunction(target):
        signature = inspect.signature(target)
        if any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
            signature = None
    if name.startswith("__"):
        name = name.strip("_")
        inplace = name not in _OPERATORS
        op = _OPERATORS.get(name.removeprefix("i") if inplace else name)
        return op, inplace or op == "setitem", None
    op = name.removesuffix("_")
    return _SYNONYMS.get(op, op), op != name, signature


def type_name(parameter: Any) -> str:
    """A schema's type for a parameter, such as "List[int]", whether or not it is optional."""
    name = str(parameter.real_type)
    return name.removeprefix("Optional[")[:-1] if name.startswith("Optional[") else name


def _accepts(parameter: Any, kind: str, op: str) -> bool:
    wanted = type_name(parameter)
    if kind == "none":
        return wanted != str(parameter.real_type)
    if wanted == "Tensor" and op in ARITHMETIC and kind in _ACCEPTS["number"]:
        return True
    return kind == "any" or kind in _ACCEPTS.get(wanted, {"list" if wanted.startswith("List") else "other"})


@functools.cache
def _signatures(op: str, kinds: tuple[str, ...], keywords: tuple[tuple[str, str], ...]) -> list[tuple]:
    """For each overload that accepts such arguments: positional names, defaults, and whether the last
    positional parameter is a list that was given spread out, as in `x.view(2, 3)`."""
    found: list[tuple] = []
    for schema, _ in overloads(op):
        parameters = {keyword(op, each.name): each for each in schema.arguments}
        names = [name for name, each in parameters.items() if not each.kwarg_only]
        last = len(names) - 1
        spreads = 0 <= last < min(2, len(kinds)) and str(parameters[names[-1]].real_type).startswith("List")
        packs = spreads and (len(kinds) > len(names) or kinds[last] not in ("list", "any"))
        given = [*zip(names, (*kinds[:last], "list") if packs else kinds), *keywords]
        defaults = {name: each.default_value for name, each in parameters.items() if each.has_default_value()}
        fits = (packs or len(kinds) <= len(names)) and len(dict(given)) == len(given)
        fits = fits and {*defaults, *dict(given)} == set(parameters)
        if fits and all(_accepts(parameters[name], kind, op) for name, kind in given):
            found.append((names, defaults, packs))
    return [each for at, each in enumerate(found) if each not in found[:at]]
