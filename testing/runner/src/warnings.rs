//! Prints the backends' warnings, and remembers that there were any.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::field::Field;
use tracing::subscriber::SetGlobalDefaultError;
use tracing::{Event, Level, Metadata, Subscriber, span};

static WARNED: AtomicBool = AtomicBool::new(false);

pub fn listen() -> Result<(), SetGlobalDefaultError> {
    tracing::subscriber::set_global_default(Listener)
}

pub fn any() -> bool {
    WARNED.load(Ordering::Relaxed)
}

struct Listener;

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        WARNED.store(true, Ordering::Relaxed);
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| eprintln!("warning: {value:?}"));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
