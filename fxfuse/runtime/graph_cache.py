"""Planned graphs on disk, so that a second process neither traces nor schedules them."""

import hashlib
import io
import logging
import pickle
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import fx

from fxfuse import __version__, cache
from fxfuse._compat.aot_cache import dangles_when_pickled
from fxfuse._compat.aten import is_op
from fxfuse._compat.storage import real_tensors
from fxfuse.ir import index
from fxfuse.ir.decisions import Decision, Policy
from fxfuse.ir.expr import Expr
from fxfuse.runtime.compiled_graph import Planner

log = logging.getLogger(__name__)
KIND = "graphs"


def _source() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256(__version__.encode())
    for path in sorted(root.rglob("[!.]*.py")):  # an editor's lock is a hidden link to nowhere
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


SOURCE = _source()  # now, as the files may be replaced while this process runs


@dataclass
class GraphCacheEntry:
    """The place of one of Dynamo's graphs. Rules have already rewritten it, so their work is in the key."""

    planner: Planner
    key: str | None = None
    context: Any = None  # whatever else the plan depends on, which its `repr` must show

    def find(self, description: str) -> Any:
        # A policy's name gives it a place of its own. Its answers are checked when the entry is read.
        policy = self.planner.options.policy
        name = getattr(policy, "__qualname__", type(policy).__qualname__)
        setting = SOURCE, sys.version, self.planner, name, self.context
        self.key = cache.digest(repr(setting) + description)
        return self.read()

    def read(self) -> Any:
        assert self.key is not None
        if (data := cache.read(KIND, self.key)) is None:
            return None
        try:
            entry = loads(data, self.planner.options.policy)
        except Exception as error:
            log.info("a cached graph could not be read: %r", error)
            return None
        log.info("the graph was found in the cache")
        return entry

    def keep(self, entry: Any) -> None:
        assert self.key is not None
        try:
            data = dumps(entry, self.planner.options.policy)
        except Exception as error:
            log.info("the graph is not cached: %r", error)
        else:
            cache.write(KIND, self.key, data)

    def discard(self) -> None:
        if self.key is not None:
            cache.remove(KIND, self.key)


def dumps(entry: Any, policy: Policy | None = None) -> bytes:
    file = io.BytesIO()
    pickler = _GraphPickler(file, pickle.HIGHEST_PROTOCOL) if policy is None else _PolicyPickler(file, policy)
    with real_tensors():
        pickler.dump(entry)
    return file.getvalue()


def loads(data: bytes, policy: Policy | None = None) -> Any:
    with real_tensors():
        return _PolicyUnpickler(io.BytesIO(data), policy).load()


class _GraphPickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        if type(x) is Expr:
            # Ids tell axes apart, so those of another process would be taken for this one's.
            return (index.axis, x.attr[:1]) if x.op == "axis" else (Expr, (x.op, x.args, x.dtype, x.attr))
        if is_op(x):
            return pkgutil.resolve_name, (f"torch:ops.{x}",)
        if isinstance(x, ModuleType):
            return pkgutil.resolve_name, (x.__name__,)
        is_live = isinstance(x, fx.Node | torch.nn.Module) or (
            isinstance(x, torch.Tensor) and x.requires_grad
        )
        if is_live or dangles_when_pickled(x):
            raise pickle.PicklingError(f"it holds a {type(x).__name__}")
        return NotImplemented


class _PolicyPickler(_GraphPickler):
    """Not even its source says what a policy does, so an entry holds its questions and answers."""

    def __init__(self, file: io.BytesIO, policy: Policy) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.policy = policy

    def persistent_id(self, x: Any) -> Any:
        return (x.candidate, x.answer) if type(x) is Decision else "policy" if x is self.policy else None


class _PolicyUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, policy: Policy | None) -> None:
        super().__init__(file)
        self.policy = policy

    def persistent_load(self, saved: Any) -> Any:
        assert self.policy is not None
        if saved == "policy":
            return self.policy
        if (decision := Decision(*saved)) != Decision.of(self.policy, decision.candidate):
            raise pickle.UnpicklingError(f"the policy has changed its mind since it {decision}")
        return decision
