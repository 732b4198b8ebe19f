"""Finds the program that a command line names, and puts it on a device."""

import importlib.machinery
import importlib.util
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
from fxfuse.tools.reach import reach

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
FORMS = f"file.py:name, package.module:name, or one of {', '.join(EXAMPLES)}"


def load(target: str, device: torch.device | None, dtype: torch.dtype | None) -> Invocation:
    """A user's program stays where it was made unless told otherwise. Raises ValueError for a bad target."""
    torch.manual_seed(0)
    if target in EXAMPLES:
        device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        large = device.type != "cpu"
        dtype = dtype or (torch.bfloat16 if large else None)
        with device:
            return _moved((*EXAMPLES[target](large), {}), device, dtype)
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise ValueError(f"unknown target {target!r}: give {FORMS}")
    factory: Any = _imported(place)
    for part in name.split("."):
        if not hasattr(factory, part):
            raise ValueError(f"{place} has no {name!r}")
        factory = getattr(factory, part)
    wanted = f"{target} must be a function of no arguments that returns (model, args)"
    if not callable(factory) or isinstance(factory, nn.Module):
        raise ValueError(f"{wanted}, but it is {type(factory).__name__!r}")
    try:
        made = factory()
    except (Exception, SystemExit) as error:
        raise ValueError(f"calling {target} raised {cause(error)}") from error
    match made:
        case (model, Tensor() | tuple() | list() as args, *rest) if callable(model) and len(rest) < 2:
            if all(isinstance(kwargs, Mapping) for kwargs in rest):
                args = (args,) if isinstance(args, Tensor) else tuple(args)
                return _moved((model, args, dict(*rest)), device, dtype)
    kinds = ", ".join(type(part).__name__ for part in (made if isinstance(made, tuple) else [made]))
    raise ValueError(f"{wanted}, but it returned ({kinds})")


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
