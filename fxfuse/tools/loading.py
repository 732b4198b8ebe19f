"""Finds the program that a command line names, and puts it on a device."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fxfuse._compat.storage import tree_map_only
from fxfuse.tools.compare.timing import cause
from fxfuse.tools.examples import EXAMPLES
from fxfuse.tools.libraries import LIBRARIES, BadTarget
from fxfuse.tools.reach import reach

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
WANTED = "a function that returns (model, args)"
FORMS = f"file.py:name, package.module:name, hf:NAME, timm:NAME, or one of {', '.join(EXAMPLES)}"


def factory_of(
    target: str, device: torch.device | None, dtype: torch.dtype | None, training: bool
) -> Callable[..., Invocation]:
    """A function from the target's keywords to its program. Both raise ValueError for a bad target.

    Unless told otherwise, a user's program stays where it was made, and any other prefers a GPU.
    """
    torch.manual_seed(0)
    library, _, name = target.partition(":")
    factory: Callable[..., Any]
    place: Any = contextlib.nullcontext()
    if target in EXAMPLES or (library in LIBRARIES and name):
        device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        large = device.type != "cpu"
        dtype = dtype or (torch.bfloat16 if large else None)
        if target in EXAMPLES:
            example, sizes = EXAMPLES[target]
            factory, place = functools.partial(example, **sizes if large else {}), device
        else:
            factory = functools.partial(LIBRARIES[library], name, device, training)
    else:
        factory = _users_function(target)

    state = torch.get_rng_state()  # so that each size of a sweep gets the same weights

    @functools.wraps(factory)
    def make(**keywords: Any) -> Invocation:
        torch.set_rng_state(state)
        with place:
            return _moved(invocation(factory, keywords, target), device, dtype)

    return make


def check_keywords(factory: Callable[..., Any], keywords: Mapping[str, Any], target: str) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind_partial(**keywords)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise ValueError(f"{target}: {error}. It takes {takes}") from None


def invocation(factory: Callable[..., Any], keywords: Mapping[str, Any], target: str) -> Invocation:
    """What `factory(**keywords)` returns, as `(model, args, kwargs)`. `target` names it in errors."""
    check_keywords(factory, keywords, target)
    try:
        made = factory(**keywords)
    except BadTarget:
        raise
    except (Exception, SystemExit) as error:
        raise BadTarget(f"calling {target} raised {cause(error)}") from error
    match made:
        case (model, Tensor() | tuple() | list() as args, *rest) if callable(model) and len(rest) < 2:
            if all(isinstance(kwargs, Mapping) for kwargs in rest):
                return model, (args,) if isinstance(args, Tensor) else tuple(args), dict(*rest)
    kinds = ", ".join(type(part).__name__ for part in (made if isinstance(made, tuple) else [made]))
    raise BadTarget(f"{target} must be {WANTED}, but it returned ({kinds})")


def _users_function(target: str) -> Callable[..., Any]:
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise ValueError(f"unknown target {target!r}: give {FORMS}")
    factory: Any = _imported(place)
    for part in name.split("."):
        if not hasattr(factory, part):
            raise ValueError(f"{place} has no {name!r}")
        factory = getattr(factory, part)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise ValueError(f"{target} must be {WANTED}, but it is {type(factory).__name__!r}")
    return factory


def _imported(place: str) -> ModuleType:
    is_file = place.endswith(".py") or os.sep in place
    path = Path(os.path.expanduser(place))
    if is_file and not path.is_file():
        raise ValueError(f"no such file: {place}")
    sys.path.insert(0, str(path.resolve().parent) if is_file else os.getcwd())  # as `python` would
    try:
        return _run_file(path.resolve()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {place} raised {cause(error)}") from error


def _run_file(path: Path) -> ModuleType:
    # Dynamo imports a function's module by its name, which must not hide another's.
    name = path.stem if path.stem.isidentifier() else "target"
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec: Any = importlib.util.spec_from_file_location(name, path, loader=loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _moved(program: Invocation, device: torch.device | None, dtype: torch.dtype | None) -> Invocation:
    if device is None and dtype is None:
        return program
    model, args, kwargs = program
    moved: dict[Tensor, Tensor] = {}

    def move(x: Tensor) -> Tensor:
        if x not in moved:
            result = x.detach().to(device, dtype if x.is_floating_point() else None)
            same = (result.device, result.dtype) == (x.device, x.dtype)
            moved[x] = x if same else result.requires_grad_(x.requires_grad)
        return moved[x]

    for found in reach({"": (model, args, kwargs)}):
        if isinstance(found.value, nn.Module):
            found.value.to(device=device, dtype=dtype)
    return model, tree_map_only(Tensor, move, args), tree_map_only(Tensor, move, kwargs)
