//! Memory for tensors. On Linux large ones get huge pages, which spare the kernels TLB misses.

use bnb_core::{Buffer, DType, Result};

pub fn allocate(dtype: DType, len: usize) -> Result<Buffer> {
    #[cfg(target_os = "linux")]
    if len.saturating_mul(dtype.size()) >= linux::HUGE_PAGE {
        return Buffer::new(dtype, len, linux::Mapping::new);
    }
    Buffer::host(dtype, len)
}

#[cfg(target_os = "linux")]
mod linux {
    use bnb_core::{DeviceId, Error, Memory, Result};

    pub const HUGE_PAGE: usize = 2 << 20;

    /// Anonymous pages, with slack in front so that the bytes can start on a huge one.
    pub struct Mapping {
        base: *mut libc::c_void,
        bytes: usize,
    }

    impl Mapping {
        pub fn new(bytes: usize) -> Result<Self> {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: a new anonymous mapping touches no existing memory.
            let base = unsafe {
                libc::mmap(std::ptr::null_mut(), bytes + HUGE_PAGE, access, flags, -1, 0)
            };
            if base == libc::MAP_FAILED {
                return Err(Error::OutOfMemory { device: DeviceId::CPU, bytes });
            }
            let mapping = Self { base, bytes };
            // SAFETY: the range is inside the mapping. This is only advice, so failure is harmless.
            unsafe { libc::madvise(mapping.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
            Ok(mapping)
        }
    }

    // SAFETY: it owns plain bytes.
    unsafe impl Send for Mapping {}
    // SAFETY: as above.
    unsafe impl Sync for Mapping {}

    // SAFETY: the pages are zeroed, private, and mapped until `drop`.
    unsafe impl Memory for Mapping {
        fn as_ptr(&self) -> *mut u8 {
            self.base.map_addr(|address| address.next_multiple_of(HUGE_PAGE)).cast()
        }
        fn byte_len(&self) -> usize {
            self.bytes
        }
        fn device(&self) -> DeviceId {
            DeviceId::CPU
        }
    }

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: this is the range that `new` mapped.
            unsafe { libc::munmap(self.base, self.bytes + HUGE_PAGE) };
        }
    }
}
