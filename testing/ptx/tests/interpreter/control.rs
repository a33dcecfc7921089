use bnb_ptx::{Counter, FaultKind, Launch, Schedule};

use crate::{Device, assert_results, fault};

#[test]
fn lanes_loop_their_own_number_of_times() {
    let body = "mov.b32 %r0, 0; mov.b32 %r1, 0;
        LOOP: setp.lt.u32 %p0, %r1, %t; @!%p0 bra DONE;
        add.s32 %r1, %r1, 1; mul.lo.s32 %r2, %r1, 2; add.s32 %r0, %r0, %r2; bra.uni LOOP;
        DONE: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;";
    assert_results(70, body, |t| (t ^ 1) * ((t ^ 1) + 1));
}

#[test]
fn a_register_read_before_its_write_keeps_its_value_around_a_loop() {
    let body = "mov.b32 %r1, 0;
        LOOP: add.s32 %r0, %r2, 0; add.s32 %r2, %r1, 40; add.s32 %r3, %r1, 1; mov.b32 %r1, %r3;
        setp.lt.u32 %p0, %r1, 3; @%p0 bra LOOP;";
    assert_results(1, body, |_| 41);
}

#[test]
fn a_branch_table_sends_each_lane_its_way() {
    let body = |count: u32| {
        format!(
            "rem.u32 %r1, %t, {count}; WAYS: .branchtargets A, B, A; brx.idx %r1, WAYS;
            A: mov.b32 %r0, 10; bra END; B: mov.b32 %r0, 20; END:"
        )
    };
    assert_results(32, &body(3), |t| if t % 3 == 1 { 20 } else { 10 });
    assert_eq!(fault(&body(4)).kind, FaultKind::Undefined);
}

#[test]
fn lanes_meet_again_wherever_the_blocks_are_placed() {
    let late_block = "and.b32 %r1, %t, 1; setp.eq.b32 %p0, %r1, 0; @%p0 bra COLD;
        JOIN: st.global.b32 [%own], %t; ret; COLD: add.s32 %t, %t, 1; bra JOIN;";
    let early_exit = "mov.b32 %r1, 0; bra HEAD; OUT: st.global.b32 [%own], %r1; ret;
        HEAD: setp.lt.u32 %p0, %r1, %t; @%p0 bra BODY; bra OUT; BODY: add.s32 %r1, %r1, 1; bra HEAD;";
    for body in [late_block, early_exit] {
        let mut device = Device::new(&[0; 32]);
        device.launch(body, Launch::new(1, 32)).unwrap();
        let written = device.memory.traffic(device.address).unwrap().written;
        assert_eq!(written, Counter { bytes: 128, sectors: 4 }, "{body}");
    }
}

#[test]
fn a_barrier_that_some_threads_miss_is_a_deadlock() {
    let exits = fault("setp.eq.b32 %p0, %t, 40; @%p0 ret; bar.sync 0;");
    assert_eq!((exits.kind, exits.thread), (FaultKind::Deadlock, 40));
    let apart = "setp.lt.u32 %p0, %t, 32; @%p0 bra OTHER; bar.sync 0; ret; OTHER: bar.sync 0;";
    assert_eq!(fault(apart).kind, FaultKind::Deadlock);
}

#[test]
fn endless_loops_and_traps_are_faults() {
    assert_eq!(fault("LOOP: bra LOOP;").kind, FaultKind::StepLimit);
    assert_eq!(fault("LOOP: bar.sync 0; bra LOOP;").kind, FaultKind::StepLimit);
    let trap = fault("trap;");
    assert_eq!((trap.kind, trap.kernel.as_str(), trap.line), (FaultKind::Trap, "test", 12));
}

#[test]
fn schedules_order_blocks_and_warps() {
    // Each warp draws a ticket from word 8, and so notes when it ran.
    let body = "ld.global.b32 %r0, [%data+32]; add.s32 %r1, %r0, 1; st.global.b32 [%data+32], %r1;
        shr.u32 %r2, %t, 5; mov.u32 %r3, %ctaid.x; mad.lo.s32 %r2, %r3, 4, %r2;
        mad.wide.u32 %d0, %r2, 4, %data; st.global.b32 [%d0], %r0;";
    let turns = |schedule| {
        let mut device = Device::new(&[0; 9]);
        device.launch(body, Launch { schedule, ..Launch::new(2, 128) }).unwrap();
        device.words()
    };
    assert_eq!(turns(Schedule::InOrder), [0, 1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(turns(Schedule::Reversed), [7, 6, 5, 4, 3, 2, 1, 0, 8]);
    assert_eq!(turns(Schedule::Random(1)), turns(Schedule::Random(1)));
    assert_ne!(turns(Schedule::Random(1)), turns(Schedule::Random(2)));
}
