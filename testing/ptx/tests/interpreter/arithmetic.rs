use crate::results;

const NAN: u32 = 0x7FFF_FFFF;

#[track_caller]
fn check(cases: &[(&str, u32)]) {
    for &(body, expected) in cases {
        let found = results(1, body)[0];
        assert_eq!(found, expected, "{body} gave {found:#x}, not {expected:#x}");
    }
}

#[test]
fn integers_wrap_and_respect_their_sign() {
    check(&[
        ("add.s32 %r0, 2147483647, 1;", 1 << 31),
        ("sub.s32 %r0, 1, 3;", -2_i32 as u32),
        ("mad.lo.s32 %r0, 65536, 65537, 5;", 65541),
        ("mul.hi.u32 %r0, -1, 4;", 3),
        ("mul.hi.s32 %r0, -1, 4;", !0),
        ("mul.wide.s16 %r0, -2, 300;", -600_i32 as u32),
        ("mul.wide.u16 %r0, 65535, 2;", 131070),
        ("div.s32 %r0, -7, 2;", -3_i32 as u32),
        ("div.u32 %r0, -7, 2;", 0x7FFF_FFFC),
        ("rem.u32 %r0, 17, 5;", 2),
        ("min.s32 %r0, -1, 1;", !0),
        ("min.u32 %r0, -1, 1;", 1),
        ("abs.s32 %r0, -9;", 9),
        ("add.s16 %h0, -1, 3; max.u16 %h0, %h0, 5; cvt.u32.u16 %r0, %h0;", 5),
        ("dp4a.s32.s32 %r0, 0x80FF0102, 0x80037F04, 10;", 10 + 8 + 127 - 3 + 16384),
        ("dp4a.u32.s32 %r0, 0xFF, 0xFF, 0;", -255_i32 as u32),
    ]);
}

#[test]
fn wide_integers_carry_into_their_high_half() {
    for (body, high) in [
        ("add.s64 %d0, 0xFFFFFFFF, 1;", 1),
        ("neg.s64 %d0, 1;", !0),
        ("mul.wide.u32 %d0, -1, 16;", 15),
        ("mul.wide.s32 %d0, -1, 16;", !0),
        ("mul.hi.u64 %d0, -1, 0x500000001;", 5),
        ("div.u64 %d0, 0x900000000, 3;", 3),
        ("shl.b64 %d0, 3, 33;", 6),
        ("shr.s64 %d0, -8, 70;", !0),
        ("cvt.s64.s32 %d0, -1;", !0),
        ("cvt.u64.u32 %d0, -1;", 0),
        ("mov.b64 %d0, {1, 2};", 2),
        ("mov.b64 %d0, {1, 2, 3, 4};", 0x4_0003),
    ] {
        check(&[(&format!("{body} mov.b64 {{_, %r0}}, %d0;"), high)]);
    }
}

#[test]
fn shifts_and_bit_fields_clamp() {
    check(&[
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.u32 %r0, -1, 40;", 0),
        ("shr.s32 %r0, -8, 40;", !0),
        ("bfe.u32 %r0, 0xABCD1234, 12, 8;", 0xD1),
        ("bfe.u32 %r0, 0xABCD1234, 28, 8;", 0xA),
        ("bfe.s32 %r0, 0xABCD1234, 12, 8;", 0xFFFF_FFD1),
        ("bfe.s32 %r0, 0xABCD1234, 0, 8;", 0x34),
        ("bfe.s32 %r0, 0xABCD1234, 28, 8;", 0xFFFF_FFFA),
        ("bfe.s32 %r0, -1, 4, 0;", 0),
        ("bfi.b32 %r0, 0x123, -1, 8, 8;", 0xFFFF_23FF),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741;", 0xFF77_4411),
        ("shf.l.wrap.b32 %r0, 0x11223344, 0x55667788, 40;", 0x6677_8811),
        ("shf.l.wrap.b32 %r0, 1, 2, 0;", 2),
        ("shf.r.wrap.b32 %r0, 0x11223344, 0x55667788, 8;", 0x8811_2233),
        ("shf.r.clamp.b32 %r0, 1, 2, 40;", 2),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x1A;", 0x1A),
        ("clz.b32 %r0, 0x100;", 23),
        ("popc.b64 %r0, -1;", 64),
        ("brev.b32 %r0, 1;", 1 << 31),
        ("{ .reg .b16 tmp; mov.b32 {tmp, %h0}, 0x12345678; } mov.b32 %r0, {%h0, 1};", 0x1_1234),
    ]);
}

