//! A thread pool that follows the caller's thread count and survives a fork.

use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};

static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

pub fn pool(threads: usize) -> Arc<ThreadPool> {
    let mut current = POOL.lock().expect("nothing panics under this lock");
    let process = std::process::id();
    let pool = match current.take() {
        Some((owner, pool)) if owner == process && pool.current_num_threads() == threads => pool,
        stale => {
            // A forked child has none of the workers that dropping the pool would signal.
            std::mem::forget(stale.filter(|(owner, _)| *owner != process));
            Arc::new(ThreadPoolBuilder::new().num_threads(threads).build().expect("threads can be started"))
        }
    };
    *current = Some((process, Arc::clone(&pool)));
    pool
}
