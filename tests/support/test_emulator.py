"""The PTX emulator, on hand-written kernels with known results and planted faults."""

import math
import struct
from fractions import Fraction

import numpy as np
import pytest

from fxfuse.backends.triton.interpreter import rounding
from tests.support import ptx
from tests.support.ptx import floats

# %in and %out point to this thread's words of the two arguments, and %own to its word of shared memory.
FRAME = """
.global .align 1 .b8 message[5] = {{111, 111, 112, 115}};
{functions}
.visible .entry probe(.param .u64 probe_param_0, .param .u64 probe_param_1)
.reqntid 64
{{
    ld.param.b64 %x, [probe_param_0];
    ld.param.b64 %y, [probe_param_1];
    mov.u32 %t, %tid.x;
    mad.lo.s32 %i, %ctaid.x, 64, %t;
    mad.wide.s32 %in, %i, 4, %x;
    mad.wide.s32 %out, %i, 4, %y;
    mad.lo.s32 %own, %t, 4, global_smem;
    {body}
    ret;
}}
"""


def launch(body, programs=1, functions="", shared=256, size=None):
    """On x = 0, 1, 2 and so on. Gives the output, and the global memory."""
    x = np.arange(size or 64 * programs, dtype=np.int32)
    out = np.full_like(x, -1)
    spans = [(each.ctypes.data, each.ctypes.data + each.nbytes) for each in (x, out)]
    text = FRAME.format(body=body, functions=functions)
    memory = ptx.run(text, (programs, 1, 1), [start for start, _ in spans], shared, spans)
    return out, memory


def bits(x):
    return struct.unpack("I", struct.pack("f", x))[0]


def f32(x):
    return f"0f{bits(x):08X}"


KNOWN = [
    ("div.s32 %r, -7, 2", -3),
    ("rem.s32 %r, -7, 2", -1),
    ("div.u32 %r, -7, 2", 2**31 - 4),
    ("mul.hi.s32 %r, -2, 0x40000000", -1),
    ("mul.hi.u64 %d, -1, -1; cvt.u32.u64 %r, %d", -2),
    ("mul.hi.s64 %d, -4, 0x4000000000000001; cvt.u32.u64 %r, %d", -2),
    ("mul.wide.s16 %r, -300, 300", -90000),
    ("add.cc.u32 %a, -1, 1; addc.u32 %r, 5, 0", 6),
    ("sub.cc.u32 %a, 0, 1; subc.u32 %r, 5, 0", 4),
    ("shl.b32 %r, 1, 32", 0),
    ("shr.s32 %r, -8, 99", -1),
    ("shr.u32 %r, -8, 28", 15),
    ("shf.l.wrap.b32 %r, 0x80000000, 1, 33", 3),
    ("bfe.s32 %r, 0xF0, 4, 4", -1),
    ("bfe.u32 %r, 0xF0, 4, 4", 15),
    ("bfi.b32 %r, 5, -1, 4, 4", -161),
    ("prmt.b32 %r, 0x00800201, 0x07060504, 0x4A10", 0x04FF0201),
    ("redux.sync.add.s32 %r, %laneid, -1", 496),
    ("and.b32 %n, %laneid, 16; shl.b32 %m, 0xFFFF, %n; redux.sync.add.s32 %r, 1, %m", 16),
    ("shfl.sync.idx.b32 %r, %laneid, 5, 31, -1", 5),
    ("clz.b64 %r, 255", 56),
    ("cvt.s32.s8 %r, 200", -56),
    ("mov.b32 %r, {1, 2}", 0x20001),
    ("mov.b32 {%a, %b}, 0x20001; cvt.u32.u16 %r, %b", 2),
    (f"cvt.rzi.s32.f32 %r, {f32(-2.7)}", -2),
    (f"cvt.rni.s32.f32 %r, {f32(2.5)}", 2),
    (f"cvt.rzi.s32.f32 %r, {f32(1e20)}", 2**31 - 1),
    (f"cvt.rzi.s32.f32 %r, {f32(math.nan)}", 0),
    (f"cvt.rn.bf16x2.f32 %r, {f32(1 + 2**-8)}, {f32(1 + 3 * 2**-8)}", 0x3F803F82),
    (f"cvt.sat.f32.f32 %r, {f32(math.nan)}", 0),
    ("add.rn.bf16x2 %r, 0x3F804000, 0x3F803F80", 0x40004040),
    ("fma.rn.f16x2 %r, 0x40004200, 0x40004000, 0x3C003C00", 0x45004700),
    (f"add.rz.f32 %r, {f32(1)}, {f32(-1e-30)}", bits(1 - 2**-24)),
    (f"fma.rm.f32 %r, {f32(-1)}, {f32(1e-30)}, {f32(-1)}", bits(-1 - 2**-23)),
    (f"mul.rz.f32 %r, {f32(3e38)}, {f32(2)}", 0x7F7FFFFF),
    # The product is half an ulp and a little more, which float64 would drop.
    (f"fma.rn.f32 %r, {f32(4097 * 2**-24)}, {f32(16773121 * 2**-36)}, {f32(1)}", bits(1 + 2**-23)),
    (f"mul.ftz.f32 %r, {f32(1e-40)}, {f32(1e10)}", 0),
    (f"ex2.approx.f32 %r, {f32(-140)}", bits(2**-140)),
    (f"sub.f32 %r, {f32(math.inf)}, {f32(math.inf)}", 0x7FFFFFFF),
    (f"max.f32 %r, {f32(math.nan)}, {f32(2)}", bits(2)),
    (f"max.NaN.f32 %r, {f32(math.nan)}, {f32(2)}", 0x7FFFFFFF),
    (f"min.f32 %r, {f32(0)}, {f32(-0.0)}", bits(-0.0)),
    (f"copysign.f32 %r, {f32(-1)}, {f32(2)}", bits(-2)),
    (f"setp.ltu.f32 %p, {f32(math.nan)}, {f32(1)}; selp.b32 %r, 1, 0, %p", 1),
    (f"setp.ne.f32 %p, {f32(math.nan)}, {f32(1)}; selp.b32 %r, 1, 0, %p", 0),
    ("setp.lt.u32 %p, -1, 1; selp.b32 %r, 1, 0, %p", 0),
]


