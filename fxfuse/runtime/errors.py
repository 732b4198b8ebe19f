"""What can go wrong between a kernel's source and its result."""


class ToolchainError(RuntimeError):
    """No kernel can be built here: Triton or a C compiler is missing, or the GPU is unsupported."""


class BuildError(RuntimeError):
    """One kernel failed to compile."""


class KernelCheckError(RuntimeError):
    """An interpreted kernel did something that would be undefined on a GPU."""


class DeviceAssertError(IndexError, RuntimeError):
    """An interpreted kernel's assert failed. CPU eager raises one or the other, depending on the op."""
