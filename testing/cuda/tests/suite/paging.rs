use bnb_core::{DType, Queue, View};
use bnb_cuda_stand_in::{Counters, Usage};

use crate::child::under;
use crate::host::{ABSMAX, assert_says, enter, quantize, ramp, unchecked};

#[test]
fn paged_memory_exceeds_the_device_and_is_prefetched_where_that_works() {
    for (managed, prefetched) in [("prefetch", 40_000), ("basic", 0)] {
        under(&format!("MEMORY=10000 MANAGED={managed}"), || {
            let mut queue = Queue::on_stream(unchecked(1), enter(1).1);
            let mut paged = queue.backend().allocate_paged(DType::F32, 10_000).unwrap();
            queue.copy(View::new(&ramp()), paged.view_mut().slice(0..256).unwrap()).unwrap();
            let waits = Counters::of(1).waits;
            queue.prefetch(&paged).unwrap();
            assert_eq!(Counters::of(1).waits, waits);

            let input = paged.view().slice(0..256).unwrap();
            let [_packed, absmax] = quantize(&mut queue, input).unwrap();
            assert_eq!(queue.download::<f32>(absmax.view()).unwrap(), ABSMAX);
            let usage = Usage::of(1, paged.view().as_ptr());
            assert!(paged.is_paged() && usage.managed);
            assert_eq!(usage.prefetched, prefetched);
        });
    }
}

#[test]
fn ordinary_memory_is_not_prefetched() {
    under("", || {
        let queue = Queue::new(unchecked(0));
        let buffer = queue.upload(&ramp()).unwrap();
        queue.prefetch(&buffer).unwrap();
        queue.synchronize().unwrap();
        assert_eq!(Usage::of(0, buffer.view().as_ptr()), Usage::default());
    });
}

#[test]
fn a_device_without_managed_memory_says_so() {
    under("MANAGED=none", || {
        assert_says(unchecked(0).allocate_paged(DType::U8, 1), &["no managed memory", "not paged"]);
    });
}
