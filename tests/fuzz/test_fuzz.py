"""Differential fuzzing: random programs, options and GPUs against eager."""

import contextlib
import os
from dataclasses import replace
from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fxfuse.backends.triton.build import build
from fxfuse.backends.triton.gpu import INTERPRETER
from fxfuse.schedule import ceiling
from tests.fuzz.programs import EAGERS_ERRORS, generate
from tests.support.agree import assert_same, watching
from tests.support.cpus import HOST, RUNNABLE, allocating_with_fences, compiling_for, fence
from tests.support.gpus import SMALL, planning_for

BUILT = 16  # one program in this many is compiled all the way, which takes longer than the rest of the check
LARGE = 4  # one program in this many is large, if it runs as machine code
LEAST_FUSED = 0.6  # of the programs that may have kernels; the rest are views, lone ops or eager calls
# The last is autograd's own assertion, for a view that a `_foreach` wrote to twice.
REFUSES_A_REFILL = "modified by an inplace operation", "modified inplace", "fn_edge.is_valid()"
OPTIONS = {
    "interpret": [True],
    "fusion_threshold": [1, 1, 2, 4],
    "memory": ["reuse", "reuse", "naive", "arena"],
    "on_error": ["raise"],
    "fuse": [True] * 19 + [False],
    "verify": [False] * 9 + [True],
}


def observe(fn, program, shape, device, refill=None, at_end=None):
    """With `refill`, the arguments are overwritten before the backward, "openly" or "secretly" to autograd.

    NaN shows a read even where the terms that it feeds would cancel.
    """
    args = program.inputs(shape, device)
    # Tracing would rebuild aliased arguments from their base, which stays behind.
    if at_end is not None and not any("v0" in each for each in program.arguments):
        fence(args, at_end)
    torch.manual_seed(0)
    outputs = fn(*args)
    seen = {"output": outputs, "argument": args, "next draw": [torch.rand(1, device=device)], "gradient": []}
    roots = [x for at, x in enumerate(outputs) if x.requires_grad and at not in program.unused]
    leaves = [x for x in args if x.requires_grad and x.is_leaf]
    if roots and leaves:
        seeds = [torch.randn(x.shape, device=device).to(x.dtype) for x in roots]
        for x in args if refill else ():
            (x.detach() if refill == "openly" else x.data).fill_(torch.nan)
        gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        seen["gradient"] = [x for x in gradients if x is not None]
        seen["missing gradient"] = [torch.tensor([x is None for x in gradients])]
    return seen


def compare(program, device, at_end=None, **keywords):
    torch.compiler.reset()
    eager = program.function()
    compiled = torch.compile(program.function(), fullgraph=True, dynamic=len(program.shapes) > 1, **keywords)
    tolerance = {"rtol": 1e-7, "atol": 1e-7} if program.smooth else {"rtol": 0, "atol": 0}
    for shape in program.shapes:
        try:
            want = observe(eager, program, shape, device)
        except EAGERS_ERRORS:
            if not program.refused:
                raise
            with pytest.raises(EAGERS_ERRORS):
                observe(compiled, program, shape, device)
            continue
        assert_same(observe(compiled, program, shape, device, at_end=at_end), want, **tolerance)
        if want["gradient"] and keywords.get("options", {}).get("numerics") != "fast":
            try:
                refilled = observe(eager, program, shape, device, refill="openly")
            except RuntimeError as error:  # eager's backward holds an argument, so a refill is no option
                assert any(refusal in str(error) for refusal in REFUSES_A_REFILL)
                continue
            # All outputs share one backward, which checks even what only an unused one has saved.
            refill = "secretly" if program.unused else "openly"
            if program.unused:
                refilled = observe(eager, program, shape, device, refill)
            assert_same(observe(compiled, program, shape, device, refill), refilled, **tolerance)


def assert_builds(built, fully):
    """The interpreter takes some code that Triton's compiler doesn't."""
    from fxfuse.backends.triton.triton_compiler import front_end

    sources = list({kernel.source for kernel in built.kernels})
    for source in sources:
        front_end(source, 90)
    for binary in (
        build(sources, 90) if fully and all(tile.elements <= 1 << 13 for tile in built.tiles) else ()
    ):
        assert not isinstance(binary, Exception), binary


