//! Stops a call in the middle of its work, as Ctrl-C asks. The kernels unwind from their next [`checkpoint`].

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use rayon::ThreadPool;

const POLL: Duration = Duration::from_millis(50);

static STOPPING: AtomicBool = AtomicBool::new(false);
/// How many calls run. All share the threads, so one is stopped only while it is alone, and holds this lock meanwhile.
static CALLS: Mutex<usize> = Mutex::new(0);

struct Stopped;

fn calls() -> MutexGuard<'static, usize> {
    CALLS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn checkpoint() {
    if STOPPING.load(Ordering::Relaxed) {
        resume_unwind(Box::new(Stopped));
    }
}

/// Runs `work` in the pool, and calls `poll` every now and then. An error from that stops the work, and is returned.
pub fn interruptible<T: Send, E>(
    pool: &ThreadPool,
    work: impl FnOnce() -> T + Send,
    mut poll: impl FnMut() -> Result<(), E>,
) -> Result<T, E> {
    let (sender, outcome) = mpsc::channel();
    *calls() += 1;
    pool.in_place_scope(|scope| {
        scope.spawn(move |_| drop(sender.send(catch_unwind(AssertUnwindSafe(work)))));
        loop {
            if let Ok(result) = outcome.recv_timeout(POLL) {
                *calls() -= 1;
                return Ok(result.unwrap_or_else(|panic| resume_unwind(panic)));
            }
            if let Err(error) = poll() {
                let mut count = calls();
                STOPPING.store(*count == 1, Ordering::Relaxed);
                drop(outcome.recv());
                STOPPING.store(false, Ordering::Relaxed);
                *count -= 1;
                return Err(error);
            }
        }
    })
}
