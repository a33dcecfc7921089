use std::ptr::null_mut;
use std::time::{Duration, Instant};

use bnb_core::{DType, Queue, Stream};

use crate::stand_in::{Caller, RoundTrip, StandIn, counter, queue};

#[test]
fn work_goes_on_the_callers_list_and_nothing_waits_for_it() {
    let (_stand_in, caller) = (StandIn::take(), Caller::new());
    let mut queue = caller.queue();
    let mut trip = RoundTrip::new(&queue, 1).unwrap();
    let (run, waits) = (counter("kernels run"), counter("zeEventHostSynchronize"));
    trip.start(&mut queue).unwrap();
    assert_eq!(counter("zeEventHostSynchronize"), waits);
    queue.backend().synchronize(Stream::DEFAULT).unwrap();
    assert_eq!(counter("kernels run"), run);
    queue.synchronize().unwrap();
    assert_eq!(counter("kernels run"), run + 2);
    assert_eq!(queue.download::<f32>(trip.output.view()).unwrap(), RoundTrip::expected(1));
}

#[test]
fn what_the_caller_appends_next_sees_the_result() {
    let (_stand_in, caller) = (StandIn::take(), Caller::new());
    let mut queue = caller.queue();
    let mut trip = RoundTrip::new(&queue, 2).unwrap();
    trip.start(&mut queue).unwrap();
    let (output, mut seen) = (trip.output.view(), vec![0f32; trip.output.len()]);
    let (to, from, bytes) = (seen.as_mut_ptr().cast(), output.as_ptr().cast(), output.byte_len());
    let copy = caller.api.zeCommandListAppendMemoryCopy;
    // SAFETY: both sides have `bytes` bytes, and outlive the wait below.
    assert_eq!(unsafe { copy(caller.list, to, from, bytes, Default::default(), 0, null_mut()) }, 0);
    queue.synchronize().unwrap();
    assert_eq!(seen, RoundTrip::expected(2));
}

#[test]
fn freeing_waits_for_the_callers_list() {
    let (_stand_in, caller) = (StandIn::take(), Caller::new());
    let mut queue = caller.queue();
    let mut trip = RoundTrip::new(&queue, 3).unwrap();
    let (spare, run) = (queue.allocate(DType::U8, 1).unwrap(), counter("kernels run"));
    trip.start(&mut queue).unwrap();
    drop(spare);
    assert_eq!(counter("kernels run"), run + 2);
}

#[test]
fn copies_within_the_device_keep_their_order() {
    let (_stand_in, queue) = (StandIn::take(), queue());
    let first = queue.upload(&[1u8, 2, 3]).unwrap();
    let [mut second, mut third] = [(); 2].map(|()| queue.allocate(DType::U8, 3).unwrap());
    queue.copy(first.view(), second.view_mut()).unwrap();
    queue.copy(second.view(), third.view_mut()).unwrap();
    assert_eq!(queue.download::<u8>(third.view()).unwrap(), [1, 2, 3]);
}

#[test]
fn threads_share_the_kernels_and_the_default_list() {
    let (_stand_in, shared) = (StandIn::take(), queue());
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let mut queue = Queue::new(shared.backend().clone());
            scope.spawn(move || {
                for seed in (thread..200).step_by(4) {
                    assert_eq!(RoundTrip::run(&mut queue, seed), Ok(RoundTrip::expected(seed)));
                }
            });
        }
    });
}

#[test]
fn time_comes_from_the_devices_clock() {
    let (_stand_in, mut queue) = (StandIn::take(), queue());
    let mut trip = RoundTrip::new(&queue, 4).unwrap();
    let (backend, stamps) = (queue.backend().clone(), "zeCommandListAppendWriteGlobalTimestamp");
    let (before, start, pause) = (counter(stamps), Instant::now(), Duration::from_millis(5));
    // The stand-in's clock wraps during the pause.
    let mut work = || {
        trip.start(&mut queue)?;
        queue.synchronize().map(|()| std::thread::sleep(pause))
    };
    let time = backend.time(Stream::DEFAULT, &mut work).unwrap();
    assert!(pause <= time && time <= start.elapsed(), "{time:?}");
    assert_eq!(counter(stamps), before + 2);
}
