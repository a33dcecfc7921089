use bnb_ptx::{Counter, FaultKind, Launch, Memory, MemoryError, POISON};

use crate::{Device, assert_results, expect_fault, fault};

#[test]
fn the_host_is_held_to_its_allocations() {
    let mut memory = Memory::new();
    let (address, other) = (memory.allocate(10).unwrap(), memory.allocate(3).unwrap());
    assert_eq!(address % 256, 0);
    assert_eq!(memory.bytes(address, 10).unwrap(), [POISON; 10]);
    assert_eq!(memory.allocation(address + 9), Some(address..address + 10));
    assert_eq!(memory.allocation(address + 10), None);
    assert_eq!(memory.write(address, &[0; 11]), Err(MemoryError::OutOfBounds { address, len: 11 }));
    assert!(matches!(memory.read(address - 1, &mut [0]), Err(MemoryError::OutOfBounds { .. })));
    assert_eq!(memory.free(other + 1), Err(MemoryError::NotAnAllocation { address: other + 1 }));
    memory.free(address).unwrap();
    assert_eq!((memory.live_allocations(), memory.live_bytes()), (1, 3));
    assert_ne!(memory.allocate(10), Ok(address));
    assert_eq!(memory.free(address), Err(MemoryError::UseAfterFree { address }));
    assert_eq!(memory.allocate(usize::MAX), Err(MemoryError::Exhausted { len: usize::MAX }));
}

#[test]
fn bad_addresses_are_faults() {
    for (body, kind, thread) in [
        ("st.global.b32 [%own+4], 0;", FaultKind::OutOfBounds, 63),
        ("ld.global.b8 %r0, [%data+256];", FaultKind::OutOfBounds, 0),
        ("ld.global.b8 %r0, [%own+-1];", FaultKind::OutOfBounds, 0),
        ("ld.global.b32 %r0, [%d0];", FaultKind::OutOfBounds, 0),
        ("ld.shared.b32 %r0, [tile+256];", FaultKind::OutOfBounds, 0),
        ("ld.local.b32 %r0, [depot+8];", FaultKind::OutOfBounds, 0),
        ("ld.param.b32 %r0, [arguments+8];", FaultKind::OutOfBounds, 0),
        ("ld.shared.b32 %r0, [%data];", FaultKind::OutOfBounds, 0),
        ("ld.b32 %r0, [tile];", FaultKind::OutOfBounds, 0),
        ("cvta.shared.u64 %d0, tile; ld.global.b32 %r0, [%d0];", FaultKind::OutOfBounds, 0),
        ("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%data+8];", FaultKind::Misaligned, 0),
        ("st.shared.b16 [tile+1], 0;", FaultKind::Misaligned, 0),
        ("st.param.b32 [arguments], 0;", FaultKind::Undefined, 0),
    ] {
        let fault = fault(body);
        assert_eq!((fault.kind, fault.thread), (kind, thread), "{body}");
    }
    let mut device = Device::new(&[0]);
    device.memory.free(device.address).unwrap();
    let outcome = device.launch("ld.global.b32 %r0, [%data];", Launch::new(1, 1));
    assert_eq!(expect_fault(outcome).kind, FaultKind::UseAfterFree);
}

#[test]
fn loads_extend_and_every_space_is_reachable() {
    assert_results(1, "st.local.b8 [depot], 0x80; ld.local.s8 %r0, [depot];", |_| 0xFFFF_FF80);
    assert_results(1, "st.local.b16 [depot], -1; ld.local.u16 %r0, [depot];", |_| 0xFFFF);
    assert_results(1, "ld.const.v2.b32 {%r1, %r0}, [table];", |_| 5);
    let by_register = "mov.b64 %d0, arguments; ld.param.b64 %d1, [%d0];
        setp.eq.b64 %p0, %d1, %data; selp.b32 %r0, 1, 0, %p0;";
    assert_results(1, by_register, |_| 1);
    let wide = "mov.b64 %d0, {7, %t}; st.local.b64 [depot], %d0; ld.local.b32 %r0, [depot+4];";
    assert_results(64, wide, |t| t);
    let mixed = "cvta.local.u64 %d0, depot; setp.lt.u32 %p0, %t, 9; selp.b64 %d0, %d0, %own, %p0;
        st.b32 [%d0], %t; ld.local.b32 %r0, [depot];";
    assert_results(32, mixed, |t| if t < 9 { t } else { !0 });
}

#[test]
fn every_block_starts_poisoned() {
    let body = "ld.shared.b32 %r1, [tile]; ld.local.b32 %r2, [depot];
        mov.u32 %r4, %ctaid.x; mad.wide.u32 %d0, %r4, 16, %data;
        st.global.v4.b32 [%d0], {%r1, %r2, %r3, %r3};
        st.shared.b32 [tile], 0; st.local.b32 [depot], 0; mov.b32 %r3, 0;";
    let mut device = Device::new(&[0; 8]);
    device.launch(body, Launch::new(2, 1)).unwrap();
    assert_eq!(device.words(), [!0; 8]);
}

#[test]
fn a_missing_barrier_is_a_race_under_every_schedule() {
    // Neighbours within a warp and across warps, in bytes that share a word.
    for distance in [1, 32] {
        let exchange = |first: &str, second: &str| {
            format!(
                "mov.b32 %r1, tile; add.s32 %r2, %r1, %t; xor.b32 %r3, %r2, {distance};
                st.shared.b8 [%r2], %t; {first} ld.shared.u8 %r0, [%r3]; {second}
                st.shared.b8 [%r2], 0;"
            )
        };
        assert_results(64, &exchange("bar.sync 0;", "bar.sync 0;"), |t| t ^ distance);
        assert_eq!(fault(&exchange("", "bar.sync 0;")).kind, FaultKind::Race);
        assert_eq!(fault(&exchange("bar.sync 0;", "")).kind, FaultKind::Race);
    }
    assert_eq!(fault("st.shared.b32 [tile], %t;").kind, FaultKind::Race);
    let one_of_the_readers_writes = "ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [tile];
        setp.eq.b32 %p0, %t, 63; @%p0 st.shared.b8 [tile+15], 0;";
    assert_eq!(fault(one_of_the_readers_writes).kind, FaultKind::Race);
}

#[test]
fn traffic_counts_distinct_bytes_and_sectors_per_request() {
    for (body, bytes, sectors) in [
        ("ld.global.b32 %r0, [%own];", 128, 4),
        ("ld.global.b32 %r0, [%own+4];", 128, 5),
        ("ld.global.b32 %r0, [%data]; ld.global.b32 %r0, [%data];", 8, 2),
        ("mad.wide.u32 %d0, %t, 16, %data; ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0];", 512, 16),
        ("rem.u32 %r1, %t, 3; mad.wide.u32 %d0, %r1, 64, %data; ld.global.b8 %r0, [%d0];", 3, 3),
        ("setp.ge.u32 %p0, %t, 24; @%p0 ld.global.b32 %r0, [%own];", 32, 1),
    ] {
        let mut device = Device::new(&[0; 128]);
        device.launch(body, Launch::new(1, 32)).unwrap();
        let traffic = device.memory.traffic(device.address).unwrap();
        assert_eq!(traffic.read, Counter { bytes, sectors }, "{body}");
        assert_eq!(traffic.written, Counter::default());
        device.memory.reset_traffic();
        assert_eq!(device.memory.traffic(device.address).unwrap().read, Counter::default());
    }
}
