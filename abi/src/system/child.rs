//! Does some work in a copy of this process, which then ends.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::{mem, ptr, thread};

/// The copy waits for ever if it needs a lock that another thread held, so it is made again.
const ATTEMPTS: usize = 3;
const LONGEST_STANDSTILL_MS: c_int = 1500;
const CRASHES: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGABRT];
const ANSWERED: u8 = b'a';
const CRASHED: u8 = b'c';

/// The pipe to the parent, in the copy.
static PIPE: AtomicI32 = AtomicI32::new(-1);

pub(crate) enum Ending {
    /// With what the work gave, up to 4 KiB.
    Answered(String),
    /// At this address, if it was a fault in memory.
    Crashed(usize),
    /// For this reason.
    Lost(String),
}

pub(crate) fn in_child(mut work: impl FnMut() -> String + Send) -> Ending {
    for _ in 0..ATTEMPTS {
        match attempt(&mut work).as_deref() {
            Ok([ANSWERED, text @ ..]) => {
                return Ending::Answered(String::from_utf8_lossy(text).into());
            }
            Ok([CRASHED, address @ ..]) => {
                return Ending::Crashed(address.try_into().map_or(0, usize::from_ne_bytes));
            }
            Ok(_) => {}
            Err(error) => return Ending::Lost(format!("a fork failed: {error}")),
        }
    }
    Ending::Lost("a forked process hung or was killed".into())
}

/// The copy's message, or nothing.
fn attempt(work: &mut (impl FnMut() -> String + Send)) -> io::Result<Vec<u8>> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the copy only runs `be_child`, and whoever waits for it allows for a hang.
    let child = match unsafe { aotload_team::fork_unnoticed() }? {
        0 => be_child(work, writer),
        child => child,
    };
    drop(writer);
    let (mut message, mut last_progress) = (vec![0; libc::PIPE_BUF], None);
    let len = loop {
        let mut waited = libc::pollfd { fd: reader.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: it is given one valid entry.
        match unsafe { libc::poll(&mut waited, 1, LONGEST_STANDSTILL_MS) } {
            1 => break reader.read(&mut message).unwrap_or(0),
            0 if last_progress.replace(progress_of(child)) == last_progress => break 0,
            _ => {}
        }
    };
    // SAFETY: no one else can reap the child, so the number is still its own.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        while libc::waitpid(child, ptr::null_mut(), libc::__WALL) < 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
        {}
    }
    message.truncate(len);
    Ok(message)
}

/// Its page faults and its time on a CPU.
fn progress_of(process: libc::pid_t) -> String {
    let status = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    status.rsplit(')').next().unwrap_or_default().split(' ').skip(8).take(6).collect()
}

fn be_child(work: &mut (impl FnMut() -> String + Send), mut pipe: PipeWriter) -> ! {
    PIPE.store(pipe.as_raw_fd(), Relaxed);
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    // SAFETY: zeros are a valid `sigaction` and `sigset_t`, the handler only makes calls that are
    // safe in one, and nothing in this process outlives the work.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        let (mut action, mut blocked): (libc::sigaction, libc::sigset_t) = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (on_crash as *const () as usize, libc::SA_ONSTACK | libc::SA_SIGINFO);
        libc::sigfillset(&mut blocked);
        for signal in CRASHES {
            libc::sigaction(signal, &action, ptr::null_mut());
            libc::sigdelset(&mut blocked, signal);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &blocked, ptr::null_mut());
        if let Ok(nowhere) = File::create("/dev/null") {
            libc::dup2(nowhere.as_raw_fd(), libc::STDOUT_FILENO);
            libc::dup2(nowhere.as_raw_fd(), libc::STDERR_FILENO);
        }
    }
    let answer = move || {
        let message = [&[ANSWERED], work().as_bytes()].concat();
        pipe.write_all(&message[..message.len().min(libc::PIPE_BUF)])
    };
    // On this thread, libgomp would wait for workers that stayed behind.
    let _ = panic::catch_unwind(AssertUnwindSafe(|| {
        thread::scope(|it| {
            drop(thread::Builder::new().stack_size(8 << 20).spawn_scoped(it, answer))
        })
    }));
    // SAFETY: ending the process is always sound.
    unsafe { libc::_exit(0) }
}

extern "C" fn on_crash(_signal: c_int, info: *const libc::siginfo_t) {
    let mut message = [CRASHED; 9];
    // SAFETY: the kernel passes a valid `siginfo_t`, the message is readable, and ending the process is always sound.
    unsafe {
        message[1..].copy_from_slice(&(*info).si_addr().addr().to_ne_bytes());
        libc::write(PIPE.load(Relaxed), message.as_ptr().cast(), message.len());
        libc::_exit(0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_write_and_a_crash_stay_in_the_child() {
        let mut count = 0;
        let ending = in_child(|| {
            count += 1;
            count.to_string()
        });
        assert!(matches!(ending, Ending::Answered(text) if text == "1") && count == 0);
        assert!(matches!(in_child(|| std::process::abort()), Ending::Crashed(_)));
    }

    #[test]
    fn a_child_that_waits_for_a_lock_is_given_up() {
        let lock = Mutex::new(String::new());
        let _held = lock.lock();
        assert_eq!(attempt(&mut || lock.lock().unwrap().clone()).unwrap(), b"");
    }
}
