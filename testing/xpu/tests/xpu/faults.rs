use std::sync::Arc;

use bnb_core::Queue;
use bnb_gpu::GpuBackend;
use bnb_testing::FAULTS;

use crate::stand_in::{Caller, RoundTrip, StandIn, backend, with_module};

#[test]
fn each_fault_in_a_kernel_is_caught() {
    let mut stand_in = StandIn::take();
    for fault in FAULTS {
        let backend = backend(with_module(fault.name));
        let report =
            bnb_conformance::run_selected(backend, |case| case.operation() == fault.operation);
        assert!(report.failed() > 0, "{} went unseen", fault.name);
        stand_in.refusals();
    }
}

#[test]
fn a_wrong_kernel_refuses_the_device() {
    let _stand_in = StandIn::take();
    assert!(GpuBackend::open(Arc::new(with_module("swapped nibbles"))).is_err());
}

#[test]
fn an_overrun_of_an_allocation_is_caught() {
    let mut stand_in = StandIn::take();
    let mut queue = Queue::new(backend(with_module("an overrun by one element")));
    // The first ends at a guard page, and the second at canaries.
    for len in [80, 70] {
        let error = RoundTrip::of_length(&queue, 0, len).unwrap().finish(&mut queue).unwrap_err();
        assert!(error.to_string().contains("DEVICE_LOST"), "{error}");
        assert_eq!(stand_in.refusals(), 1);
    }
}

#[test]
fn a_missing_stream_wait_is_caught() {
    let (_stand_in, caller) = (StandIn::take(), Caller::new());
    let mut writer = caller.queue();
    let reader = Queue::new(writer.backend().clone());
    let mut trip = RoundTrip::new(&writer, 8).unwrap();
    trip.start(&mut writer).unwrap();
    let early: Vec<f32> = reader.download(trip.output.view()).unwrap();
    assert!(early.iter().all(|value| value.is_nan()), "fresh memory is poisoned");
    writer.synchronize().unwrap();
    assert_eq!(reader.download::<f32>(trip.output.view()).unwrap(), RoundTrip::expected(8));
}

#[test]
fn sub_groups_of_32_pass_every_case() {
    let _stand_in = StandIn::take();
    let report = bnb_conformance::run(backend(with_module("sub-groups of 32")));
    assert_eq!(report.passed(), report.cases.len(), "{report}");
}
