"""How an emulated launch can fail."""


class UnknownInstruction(Exception):
    """The emulator doesn't know this instruction, or this form of it."""


class Fault(Exception):
    """The kernel did something that is undefined on a GPU."""


class Race(Fault):
    """Its result depends on the order in which warps or programs run."""


class AssertFailed(Exception):
    """A device-side assert."""
