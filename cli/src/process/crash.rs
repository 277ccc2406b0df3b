//! The last resort: a crash, or Ctrl-C, still ends in a message and status 1.
//!
//! An artifact is native code, and no check can foresee all that a corrupt one will do.

#![expect(unsafe_code, reason = "signal-hook refuses the signals of a crash")]

use std::ffi::c_int;
use std::panic::PanicHookInfo;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::{mem, panic, process, ptr};

use crate::terminal::logging::log;

pub fn report_as_errors() {
    panic::set_hook(Box::new(|panic| {
        log_panic(panic);
        process::exit(1);
    }));
    for signal in
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP]
    {
        // SAFETY: zeros are a valid `sigaction`, and the handler only makes calls that are safe
        // in one.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_crash as *const () as usize;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
    // A background job, for which the shell ignores Ctrl-C, goes on ignoring it.
    // SAFETY: the handler only makes calls that are safe in one.
    unsafe {
        if libc::signal(libc::SIGINT, on_interrupt as *const () as usize) == libc::SIG_IGN {
            libc::signal(libc::SIGINT, libc::SIG_IGN);
        }
    }
}

/// From now on a panic is still reported, but can be caught.
pub fn let_panics_unwind() {
    panic::set_hook(Box::new(log_panic));
}

fn log_panic(panic: &PanicHookInfo) {
    log(format_args!("error: an internal check failed: {panic}"));
}

const UNEXPECTED: u8 = 0;
const AWAITED: u8 = 1;
const COME: u8 = 2;
static INTERRUPTION: AtomicU8 = AtomicU8::new(UNEXPECTED);

/// While this is held, Ctrl-C is only noted.
pub struct Interruption(());

impl Interruption {
    pub fn await_one() -> Self {
        INTERRUPTION.store(AWAITED, Relaxed);
        Self(())
    }

    pub fn has_come(&self) -> bool {
        INTERRUPTION.load(Relaxed) == COME
    }
}

impl Drop for Interruption {
    fn drop(&mut self) {
        INTERRUPTION.store(UNEXPECTED, Relaxed);
    }
}

/// Nothing needs saving, and the driver frees a process's GPU memory when it ends.
extern "C" fn on_interrupt(_signal: c_int) {
    if INTERRUPTION.swap(COME, Relaxed) == UNEXPECTED {
        exit_with("\nerror: interrupted\n");
    }
}

/// What a crash is most likely due to.
#[derive(Clone, Copy)]
pub enum Suspect {
    /// No artifact's code has run.
    Aotload,
    /// Any inputs are aotload's own.
    Artifact,
    /// The artifact is being called with the user's tensors.
    Inputs,
}

static SUSPECT: AtomicU8 = AtomicU8::new(Suspect::Aotload as u8);

pub fn suspect(suspect: Suspect) {
    SUSPECT.store(suspect as u8, Relaxed);
}

extern "C" fn on_crash(signal: c_int) {
    let is = |suspect| SUSPECT.load(Relaxed) == suspect as u8;
    exit_with(match signal {
        libc::SIGABRT => {
            "error: the process was aborted\n  help: the lines above may say why; running out of memory is one cause\n"
        }
        _ if is(Suspect::Aotload) => {
            "error: aotload crashed\n  help: no artifact's code had run, so this is a bug in aotload\n"
        }
        libc::SIGILL => {
            "error: the artifact uses an instruction that this CPU lacks\n  help: export it on this machine\n"
        }
        _ if is(Suspect::Inputs) => {
            "error: the model's call crashed\n  help: check the inputs' types and shapes against the export; if they are right, the artifact may be damaged\n"
        }
        _ => {
            "error: the process crashed after it had begun to run the artifact's code\n  help: the file may be damaged, which `aotload inspect --verify` tells of a .pt2; otherwise this is a bug in the export or in aotload\n"
        }
    });
}

fn exit_with(message: &str) {
    // SAFETY: the message is readable for its length, and ending the process is always sound.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(1);
    }
}
