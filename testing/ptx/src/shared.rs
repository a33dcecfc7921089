//! A block's shared memory, which remembers who has touched each byte since the last barrier.

use crate::POISON;

const NOBODY: u16 = u16::MAX;
const SEVERAL: u16 = u16::MAX - 1;

pub(crate) struct Shared {
    pub bytes: Vec<u8>,
    writers: Vec<u16>,
    readers: Vec<u16>,
}

impl Shared {
    pub fn new(len: usize) -> Self {
        Self { bytes: vec![POISON; len], writers: vec![NOBODY; len], readers: vec![NOBODY; len] }
    }

    pub fn pass_barrier(&mut self) {
        self.writers.fill(NOBODY);
        self.readers.fill(NOBODY);
    }

    /// Notes an access of `SIZE` bytes. Fails with a description of the access that it races with.
    #[inline(always)]
    pub fn touch<const SIZE: usize>(
        &mut self,
        offset: usize,
        thread: u16,
        writes: bool,
    ) -> Result<(), String> {
        let writers = &mut self.writers[offset..offset + SIZE];
        let readers = &mut self.readers[offset..offset + SIZE];
        let foreign = |user: u16| (user != NOBODY) & (user != thread);
        let any_foreign =
            |users: &[u16]| users.iter().fold(false, |any, &user| any | foreign(user));
        if any_foreign(writers) {
            return Err(describe(writers, thread, offset, "written"));
        }
        if !writes {
            for reader in readers {
                *reader = if foreign(*reader) { SEVERAL } else { thread };
            }
        } else if any_foreign(readers) {
            return Err(describe(readers, thread, offset, "read"));
        } else {
            writers.fill(thread);
        }
        Ok(())
    }
}

#[cold]
fn describe(users: &[u16], thread: u16, offset: usize, verb: &str) -> String {
    let other = match users.iter().find(|&&user| user != thread && user < SEVERAL) {
        Some(user) => format!("thread {user}"),
        None => "several threads".to_owned(),
    };
    format!("shared memory at offset {offset} was {verb} by {other} with no barrier since")
}
