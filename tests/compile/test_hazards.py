"""The detectors on excerpts of what Triton 3.8 and its ptxas made of faulty convolutions for sm_90."""

from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

from tests.compile import hazards, kernel_costs, sass

PACKED = """
mov.b32 %r229, 16711680;
add.s16x2 %r230, %r219, %r229;
mov.b32 {_, %rs108}, %r230;
"""
REGISTER_PRODUCT = (
    "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%r930,%r931}, {%r255,%r257}, %rd27, %p5;"
)
#: The next round loads into R60 while the last product, which reads R60 to R63, is pending.
OVERWRITING_LOOP = """
/*1a00*/ LDS.128 R60, [R21+UR11+0x4800] ;
/*2f50*/ WARPGROUP.ARRIVE ;
/*2f60*/ HGMMA.64x32x16.F32.BF16 R40, R64, gdesc[UR20].tnspB, R40 ;
/*2f70*/ HGMMA.64x32x16.F32.BF16 R24, R68, gdesc[UR20].tnspB, R24, gsb0 ;
/*2f80*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
/*2f90*/ WARPGROUP.ARRIVE ;
/*2fa0*/ HGMMA.64x32x16.F32.BF16 R40, R56, gdesc[UR8].tnspB, R40 ;
/*2fb0*/ HGMMA.64x32x16.F32.BF16 R24, R60, gdesc[UR8].tnspB, R24, gsb0 ;
/*2fe0*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
/*3220*/ @P4 BRA 0x1a00 ;
/*3240*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
"""


def test_packed_integers_are_told_from_packed_floats():
    assert list(hazards.packed_integers(SimpleNamespace(ptx=PACKED))) == [
        "uses packed 16-bit integers (add.s16x2)"
    ]
    assert not list(hazards.packed_integers(SimpleNamespace(ptx=PACKED.replace("s16x2", "bf16x2"))))


@pytest.mark.parametrize(
    "old, new, register",
    [
        ("", "", "R60"),
        ("LDS.128 R60", "LDS.128 R54", "R56"),
        ("LDS.128 R60", "LDS.64 R54", None),
        ("LDS.128 R60", "LDS.128 R64", None),  # its product has been waited for
        ("/*2fe0*/ WARPGROUP.DEPBAR.LE gsb0, 0x1", "/*2fe0*/ WARPGROUP.DEPBAR.LE gsb0, 0x0", None),
    ],
)
def test_only_the_registers_of_pending_products_count(old, new, register):
    binary = SimpleNamespace(ptx=REGISTER_PRODUCT, sass=sass.parse(OVERWRITING_LOOP.replace(old, new)))
    assert [fault.split()[1] for fault in hazards.overwritten_operands(binary)] == [register] * bool(register)


@pytest.mark.parametrize(
    "architecture, registers, shared, blocks",
    [(90, 32, 0, 16), (90, 136, 0, 3), (90, 32, 62464, 3), (86, 32, 62464, 1)],
)
def test_occupancy_is_set_by_the_scarcest_resource(architecture, registers, shared, blocks):
    most = {86: 48, 90: 64}[architecture]
    assert kernel_costs.occupancy(architecture, 4, registers, shared) == 4 * blocks / most
