"""Differential fuzzing: random programs, options and GPUs against eager."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from fxfuse.runtime.build import build
from fxfuse.target import INTERPRETER
from tests.fuzz.programs import generate
from tests.support.agree import assert_same, observe, watching
from tests.support.gpus import SMALL, planning_for

BUILT = 16  # one program in this many is compiled all the way, which takes longer than the rest of the check
OPTIONS = {
    "interpret": [True] * 7 + [False],
    "fusion_threshold": [1, 1, 2, 4],
    "memory": ["reuse", "reuse", "naive", "arena"],
    "on_error": ["raise"],
    "fuse": [True] * 19 + [False],
    "verify": [False] * 9 + [True],
}


def compare(program, device, **keywords):
    torch.compiler.reset()
    compiled = torch.compile(program.function(), fullgraph=True, dynamic=len(program.shapes) > 1, **keywords)
    tolerance = {"rtol": 1e-7, "atol": 1e-7} if program.smooth else {"rtol": 0, "atol": 0}
    for shape in program.shapes:
        want = observe(program.function(), program.inputs(shape, device))
        assert_same(observe(compiled, program.inputs(shape, device)), want, **tolerance)


def assert_builds(built, fully):
    """The interpreter takes some code that Triton's compiler doesn't."""
    from fxfuse._compat.triton_compiler import front_end

    sources = list({kernel.source for kernel in built.kernels})
    for source in sources:
        front_end(source, 90)
    for binary in (
        build(sources, 90) if fully and all(tile.elements <= 1 << 13 for tile in built.tiles) else ()
    ):
        assert not isinstance(binary, Exception), binary


def draw_settings(program, random):
    """The options, the GPU to plan for, and whether to build the kernels fully."""
    options = {name: random.choice(values) for name, values in OPTIONS.items()}
    if program.smooth and not program.draws:  # in float64, the fast forms are as good
        options["numerics"] = random.choice(["eager", "eager", "eager", "fast"])
    return options, random.choice([SMALL, SMALL, INTERPRETER]), random.randrange(BUILT) == BUILT - 1


def check(program, options, gpu, fully, device="cpu"):
    """False if the program shows a limit of Dynamo's or AOTAutograd's, so that it says nothing of fxfuse."""
    try:
        with planning_for(gpu), watching() as built:
            compare(program, device, backend="fxfuse", options=options)
    except Exception as error:
        try:
            compare(program, device, backend="aot_eager")
        except Exception:
            return False
        error.add_note(f"# {options} on {gpu.name}\n{program}")
        raise
    assert_builds(built, fully)
    return True


def fuzz(examples, first_seed, device, independent=False):
    """Runs until this many different programs have passed.

    Hypothesis can shrink the programs that it steers, but most are variations of one another.
    """
    passed, tried = set(), set()

    def attempt(random):
        program = generate(random)
        chosen = draw_settings(program, random)
        if program.lines and (case := f"{chosen}{program}") not in tried:
            note(case)
            if check(program, *chosen, device):
                passed.add(str(program))
            tried.add(case)

    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    phases = [Phase.generate] if independent else [Phase.generate, Phase.shrink]
    for turn in range(20):
        if (left := examples - len(passed)) <= 0:
            break
        test = given(st.randoms(use_true_random=independent))(attempt)
        test = settings(max_examples=max(left, 10), phases=phases, **quiet)(test)
        seed(first_seed * 100 + turn)(test)()
    assert len(passed) >= examples


def test_random_programs_agree_with_eager(device):
    fuzz(40, 0, device)


@pytest.mark.sweep
@pytest.mark.parametrize("batch", range(int(os.environ.get("FUZZ_PROGRAMS", 10_000)) // 250))
def test_many_random_programs_agree_with_eager(batch, device):
    fuzz(250, 1 + batch, device, independent=True)
