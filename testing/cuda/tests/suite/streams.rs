use std::time::Duration;

use bnb_core::{DType, Queue, Stream, ViewMut};
use bnb_cuda_stand_in::Counters;
use cudarc::driver::sys;

use crate::child::under;
use crate::host::{ABSMAX, assert_says, current_context, enter, quantize, ramp, unchecked};

#[test]
fn borrowed_memory_is_used_on_the_callers_stream_without_a_wait() {
    under("", || {
        let ((_, stream), backend, values) = (enter(0), unchecked(0), ramp());
        let (mut address, waits) = (0, Counters::of(0).waits);
        // SAFETY: the allocation is never freed, and the values outlive the wait below.
        let input = unsafe {
            sys::cuMemAlloc_v2(&mut address, 1024).result().unwrap();
            let (source, stream) = (values.as_ptr().cast(), stream.as_raw() as _);
            sys::cuMemcpyHtoDAsync_v2(address, source, 1024, stream).result().unwrap();
            ViewMut::from_raw_parts(address as _, 256, DType::F32, backend.device()).unwrap()
        };
        let mut queue = Queue::on_stream(backend.clone(), stream);
        let [_packed, absmax] = quantize(&mut queue, input.into_view()).unwrap();
        let mut copy = queue.allocate(DType::F32, 4).unwrap();
        queue.copy(absmax.view(), copy.view_mut()).unwrap();
        assert_eq!(Counters::of(0).waits, waits);

        backend.synchronize(Stream::DEFAULT).unwrap();
        assert_eq!(Counters::of(0).launches, 0);
        assert_eq!(queue.download::<f32>(copy.view()).unwrap(), ABSMAX);
    });
}

#[test]
fn the_callers_context_stays_current_and_alive() {
    under("", || {
        let (context, _) = enter(0);
        for index in 0..2 {
            let mut queue = Queue::new(unchecked(index));
            let input = queue.upload(&ramp()).unwrap();
            let [_packed, absmax] = quantize(&mut queue, input.view()).unwrap();
            assert_eq!(queue.download::<f32>(absmax.view()).unwrap(), ABSMAX);
            assert_eq!(current_context(), context);
        }
        assert_eq!(current_context(), context);
        let left = Counters::of(0);
        assert_eq!((left.retains, left.resources, Counters::of(1).retains), (1, 0, 0));
    });
}

#[test]
fn any_thread_may_use_and_drop_the_device() {
    under("", || {
        let mut queue = Queue::new(unchecked(0));
        let input = queue.upload(&ramp()).unwrap();
        let work = move || {
            let [_packed, absmax] = quantize(&mut queue, input.view()).unwrap();
            queue.download::<f32>(absmax.view()).unwrap()
        };
        assert_eq!(std::thread::spawn(work).join().unwrap(), ABSMAX);
        assert_eq!(Counters::of(0).retains, 0);
    });
}

#[test]
fn dropping_an_input_waits_for_its_reader() {
    under("", || {
        let mut queue = Queue::on_stream(unchecked(0), enter(0).1);
        let input = queue.upload(&ramp()).unwrap();
        let [_packed, absmax] = quantize(&mut queue, input.view()).unwrap();
        drop(input);
        assert_eq!(queue.download::<f32>(absmax.view()).unwrap(), ABSMAX);
    });
}

#[test]
fn another_devices_stream_is_refused() {
    under("", || assert_says(unchecked(0).synchronize(enter(1).1), &["stream of this device"]));
}

#[test]
fn events_enclose_the_work() {
    under("", || {
        let ((_, stream), backend) = (enter(0), unchecked(0));
        let (mut queue, mut outputs) = (Queue::on_stream(backend.clone(), stream), Vec::new());
        let input = queue.upload(&ramp()).unwrap();
        let mut work = || quantize(&mut queue, input.view()).map(|new| outputs.push(new));
        assert!(backend.time(stream, &mut work).unwrap() > Duration::ZERO);
        let counters = Counters::of(0);
        assert_eq!((counters.launches, counters.pending), (1, 0));
        drop((backend, queue, outputs, input));
        assert_eq!(Counters::of(0).resources, 0);
    });
}
