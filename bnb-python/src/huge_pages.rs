//! Huge pages for large outputs. PyTorch hands out fresh memory, and faulting it in 4 KB at a time
//! takes several times as long as filling it.

use std::ops::Range;

/// Asks for huge pages under the part of `addresses` that covers whole ones.
#[cfg(target_os = "linux")]
pub fn prefer(addresses: &Range<usize>) {
    const HUGE_PAGE: usize = 2 << 20;
    let whole = addresses.start.next_multiple_of(HUGE_PAGE)..addresses.end / HUGE_PAGE * HUGE_PAGE;
    if whole.len() > HUGE_PAGE {
        let start = std::ptr::with_exposed_provenance_mut(whole.start);
        // SAFETY: this advice changes no contents and no access rights, and may fail harmlessly.
        unsafe { libc::madvise(start, whole.len(), libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub fn prefer(_: &Range<usize>) {}
