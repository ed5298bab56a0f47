use crate::interruption::interruptible;
use crate::threads::pool;

// Stopping is tested from Python, as it would stop the kernels of the other tests here too.
#[test]
fn a_long_call_is_polled_until_it_ends() {
    let (sender, polled) = std::sync::mpsc::channel();
    let work = move || polled.iter().take(2).count();
    assert_eq!(interruptible(&pool(2), work, || sender.send(()).or(Ok::<_, ()>(()))), Ok(2));
}
