//! Streams, borrowed and paged memory, events and the current device.

use bnb_core::{Backend, DType, Queue, View, ViewMut};

use crate::support::*;

#[test]
fn work_goes_to_the_callers_stream_and_memory() {
    on_stand_in(|| {
        let (backend, values) = (backend(0), values());
        let mut queue = Queue::on_stream(backend.clone(), new_stream());
        let address = foreign_memory(size_of_val(&values[..]));
        // SAFETY: the memory has that size, and is never freed.
        let borrowed =
            unsafe { ViewMut::from_raw_parts(address, values.len(), DType::F32, backend.device()) };
        let mut borrowed = borrowed.unwrap();
        queue.copy(View::new(&values), borrowed.reborrow()).unwrap();

        let waits = || calls(c"hipStreamSynchronize") + calls(c"hipDeviceSynchronize");
        let before = waits();
        let (codes, scales) = quantize(&mut queue, borrowed.as_view()).unwrap();
        assert_eq!(waits(), before);
        let elsewhere: Vec<u8> = Queue::new(backend).download(codes.view()).unwrap();
        assert!(elsewhere.iter().all(|&byte| byte == 0xff), "another stream sees only poison");
        assert_eq!(queue.download::<u8>(codes.view()).unwrap(), expected_codes());

        drop((codes, scales, queue));
        assert_eq!(allocations(), 1, "only the borrowed memory is left");
    });
}

#[test]
fn a_missing_stream_wait_is_caught() {
    on_stand_in(|| {
        let mut queue = Queue::new(backend(0));
        let input = queue.upload(&values()).unwrap();
        let (codes, _scales) = quantize(&mut queue, input.view()).unwrap();
        let mut found = vec![0u8; codes.len()];
        // Success without the wait is what leaving out the call would give.
        fail(c"hipStreamSynchronize", 0);
        queue.copy(codes.view(), ViewMut::new(&mut found)).unwrap();
        assert_ne!(found, expected_codes());
        queue.synchronize().unwrap();
    });
}

#[test]
fn paged_memory_is_prefetched_where_the_device_can() {
    for (architecture, moved) in [(WAVE_64, 4000), (WAVE_32, 0)] {
        Child::stand_in(architecture).passes(architecture, || {
            let (backend, values) = (backend(0), values());
            let mut queue = Queue::on_stream(backend.clone(), new_stream());
            let mut paged = backend.allocate_paged(DType::F32, values.len()).unwrap();
            assert!(paged.is_paged());
            assert_eq!(calls(c"hipMallocManaged"), 1);
            queue.copy(View::new(&values), paged.view_mut()).unwrap();
            queue.prefetch(&paged).unwrap();
            assert_eq!(prefetched_bytes(), 0);
            let (codes, _scales) = quantize(&mut queue, paged.view()).unwrap();
            queue.prefetch(&codes).unwrap();
            assert_eq!(queue.download::<u8>(codes.view()).unwrap(), expected_codes());
            assert_eq!(prefetched_bytes(), moved);
        });
    }
}

#[test]
fn events_time_the_work_on_their_stream() {
    on_stand_in(|| {
        let (backend, stream) = (backend(0), new_stream());
        let mut queue = Queue::on_stream(backend.clone(), stream);
        let (input, mut output) = (queue.upload(&values()).unwrap(), None);
        let mut work = || quantize(&mut queue, input.view()).map(|both| output = Some(both));
        assert!(!backend.time(stream, &mut work).unwrap().is_zero());
        let codes: Vec<u8> = Queue::new(backend).download(output.unwrap().0.view()).unwrap();
        assert_eq!(codes, expected_codes());
        assert_eq!((calls(c"hipEventCreate"), calls(c"hipEventDestroy")), (2, 2));
    });
}

#[test]
fn the_current_device_is_left_as_it_was() {
    on_stand_in(|| {
        for (ours, callers) in [(0, 1), (1, 0)] {
            set_device(callers);
            let mut queue = Queue::new(backend(ours));
            assert_eq!(round_trip(&mut queue).unwrap(), expected_codes());
            fail(c"hipModuleLaunchKernel", 719);
            round_trip(&mut queue).unwrap_err();
            // A new thread starts on device 0.
            let elsewhere = std::thread::spawn(move || round_trip(&mut queue).unwrap());
            assert_eq!(elsewhere.join().unwrap(), expected_codes());
            assert_eq!(current_device(), callers);
        }
    });
}