def draw_settings(program, random):
    """The options, the GPU to plan for, and whether to build the kernels fully.

    On CUDA the interpreter's GPU is an H100.
    """
    options = {name: random.choice(values) for name, values in OPTIONS.items()}
    if program.smooth and not program.draws:  # in float64, the fast forms are as good
        options["numerics"] = random.choice(["eager", "eager", "eager", "fast"])
    return options, random.choice([SMALL, INTERPRETER]), random.randrange(BUILT) == BUILT - 1


def draw_cpu(random):
    """The CPU to generate code for, and at which end of each buffer a page is out of bounds, if any."""
    instructions = random.choice([*RUNNABLE, HOST.instructions])
    return replace(HOST, instructions=instructions), random.choice([None, None, True, False])


def check_natively(program, options, gpu, _, cpu, at_end):
    if cpu.instructions.has_fma != HOST.instructions.has_fma:  # `verify` wants the bits of this CPU's eager
        options = {**options, "verify": False}
    fences = contextlib.nullcontext() if at_end is None else allocating_with_fences(at_end)
    with compiling_for(cpu), fences:
        return check(program, options, gpu, None, at_end=at_end)


def check(program, options, gpu, fully, device="cpu", at_end=None):
    """What was built, or None if Dynamo or AOTAutograd can't take the program, so that it says nothing."""
    slack = 0 if gpu is SMALL else ceiling.SLACK_BYTES  # so that small programs get walls too
    try:
        with planning_for(gpu), mock.patch.object(ceiling, "SLACK_BYTES", slack), watching() as built:
            compare(program, device, at_end, backend="fxfuse", options=options)
    except (AssertionError, pytest.fail.Exception) as error:  # a wrong result is ours, whoever shares it
        error.add_note(f"# {options} on {gpu.name}\n{program}")
        raise
    except Exception as error:
        try:
            compare(program, device, backend="aot_eager")
        except type(error):
            return None
        except Exception:
            pass
        error.add_note(f"# {options} on {gpu.name}\n{program}")
        raise
    if device == "cpu" and fully is not None:
        assert_builds(built, fully)
    return built


def attempt(random, device, native=False):
    """A program's text if it passed, and whether it had a kernel if it might have."""
    program = generate(random, large=native and random.randrange(LARGE) == 0)
    chosen = draw_settings(program, random) + (draw_cpu(random) if native else ())
    if not program.lines:
        return None, None
    built = check_natively(program, *chosen) if native else check(program, *chosen, device)
    if not built:
        return None, None
    return str(program), bool(built.kernels) if chosen[0]["fuse"] and not program.refused else None


def fuzz(examples, batch, device, native=False):
    """Runs until this many different programs have passed. A batch has the same ones on every run."""
    fused = {}
    for seed in range(2 * examples):
        if len(fused) < examples:
            program, has_kernel = attempt(Random(f"{batch} {seed}"), device, native)
            fused |= {program: has_kernel} if program else {}
    assert len(fused) == examples
    might = [each for each in fused.values() if each is not None]
    assert sum(might) >= LEAST_FUSED * len(might), f"only {sum(might)} of {len(might)} programs had a kernel"


def test_random_programs_agree_with_eager(device):
    fuzz(12, 0, device)


@pytest.mark.sweep
def test_programs_that_hypothesis_steers_and_shrinks(device):
    """Most are variations of one another, with the smallest sizes."""

    @settings(max_examples=500, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=False))
    def agrees(random):
        attempt(random, device)

    agrees()


@pytest.mark.sweep
@pytest.mark.parametrize("batch", range(int(os.environ.get("FUZZ_PROGRAMS", 10_000)) // 250))
def test_many_random_programs_agree_with_eager(batch, device):
    fuzz(250, 1 + batch, device)


def test_random_programs_agree_as_machine_code():
    fuzz(20, 0, "cpu", native=True)


@pytest.mark.sweep
@pytest.mark.parametrize("batch", range(int(os.environ.get("FUZZ_PROGRAMS", 10_000)) // 250))
def test_many_random_programs_agree_as_machine_code(batch):
    fuzz(250, 1 + batch, "cpu", native=True)
