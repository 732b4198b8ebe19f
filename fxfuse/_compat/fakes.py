"""Fake kernels of our own, for ops that torch can't trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._subclasses import fake_impls


def fake_kernels(kernels: Mapping[Any, Callable[..., Any]]) -> AbstractContextManager[Any]:
    """Inside, fake tensors get each op's result from its function here, even if it has a meta kernel."""
    forms = dict.fromkeys(kernels, lambda mode, op, *args, **kwargs: kernels[op](*args, **kwargs))
    return mock.patch.dict(fake_impls.op_implementations_dict, forms)
