//! Which backends this build has, and the choice among them.

use std::sync::Arc;

use bnb_core::{Backend, DeviceId, DeviceKind, Error, Result};
#[cfg(feature = "cpu")]
use bnb_cpu::{CpuBackend, Executor, KernelSet, ThreadPool};

/// More than any machine has cores, and few enough to start.
const MAX_THREADS: usize = 4096;

/// What [`Device::open`](crate::Device::open) should open.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    choice: Option<String>,
    threads: usize,
}

impl DeviceOptions {
    /// The device in `BNB_DEVICE`, or else `auto`, with a host thread for each core.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks for `auto` (the first usable GPU, or else the host), `cpu`, `cuda:1` and so on.
    pub fn with_choice(self, choice: impl Into<String>) -> Self {
        Self { choice: Some(choice.into()), ..self }
    }

    /// Sets the number of host threads. 0 means one for each core.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }
}

/// What one backend can do on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendStatus {
    /// Which backend.
    pub kind: DeviceKind,
    /// Whether this build includes it.
    pub compiled: bool,
    /// Its devices, each with a description, or why there are none.
    pub devices: Result<Vec<(DeviceId, String)>>,
}

/// Looks at every backend, whether or not this build includes it.
pub fn backends() -> Vec<BackendStatus> {
    let status = |&kind| match kind {
        DeviceKind::Cpu => {
            let devices =
                Host::new(0).map(|host| vec![(DeviceId::CPU, host.backend().description())]);
            BackendStatus { kind, compiled: true, devices }
        }
        _ => {
            BackendStatus { kind, compiled: false, devices: Err(not_compiled(kind.name().into())) }
        }
    };
    DeviceKind::ALL.iter().map(status).collect()
}

fn not_compiled(device: String) -> Error {
    Error::Unavailable { device, reason: "this build has no backend for it".into() }
}

pub(crate) fn open(options: &DeviceOptions) -> Result<(Arc<dyn Backend>, Host)> {
    let from_env =
        || std::env::var_os("BNB_DEVICE").map(|name| name.to_string_lossy().into_owned());
    let choice = options.choice.clone().or_else(from_env).filter(|choice| !choice.is_empty());
    let choice = choice.as_deref().unwrap_or("auto");
    let _span = tracing::debug_span!("open_device", choice).entered();
    let host = Host::new(options.threads)?;
    let id = if choice.eq_ignore_ascii_case("auto") { DeviceId::CPU } else { choice.parse()? };
    let backend = match id.kind {
        DeviceKind::Cpu => host.backend(),
        _ => return Err(not_compiled(id.to_string())),
    };
    tracing::debug!(device = %id, backend = backend.description(), "chose a backend");
    Ok((backend, host))
}

/// The host's backend and threads, which every device has beside it.
#[derive(Clone)]
pub(crate) struct Host {
    backend: Arc<dyn Backend>,
    #[cfg(feature = "cpu")]
    pub executor: Arc<dyn Executor>,
}

impl Host {
    pub fn backend(&self) -> Arc<dyn Backend> {
        Arc::clone(&self.backend)
    }

    fn new(threads: usize) -> Result<Self> {
        if threads > MAX_THREADS {
            return Err(Error::invalid("threads", format!("{threads} is more than {MAX_THREADS}")));
        }
        #[cfg(feature = "cpu")]
        {
            let executor: Arc<dyn Executor> = Arc::new(ThreadPool::new(threads));
            let backend = CpuBackend::new(KernelSet::from_env()?, Arc::clone(&executor))?;
            Ok(Self { backend: Arc::new(backend), executor })
        }
        #[cfg(not(feature = "cpu"))]
        match threads {
            0 | 1 => Ok(Self::default()),
            _ => Err(Error::invalid("threads", "more than one needs the `cpu` feature")),
        }
    }
}

impl Default for Host {
    #[cfg(feature = "cpu")]
    fn default() -> Self {
        // One pool for the whole process, so that separate `Device::cpu()` calls do not compete.
        static HOST: std::sync::LazyLock<Host> = std::sync::LazyLock::new(|| {
            let executor: Arc<dyn Executor> = Arc::new(ThreadPool::new(0));
            Host { backend: Arc::new(CpuBackend::fastest(Arc::clone(&executor))), executor }
        });
        HOST.clone()
    }

    #[cfg(not(feature = "cpu"))]
    fn default() -> Self {
        Self { backend: Arc::new(bnb_core::Reference) }
    }
}
