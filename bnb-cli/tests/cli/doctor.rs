use crate::support::{Outcome, bnb};

#[test]
fn every_backend_has_devices_or_a_reason() {
    let report = bnb(["doctor", "--device", "auto"]).json();
    let backends = report["backends"].as_array().unwrap();
    assert!(backends.iter().any(|backend| backend["name"] == "cpu" && backend["usable"] == true));
    for backend in backends {
        assert_eq!(backend["compiled"], true, "{backend}");
        let devices = backend["devices"].as_array().unwrap();
        let is_usable = devices.iter().any(|device| device["error"].is_null());
        assert_eq!(backend["usable"], is_usable, "{backend}");
        assert_eq!(backend["reason"].is_null(), is_usable, "{backend}");
    }
    assert_eq!(backends.len(), 4);
}

#[test]
fn the_self_test_passes_on_the_cpu() {
    let report = bnb(["doctor", "--self-test", "--device", "cpu"]).json();
    let mut backends = report["backends"].as_array().unwrap().iter();
    let cpu = backends.find(|backend| backend["name"] == "cpu").unwrap();
    assert_eq!(cpu["devices"][0]["self_test"]["passed"], bnb_conformance::cases().len());
}

#[test]
fn a_missing_device_fails_after_the_list() {
    let (stdout, stderr) = bnb(["doctor"]).env("BNB_DEVICE", "cuda:99").exits(1);
    assert!(stdout.contains("cpu") && stderr.contains("cuda:99"), "{stdout}{stderr}");
}
