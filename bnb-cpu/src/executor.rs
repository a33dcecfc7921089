use std::fmt;

/// Runs the tasks of a kernel, possibly in parallel.
///
/// # Safety
/// Kernels write to disjoint memory from their tasks, so [`run`](Self::run) must call `task` at
/// most once with each index below `tasks`, with no other, and never after it has returned.
pub unsafe trait Executor: Send + Sync + fmt::Debug {
    /// How many tasks can run at once. Results never depend on it.
    fn threads(&self) -> usize;

    /// Calls `task(0)` to `task(tasks - 1)` in any order, and returns when all have finished.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync));
}