#[test]
fn comparisons_know_signs_and_nans() {
    for (body, holds) in [
        ("setp.lt.s32 %p0, -1, 1;", true),
        ("setp.lt.u32 %p0, -1, 1;", false),
        ("setp.ge.u64 %p0, 0x100000000, 2;", true),
        ("add.s16 %h0, -1, 1; setp.eq.b16 %p0, %h0, 0;", true),
        ("setp.eq.f32 %p0, 0f80000000, 0f00000000;", true),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000;", false),
        ("setp.neu.f32 %p0, 0f7FC00000, 0f00000000;", true),
        ("setp.nan.f32 %p0, 0f7F800000, 0f00000000;", false),
        ("mov.pred %p1, -1; not.pred %p2, %p1; and.pred %p0, %p1, %p2;", false),
    ] {
        check(&[(&format!("{body} selp.b32 %r0, 1, 0, %p0;"), holds.into())]);
    }
}

#[test]
fn floats_round_once_and_keep_subnormals() {
    check(&[
        // (1 + 2^-23)^2 - (1 + 2^-22) is 2^-46, which a separate rounding would lose.
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;", 0x2880_0000),
        ("mul.rn.f32 %r0, 0f00800000, 0f3F000000;", 0x0040_0000),
        ("div.rn.f32 %r0, 0f3F800000, 0f40400000;", 0x3EAA_AAAB),
        ("rcp.rn.f32 %r0, 0f40400000;", 0x3EAA_AAAB),
        ("sqrt.rn.f32 %r0, 0f40000000;", 0x3FB5_04F3),
        ("sub.rn.f32 %r0, 0f7F800000, 0f7F800000;", NAN),
        ("max.f32 %r0, 0f7FC00000, 0fBF800000;", 0xBF80_0000),
        ("min.f32 %r0, 0f3F800000, 0fFFC00000;", 0x3F80_0000),
        ("min.f32 %r0, 0f00000000, 0f80000000;", 1 << 31),
        ("max.NaN.f32 %r0, 0f7FC00000, 0f3F800000;", NAN),
        ("copysign.f32 %r0, 0fBF800000, 0f40000000;", 0xC000_0000),
    ]);
}

#[test]
fn conversions_round_and_saturate() {
    check(&[
        ("cvt.rni.f32.f32 %r0, 0f40200000;", 2.0_f32.to_bits()),
        ("cvt.rmi.s32.f32 %r0, 0fC0200000;", -3_i32 as u32),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000;", i32::MAX as u32),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000;", 0),
        ("cvt.rzi.u32.f32 %r0, 0fC0200000;", 0),
        ("cvt.rni.sat.s8.f32 %r0, 0fC3800000;", -128_i32 as u32),
        ("cvt.sat.f32.f32 %r0, 0f40200000;", 1.0_f32.to_bits()),
        ("cvt.rn.f32.s32 %r0, 16777217;", 16777216.0_f32.to_bits()),
        ("cvt.s8.s32 %h0, 0x1FE; cvt.rn.f32.s16 %r0, %h0;", (-2.0_f32).to_bits()),
        ("cvt.rn.f16.f32 %h0, 0f3F801000; cvt.u32.u16 %r0, %h0;", 0x3C00),
        ("cvt.rn.f16.f32 %h0, 0f477FF000; cvt.u32.u16 %r0, %h0;", 0x7C00),
        ("mov.b16 %h0, 1; cvt.f32.f16 %r0, %h0;", 0x3380_0000),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F818000, 0f40008000;", 0x3F82_4000),
    ]);
}
