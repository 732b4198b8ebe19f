"""Lets the interpreter run the arithmetic that CUDA gets, where that differs from the CPU's."""

from dataclasses import replace
from unittest import mock

from fxfuse import backend


def computing_as_cuda():
    real = backend.backend_for
    return mock.patch.object(backend, "backend_for", lambda *args: replace(real(*args), like_cuda=True))
