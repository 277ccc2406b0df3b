//! Forks beside a thread that is opening or closing a library.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use aotload_team::ForkDelay;

#[test]
fn a_child_never_sees_the_middle_of_delaying_work() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    let (sender, has_begun) = channel();
    let worker = thread::spawn(move || {
        let _delay = ForkDelay::begin();
        sender.send(()).unwrap();
        thread::sleep(Duration::from_millis(200));
        // The fork is waiting by now, and must not hold this one up in turn.
        let _nested = ForkDelay::begin();
        IS_DONE.store(true, SeqCst);
    });
    has_begun.recv().unwrap();
    let mut status = -1;
    // SAFETY: the child only uses atomics before it exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop(ForkDelay::begin());
            libc::_exit((!IS_DONE.load(SeqCst)).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    worker.join().unwrap();
}
