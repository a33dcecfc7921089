//! The variables that the crate's documentation lists. A value that means nothing aborts.

use bnb_ptx::Schedule;
use cudarc::driver::sys::CUresult;

use crate::state::STATUS_NAMES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Managed {
    None,
    Basic,
    Prefetch,
}

pub struct Settings {
    /// Ten times each device's compute capability.
    pub devices: Vec<u32>,
    pub schedule: Schedule,
    pub version: i32,
    pub memory: usize,
    pub managed: Managed,
    pub failure: Option<(String, CUresult)>,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self {
            devices: setting("DEVICES", vec![80, 61], |text| match text {
                "none" => Some(Vec::new()),
                _ => text.split(',').map(|number| number.parse().ok()).collect(),
            }),
            schedule: setting("SCHEDULE", Schedule::InOrder, |text| match text {
                "forward" => Some(Schedule::InOrder),
                "reverse" => Some(Schedule::Reversed),
                _ => text.parse().ok().map(Schedule::Random),
            }),
            version: setting("VERSION", 12_040, |text| text.parse().ok()),
            memory: setting("MEMORY", 1 << 30, |text| text.parse().ok()),
            managed: setting("MANAGED", Managed::Prefetch, |text| match text {
                "none" => Some(Managed::None),
                "basic" => Some(Managed::Basic),
                "prefetch" => Some(Managed::Prefetch),
                _ => None,
            }),
            failure: setting("FAIL", None, |text| {
                let (function, code) = text.split_once('=')?;
                let code: u32 = code.parse().ok()?;
                let (status, _) = STATUS_NAMES.iter().find(|(status, _)| *status as u32 == code)?;
                Some(Some((function.to_owned(), *status)))
            }),
        }
    }
}

fn setting<T>(name: &str, default: T, parse: impl Fn(&str) -> Option<T>) -> T {
    std::env::var(format!("CUDA_STAND_IN_{name}")).map_or(default, |text| {
        parse(&text).unwrap_or_else(|| panic!("CUDA_STAND_IN_{name} cannot be {text:?}"))
    })
}
