/// Why a module, a launch or a copy failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text is malformed, or uses something that is unknown, inexact or beyond its target.
    #[error("PTX line {line}: {reason}")]
    Parse {
        /// The line, counted from 1.
        line: usize,
        /// What is wrong with it.
        reason: String,
    },
    /// The launch does not fit the kernel.
    #[error("invalid launch: {0}")]
    Launch(String),
    /// The host misused device memory.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// The kernel did something wrong.
    #[error(transparent)]
    Fault(Box<Fault>),
}

/// The first wrong thing that a kernel did.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind:?} in {kernel}, PTX line {line}, block {block}, thread {thread}: {detail}")]
pub struct Fault {
    /// The check that fired.
    pub kind: FaultKind,
    /// The entry point.
    pub kernel: String,
    /// The line of the instruction, counted from 1.
    pub line: usize,
    /// The block's index in the grid.
    pub block: u32,
    /// The thread's index in the block.
    pub thread: u32,
    /// The particulars.
    pub detail: String,
}

/// The checks that a running kernel can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// An access outside every allocation, or in the wrong state space.
    OutOfBounds,
    /// An address that is no multiple of the access's size.
    Misaligned,
    /// An access to a freed allocation.
    UseAfterFree,
    /// A write to shared memory and another thread's access, with no barrier between them.
    Race,
    /// Threads wait for others that will never arrive.
    Deadlock,
    /// A block ran more instructions than the launch allows.
    StepLimit,
    /// Something else that the ISA leaves undefined.
    Undefined,
    /// A `trap` instruction.
    Trap,
}

/// A misuse of device memory by the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MemoryError {
    /// The range is not within one allocation.
    #[error("{len} bytes at {address:#x} are not within one allocation")]
    OutOfBounds {
        /// The start of the range.
        address: u64,
        /// Its length in bytes.
        len: usize,
    },
    /// The allocation has been freed.
    #[error("{address:#x} has been freed")]
    UseAfterFree {
        /// The address given.
        address: u64,
    },
    /// No allocation was made at this address.
    #[error("{address:#x} is not an allocation")]
    NotAnAllocation {
        /// The address given.
        address: u64,
    },
    /// The host cannot back an allocation of this size.
    #[error("cannot allocate {len} bytes")]
    Exhausted {
        /// The size asked for.
        len: usize,
    },
}

/// A fault as one instruction sees it, before the machine adds where it happened.
pub(crate) struct LaneFault {
    pub kind: FaultKind,
    pub lane: usize,
    pub detail: String,
}

impl LaneFault {
    #[cold]
    pub fn new(kind: FaultKind, lane: usize, detail: impl Into<String>) -> Self {
        Self { kind, lane, detail: detail.into() }
    }
}
