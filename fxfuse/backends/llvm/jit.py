"""From a module's text to a function that Python can call. Only this file imports llvmlite."""

import ctypes
import functools
import itertools
import re
import threading
import weakref
from typing import Any

from fxfuse import cache
from fxfuse.backends.llvm import library
from fxfuse.backends.llvm.cpu import InstructionSet
from fxfuse.errors import BuildError, ToolchainError

_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)  # a call through it releases the GIL
_CALLED = re.compile(r"^declare .*?@(?!llvm\.)(\w+)", re.MULTILINE)
_loaded: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_libraries = itertools.count()  # the name of one can never be used again
_lock = threading.Lock()


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def _machine(instructions: InstructionSet) -> Any:
    llvm = _llvm()
    own, _, system = llvm.get_process_triple().partition("-")
    is_own = own.replace("arm64", "aarch64") == instructions.triple
    target = llvm.Target.from_triple(f"{own if is_own else instructions.triple}-{system}")
    cpu = "x86-64" if instructions.triple == "x86_64" else "generic"
    return target.create_target_machine(cpu, instructions.features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _engine() -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True)


def _parsed(module: str, instructions: InstructionSet) -> Any:
    """The text is already vectorised and hoisted, so it needs one pass: to keep variables in registers."""
    llvm, machine = _llvm(), _machine(instructions)
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    try:
        parsed = llvm.parse_assembly(header + module, llvm.create_context())
        parsed.verify()
    except RuntimeError as error:
        raise BuildError(f"LLVM rejects a kernel: {error}") from error
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed


def assembly(module: str, instructions: InstructionSet) -> str:
    """For any instruction set, whether or not this CPU has it."""
    with _lock:
        return _machine(instructions).emit_assembly(_parsed(module, instructions))


def load(module: str, instructions: InstructionSet) -> Any:
    """The module's `run`. Its code is unloaded when nothing holds it any more."""
    with _lock:
        key = f"{_llvm().llvm_version_info} {_machine(instructions).triple} {instructions.features}\n{module}"
        if (function := _loaded.get(digest := cache.digest(key))) is None:
            if (code := cache.read("kernels", key)) is None:
                code = _machine(instructions).emit_object(_parsed(module, instructions))
                cache.write("kernels", key, code)
            function = _loaded[digest] = _link(code, _CALLED.findall(module))
        return function


def _link(code: bytes, called: list[str]) -> Any:
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("run")
    builder.import_symbol("parallel_for", ctypes.addressof(library.parallel_for()))
    for symbol in filter(library.address, called):
        builder.import_symbol(symbol, library.address(symbol))
    try:
        linked = builder.link(_engine(), f"fxfuse{next(_libraries)}")
    except RuntimeError as error:
        raise BuildError(f"a kernel can't be linked: {error}") from error
    function: Any = _Entry(linked["run"])
    function.library = linked
    return function


@functools.cache
def require_toolchain(instructions: InstructionSet) -> None:
    """Raises ToolchainError unless code can be built, and this process may run it."""
    try:
        code = _machine(instructions).emit_object(
            _parsed("define i32 @run(ptr %a) { ret i32 0 }", instructions)
        )
        _link(code, [])(b"")
    except (ImportError, OSError, RuntimeError) as error:
        raise ToolchainError(f"llvmlite can't start: {error}") from error
