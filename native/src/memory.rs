//! The memory of limbs, which is handed on from the last one that was dropped to the next that is made.
//!
//! That memory is the likeliest to be in the cache. An allocator would also keep what one thread frees from the others.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};

/// Shorter limbs are made too often for all threads to share a lock.
const LEAST_LINES: usize = 2048;
/// About what the largest key switch takes.
const MOST_BYTES: usize = 1 << 28;

/// All of one size. Nothing waits for the lock, since a forked child would wait forever.
static SPARE: Mutex<Vec<Vec<CacheLine>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine(pub [f64; 8]);

pub struct Lines(Vec<CacheLine>);

impl Lines {
    /// Empty, with room for that many residues.
    pub fn with_room(residues: usize) -> Self {
        let lines = residues / 8;
        let spare = (lines >= LEAST_LINES).then(|| SPARE.try_lock().ok()?.pop_if(|spare| spare.capacity() == lines));
        Self(spare.flatten().unwrap_or_else(|| Vec::with_capacity(lines)))
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        let lines = self.0.capacity();
        if lines >= LEAST_LINES
            && let Ok(mut spare) = SPARE.try_lock()
        {
            if spare.last().is_some_and(|last| last.capacity() < lines) {
                spare.clear();
            }
            if spare.last().is_none_or(|last| last.capacity() == lines) && spare.len() * lines * 64 < MOST_BYTES {
                self.0.clear();
                spare.push(std::mem::take(&mut self.0));
            }
        }
    }
}

impl Clone for Lines {
    fn clone(&self) -> Self {
        let mut copy = Self::with_room(8 * self.len());
        copy.extend_from_slice(self);
        copy
    }
}

impl Deref for Lines {
    type Target = Vec<CacheLine>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Lines {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