@pytest.mark.parametrize(("code", "want"), KNOWN)
def test_an_instruction_gives_the_manuals_result(code, want):
    out, _ = launch(f"{code}; st.global.b32 [%out], %r;")
    assert set(out.view(np.uint32).tolist()) == {want % 2**32}


def test_the_float64_fma_rounds_once():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 2000)) * 10.0 ** random.integers(-170, 150, (2, 2000))
    c = -a * b * random.choice([1, 1 + 2**-52, 2**53, 2**-53, 3], 2000)
    with np.errstate(all="ignore"):
        kept = np.isfinite(c)
        want = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a[kept], b[kept], c[kept])]
        assert floats.fma64(a, b, c)[kept].tolist() == want
        special = np.array([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 1e308, 5e-324])
        operands = [x.ravel() for x in np.meshgrid(special, special, special)]
        assert list(map(repr, floats.fma64(*operands))) == list(map(repr, rounding.fma(*operands)))


def test_threads_part_and_meet_again():
    """Each loops as often as its number, and the odd ones take a detour that is placed after the shuffle."""
    body = """
        mov.b32 %sum, 0; mov.b32 %n, %t;
    loop:
        setp.eq.s32 %done, %n, 0; @%done bra after;
        add.s32 %sum, %sum, %n; sub.s32 %n, %n, 1; bra.uni loop;
    after:
        and.b32 %bit, %t, 1; setp.ne.s32 %odd, %bit, 0; @%odd bra detour;
    meet:
        shfl.sync.bfly.b32 %r, %sum, 1, 31, -1; st.global.b32 [%out], %r; ret;
    detour:
        neg.s32 %sum, %sum; bra.uni meet;
    """
    totals = [(-1) ** n * n * (n + 1) // 2 for n in range(64)]
    assert launch(body, programs=300)[0].tolist() == [totals[n ^ 1] for n in range(64)] * 300


def test_a_function_is_called_with_a_threads_own_memory():
    functions = """
    .func (.param .b32 result) twice(.param .b64 place) {
        ld.param.b64 %a, [place]; ld.b32 %v, [%a]; add.s32 %v, %v, %v; st.param.b32 [result], %v; ret;
    }"""
    body = """
        .local .align 4 .b8 depot[4];
        mov.b64 %a, depot; st.local.b32 [%a], %t; cvta.local.u64 %g, %a; st.param.b64 [param0], %g;
        call.uni (retval0), twice, (param0); ld.param.b32 %r, [retval0]; st.global.b32 [%out], %r;
    """
    assert launch(body, functions=functions)[0].tolist() == list(range(0, 128, 2))


def test_matrices_are_stored_and_loaded_transposed():
    body = """
        mul.lo.s32 %low, %laneid, 2; add.s32 %high, %low, 1; mov.b32 %pair, {%low, %high};
        shr.u32 %warp, %t, 5; mul.lo.s32 %row, %laneid, 16; mad.lo.s32 %row, %warp, 128, %row;
        stmatrix.sync.aligned.m8n8.x1.shared.b16 [%row], {%pair};
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r}, [%row]; st.global.b32 [%out], %r;
    """
    assert (launch(body)[0].view(np.int16).reshape(2, 8, 8) == np.arange(64).reshape(8, 8).T).all()


# Each thread loads the word of its twin in the other warp.
TWIN = "xor.b32 %j, %t, 32; mad.lo.s32 %twin, %j, 4, global_smem; mad.wide.s32 %far, %j, 4, %x;"
EXCHANGES = {
    "a load after a store, in shared": "st.shared.b32 [%own], %t; BARRIER ld.shared.b32 %r, [%twin];",
    "a store after a load, in shared": (
        "st.shared.b32 [%own], %t; bar.sync 0; ld.shared.b32 %r, [%twin]; BARRIER st.shared.b32 [%own], 0;"
    ),
    "two stores, in shared": (
        "st.shared.b32 [%own], 0; BARRIER st.shared.b32 [%twin], %t; bar.sync 0; ld.shared.b32 %r, [%own];"
    ),
    "a store after a load, in global": "ld.global.b32 %r, [%far]; BARRIER st.global.b32 [%in], 0;",
    "a store of one byte, in global": "ld.global.b32 %r, [%far]; BARRIER st.global.b8 [%in+3], 0;",
}


@pytest.mark.parametrize("name", EXCHANGES)
def test_warps_race_unless_a_barrier_orders_them(name):
    body = f"{TWIN} {EXCHANGES[name]} st.global.b32 [%out], %r;"
    assert launch(body.replace("BARRIER", "bar.sync 0;"))[0].tolist() == [n ^ 32 for n in range(64)]
    for too_weak in ("", "bar.warp.sync -1;"):
        with pytest.raises(ptx.Race, match=f"warps . and . race in {name.split()[-1]} memory"):
            launch(body.replace("BARRIER", too_weak))


def test_no_barrier_orders_programs_even_in_different_batches():
    body = "setp.eq.s32 %p, %ctaid.x, 599; @%p ld.global.b32 %r, [%y]; bar.sync 0; st.global.b32 [%out], %i;"
    with pytest.raises(ptx.Race, match="programs 0 and 599 race in global memory"):
        launch(body, programs=600)


def test_stores_to_one_address_race_only_if_their_values_differ():
    assert launch("st.global.b32 [%y], 7;", programs=600)[0][0] == 7
    with pytest.raises(ptx.Race, match="different values"):
        launch("st.global.b32 [%y], %t;")
    with pytest.raises(ptx.Race, match="programs"):
        launch("shr.u32 %r, %ctaid.x, 9; st.global.b32 [%y], %r;", programs=600)


def test_atomic_additions_all_count():
    body = f"st.global.b32 [%y], 0; bar.sync 0; atom.global.gpu.relaxed.add.f32 %r, [%y], {f32(1)};"
    assert launch(body)[0][0] == bits(64)


FAULTS = {
    "ld.global.b32 %r, [%in+-4096];": "out of bounds",
    "st.global.b32 [%out+4], 0;": "out of bounds",
    "ld.global.v2.b32 {%a, %b}, [%in];": "misaligned",
    "st.shared.b32 [%own+4], 0;": "out of bounds in shared",
    "st.shared.b16 [%own], 0; ld.shared.b32 %r, [%own];": "shared memory that nothing wrote",
    "st.global.b32 [%out], %never;": "nothing wrote",
    "setp.lt.s32 %p, %t, 63; @%p mov.b32 %r, 1; neg.s32 %r, %r; st.global.b32 [%out], %r;": "nothing wrote",
    "add.s64 %a, %in, %never; ld.global.b32 %r, [%a];": "nothing wrote",
    "setp.eq.s32 %p, %never, 0; @%p ret;": "nothing wrote",
    "setp.lt.s32 %p, %t, 32; @%p bra on; bar.sync 0; ret; on: bar.sync 0;": "wait for each other",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_planted_fault_is_found(body):
    with pytest.raises(ptx.Fault, match=FAULTS[body]):
        launch(body)


def test_undefined_bits_that_are_dropped_are_no_fault():
    body = """
        setp.lt.s32 %p, %t, 8; @%p ld.global.b32 %v, [%in]; add.s32 %v, %v, 1; selp.b32 %v, %v, 0, %p;
        mov.b32 %pair, {%v, %never}; and.b32 %r, %pair, 0xFFFF; st.global.b32 [%out], %r;
    """
    assert launch(body)[0].tolist() == [*range(1, 9), *[0] * 56]


@pytest.mark.parametrize("code", ["brev.b32 %r, %t", "add.sat.s32 %r, 1, 1", "ld.const.b32 %r, [%x]"])
def test_an_unknown_instruction_is_an_error_even_if_it_is_never_reached(code):
    with pytest.raises(ptx.UnknownInstruction, match=code.split()[0]):
        launch(f"ret; {code};")


def test_a_failed_assert_gives_its_message():
    body = "setp.eq.s32 %p, %i, 100; mov.b64 %m, message; st.param.b64 [p], %m; @%p call __assertfail, (p);"
    launch(body)
    with pytest.raises(ptx.AssertFailed, match=r"^oops$"):
        launch(body, programs=2)


@pytest.mark.parametrize(
    ("stride", "offset", "sectors", "wanted"),
    [(4, 0, 4, 128), (4, 4, 5, 128), (64, 0, 32, 128), (0, 0, 1, 4)],
)
def test_sectors_are_counted_for_each_warp(stride, offset, sectors, wanted):
    body = f"""
        add.s64 %base, %x, 31; and.b64 %base, %base, -32;
        mad.wide.s32 %a, %t, {stride}, %base; ld.global.b32 %r, [%a+{offset}];
    """
    assert launch(body, size=2048)[1].traffic() == ptx.Traffic(2 * sectors, 2 * wanted)
