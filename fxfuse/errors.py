"""Errors and warnings that callers may want to catch."""

import functools
import warnings
from collections.abc import Mapping


class VerifyError(AssertionError):
    """Under the `verify` option, a rule or kernel gave another result than eager. `culprit` names it."""

    def __init__(self, message: str, culprit: str = "") -> None:
        super().__init__(message)
        self.culprit = culprit


class RuleWarning(UserWarning):
    """A rule or pass was skipped or stopped. The compiled function is still right."""


class ToolchainError(RuntimeError):
    """No kernel can be built here: Triton or a C compiler is missing, or the GPU is unsupported."""


class BuildError(RuntimeError):
    """One kernel failed to compile."""


class KernelCheckError(RuntimeError):
    """An interpreted kernel did something that would be undefined on a GPU."""


class DeviceAssertError(IndexError, RuntimeError):
    """An interpreted kernel's assert failed. CPU eager raises one or the other, depending on the op."""


class LoadError(Exception):
    """Some of a program's kernels can't run. `errors` is by the position of their commands."""

    def __init__(self, errors: Mapping[int, Exception]) -> None:
        self.errors = errors


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
