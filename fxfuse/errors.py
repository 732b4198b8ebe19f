"""Errors and warnings that callers may want to catch."""


class VerifyError(AssertionError):
    """Under the `verify` option, a rule or kernel gave another result than eager. `culprit` names it."""

    def __init__(self, message: str, culprit: str = "") -> None:
        super().__init__(message)
        self.culprit = culprit


class RuleWarning(UserWarning):
    """A rule or pass was skipped or stopped. The compiled function is still right."""
