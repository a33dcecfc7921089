use bnb_ptx::{FaultKind, Launch};

use crate::{Device, assert_results, fault};

#[test]
fn shuffles_follow_their_mode_and_segment() {
    assert_results(64, "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", |t| t ^ 5);
    assert_results(32, "shfl.sync.up.b32 %r0, %t, 2, 0, -1;", |t| if t < 2 { t } else { t - 2 });
    assert_results(
        32,
        "shfl.sync.down.b32 %r0, %t, 2, 31, -1;",
        |t| if t > 29 { t } else { t + 2 },
    );
    assert_results(32, "shfl.sync.idx.b32 %r0, %t, 3, 0x181F, -1;", |t| t / 8 * 8 + 3);
}

#[test]
fn a_shuffle_from_an_absent_lane_is_undefined() {
    let body = "setp.eq.b32 %p0, %t, 7; @%p0 ret; shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;";
    let fault = fault(body);
    assert_eq!((fault.kind, fault.thread), (FaultKind::Undefined, 6));
}

#[test]
fn a_shuffle_that_some_lanes_skip_is_a_deadlock() {
    let body = "setp.eq.b32 %p0, %t, 7; @%p0 bra SKIP;
        shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; SKIP: bar.sync 0;";
    assert_eq!(fault(body).kind, FaultKind::Deadlock);
}

fn left(row: usize, k: usize) -> i32 {
    ((row * 37 + k * 11 + row * k) % 256) as i32 - 128
}

fn right(k: usize, column: usize) -> i32 {
    ((k * 53 + column * 29 + k * k * column) % 256) as i32 - 128
}

/// Runs `mma` on each lane's six words of A and B, and checks every sum against plain loops.
fn check_product(
    form: &str,
    depth: usize,
    words: impl Fn(usize, usize) -> Vec<u32>,
    encode: fn(i32) -> u32,
) {
    let place =
        |lane: usize, i: usize| (lane / 4 + if i < 2 { 0 } else { 8 }, lane % 4 * 2 + (i & 1));
    let start = |(row, column): (usize, usize)| (row * 8 + column) as i32;
    let mut input = Vec::new();
    for lane in 0..32 {
        input.extend((0..4).map(|i| encode(start(place(lane, i)))));
        input.extend(words(lane / 4, lane % 4));
        input.extend([0, 0]);
    }
    let body = format!(
        "mad.wide.u32 %d0, %t, 48, %data;
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%d0+16];
        ld.global.v2.b32 {{%r8, %r9}}, [%d0+32];
        mma.sync.aligned.{form} {{%r0, %r1, %r2, %r3}}, {{%r4, %r5, %r6, %r7}}, {{%r8, %r9}},
            {{%r0, %r1, %r2, %r3}};
        st.global.v4.b32 [%d0], {{%r0, %r1, %r2, %r3}};"
    );
    let mut device = Device::new(&input);
    device.launch(&body, Launch::new(1, 32)).unwrap();
    for (lane, words) in device.words().chunks(12).enumerate() {
        for (i, &found) in words[..4].iter().enumerate() {
            let (row, column) = place(lane, i);
            let product: i32 = (0..depth).map(|k| left(row, k) * right(k, column)).sum();
            assert_eq!(found, encode(start((row, column)) + product), "{row}, {column}");
        }
    }
    let partial = crate::expect_fault(device.launch(&body, Launch::new(1, 31)));
    assert_eq!(partial.kind, FaultKind::Deadlock);
}

#[test]
fn the_bf16_product_has_the_layout_of_the_isa() {
    let bits = |value: i32| (value as f32).to_bits();
    let words = |group, member| {
        let a = (0..8).map(|i| {
            let row = if i < 2 || (4..6).contains(&i) { group } else { group + 8 };
            left(row, member * 2 + (i & 1) + if i < 4 { 0 } else { 8 })
        });
        let b = (0..4).map(|i| right(member * 2 + (i & 1) + if i < 2 { 0 } else { 8 }, group));
        let elements: Vec<i32> = a.chain(b).collect();
        elements.chunks(2).map(|pair| bits(pair[0]) >> 16 | bits(pair[1])).collect()
    };
    check_product("m16n8k16.row.col.f32.bf16.bf16.f32", 16, words, bits);
}

#[test]
fn the_int8_product_has_the_layout_of_the_isa() {
    let words = |group, member| {
        let a = (0..16).map(|i| {
            let row = if i < 4 || (8..12).contains(&i) { group } else { group + 8 };
            left(row, member * 4 + (i & 3) + if i < 8 { 0 } else { 16 })
        });
        let b = (0..8).map(|i| right(member * 4 + (i & 3) + if i < 4 { 0 } else { 16 }, group));
        let bytes: Vec<u8> = a.chain(b).map(|value| value as u8).collect();
        bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
    };
    check_product("m16n8k32.row.col.s32.s8.s8.s32", 32, words, |value| value as u32);
}
