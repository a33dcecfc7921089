use bnb_ptx::{Error, Launch, Memory, Module};

use crate::module;

#[test]
fn a_kernel_describes_itself() {
    let module = Module::parse(&module(61, "")).unwrap();
    assert_eq!((module.target(), module.version()), (61, (7, 0)));
    assert!(module.kernel("absent").is_none());
    let kernel = module.kernel("test").unwrap();
    assert_eq!((kernel.parameter_bytes(), kernel.parameters().len()), (8, 1));
    assert_eq!((kernel.shared_bytes(), kernel.local_bytes()), (256, 8));
    assert_eq!(kernel.max_threads(), Some(256));
}

#[test]
fn what_is_unknown_inexact_or_beyond_the_target_is_refused() {
    let mma = "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32
        {%r0, %r1, %r2, %r3}, {%r0, %r1, %r2, %r3}, {%r0, %r1}, {%r0, %r1, %r2, %r3};";
    for (target, body, cause) in [
        (80, "frobnicate.b32 %r0, %r1;", "unknown instruction"),
        (80, "add.sat.s32 %r0, %r1, %r2;", "unknown instruction"),
        (80, "ld.global.cg.b32 %r0, [%data];", "unknown instruction"),
        (80, "add.rn.f64 %d0, %d1, %d2;", "unknown instruction"),
        (80, ".loc 1 2 3", "unknown directive"),
        (80, "div.approx.f32 %r0, %r1, %r2;", "approximate"),
        (80, "div.full.f32 %r0, %r1, %r2;", "approximate"),
        (80, "add.rn.ftz.f32 %r0, %r1, %r2;", "flush-to-zero"),
        (80, "mul.f32 %r0, %r1, %r2;", "fuse"),
        (80, "add.s32 %r0, %r1, %d0;", "32 bits"),
        (80, "add.s32 %r0, %r1;", "3 operands"),
        (80, "add.s32 %r0, %r1, %r16;", "unknown name"),
        (80, "mov.u32 %tid.x, 0;", "destination"),
        (80, "bra NOWHERE;", "unknown label"),
        (80, ".shared .b8 large[49152];", "48 KiB"),
        (80, "cvt.f32.bf16 %r0, %h0;", "PTX 7.1"),
        (75, mma, "sm_80"),
        (75, "cvt.rn.bf16x2.f32 %r0, %r1, %r2;", "sm_80"),
        (60, "dp4a.s32.s32 %r0, %r1, %r2, %r3;", "sm_61"),
    ] {
        match Module::parse(&module(target, body)) {
            Err(Error::Parse { line: 12, reason }) if reason.contains(cause) => {}
            other => panic!("{body} gave {other:?}"),
        }
    }
}

#[test]
fn a_truncated_kernel_is_an_error() {
    let text = module(80, "L: @!%p0 ld.global.v2.b32 {%r0, %r1}, [%own+-8]; bra L;");
    for end in text.find(".visible").unwrap() + 1..text.len() {
        assert!(matches!(Module::parse(&text[..end]), Err(Error::Parse { .. })), "{end}");
    }
}

#[test]
fn a_launch_must_fit_the_kernel() {
    let module = Module::parse(&module(80, "")).unwrap();
    let launch = |blocks, threads, bytes| {
        let launch = Launch::new(blocks, threads);
        module.kernels()[0].launch(&mut Memory::new(), &launch, &vec![0; bytes])
    };
    assert_eq!(launch(1, 256, 8), Ok(()));
    for (blocks, threads, bytes) in [(1, 257, 8), (1, 0, 8), (0, 1, 8), (1 << 31, 1, 8), (1, 1, 12)]
    {
        assert!(matches!(launch(blocks, threads, bytes), Err(Error::Launch(_))));
    }
}
