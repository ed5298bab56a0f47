//! A thread pool that follows the caller's thread count and survives a fork.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// By process and size. None is dropped: its workers own warm heaps, and a forked child has none to signal.
static POOLS: Mutex<BTreeMap<(u32, usize), Arc<ThreadPool>>> = Mutex::new(BTreeMap::new());

pub fn pool(threads: usize) -> Arc<ThreadPool> {
    let start = || Arc::new(ThreadPoolBuilder::new().num_threads(threads).build().expect("threads can be started"));
    let mut pools = POOLS.lock().expect("nothing panics under this lock");
    Arc::clone(pools.entry((std::process::id(), threads)).or_insert_with(start))
}
