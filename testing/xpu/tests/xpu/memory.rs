use bnb_core::{DType, Error, View};
use level_zero_sys::*;

use crate::stand_in::{RoundTrip, StandIn, counter, queue};

#[test]
fn paged_memory_is_shared_and_prefetched_and_kernels_reach_it() {
    let (_stand_in, mut queue) = (StandIn::take(), queue());
    let mut trip = RoundTrip::new(&queue, 5).unwrap();
    let (shared, prefetched) = (counter("zeMemAllocShared"), counter("prefetched bytes"));
    queue.prefetch(&trip.output).unwrap();
    trip.output = queue.backend().allocate_paged(DType::F32, trip.output.len()).unwrap();
    assert!(trip.output.is_paged());
    assert_eq!(counter("zeMemAllocShared"), shared + 1);

    queue.prefetch(&trip.output).unwrap();
    trip.start(&mut queue).unwrap();
    assert_eq!(queue.download::<f32>(trip.output.view()).unwrap(), RoundTrip::expected(5));
    assert_eq!(counter("prefetched bytes") - prefetched, trip.output.view().byte_len() as i64);
}

#[test]
fn a_device_may_lack_prefetch() {
    let (stand_in, queue) = (StandIn::take(), queue());
    let paged = queue.backend().allocate_paged(DType::U8, 100).unwrap();
    stand_in.fail("zeCommandListAppendMemoryPrefetch", ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
    assert_eq!(queue.prefetch(&paged), Ok(()));
    stand_in.fail("zeCommandListAppendMemoryPrefetch", ZE_RESULT_ERROR_DEVICE_LOST);
    assert!(matches!(queue.prefetch(&paged), Err(Error::Driver { .. })));
}

#[test]
fn an_allocation_may_exceed_four_gigabytes() {
    let (_stand_in, queue) = (StandIn::take(), queue());
    let (backend, len) = (queue.backend(), 5 << 30);
    for buffer in [backend.allocate(DType::U8, len), backend.allocate_paged(DType::U8, len)] {
        let (mut buffer, end) = (buffer.unwrap(), len - 2..len);
        queue.copy(View::new(&[7u8, 9]), buffer.view_mut().slice(end.clone()).unwrap()).unwrap();
        assert_eq!(queue.download::<u8>(buffer.view().slice(end).unwrap()).unwrap(), [7, 9]);
    }
}

#[test]
fn a_full_device_is_out_of_memory_and_still_works() {
    let (_stand_in, mut queue) = (StandIn::take(), queue());
    let (backend, bytes) = (queue.backend(), 1 << 40);
    let full = Error::OutOfMemory { device: backend.device(), bytes };
    assert_eq!(backend.allocate(DType::U8, bytes).unwrap_err(), full);
    assert_eq!(backend.allocate_paged(DType::U8, bytes).unwrap_err(), full);
    assert_eq!(RoundTrip::run(&mut queue, 6), Ok(RoundTrip::expected(6)));
}
