"""A say in the results that fake kernels give while a graph is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch._guards import detect_fake_mode

# Takes an op, its arguments and keywords, and its fake result, and gives the result to use.
Correction = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Any]


@contextlib.contextmanager
def correcting(inputs: Sequence[Any], correct: Correction) -> Iterator[None]:
    """It sees the calls that are traced, and not those that their fake kernels make."""
    if (mode := detect_fake_mode(inputs)) is None:
        yield
        return
    dispatch, inside = mode.dispatch, False

    def corrected(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        nonlocal inside
        kwargs = kwargs or {}
        if inside:
            return dispatch(op, types, args, kwargs)
        inside = True
        try:
            return correct(op, args, kwargs, dispatch(op, types, args, kwargs))
        finally:
            inside = False

    with mock.patch.object(mode, "dispatch", corrected):
        yield
