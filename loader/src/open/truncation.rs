//! Survives a mapped file being truncated, which `cp` and torch's packaging do when they overwrite.
//!
//! Touching a page past the new end raises `SIGBUS`. The handler maps zeros over the whole file,
//! so the computation can finish, and marks the guard so that its result is thrown away.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use aotload_abi::ForkDelay;

#[derive(Default)]
struct Slot {
    taken: AtomicBool,
    start: AtomicUsize,
    /// 0 while the slot covers nothing.
    len: AtomicUsize,
    tripped: AtomicBool,
}

/// It only grows, since a signal handler can take no lock. Slots are reused.
static SLOTS: boxcar::Vec<Slot> = boxcar::Vec::new();
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

pub(super) struct Guard(&'static Slot);

impl Guard {
    /// # Safety
    /// The range must be a private mapping that outlives the guard and may turn into zeros.
    pub(super) unsafe fn new(start: *mut u8, len: usize) -> Self {
        if EARLIER_HANDLER.get().is_none() {
            let _delay = ForkDelay::begin();
            EARLIER_HANDLER.get_or_init(install_handler);
        }
        let unused = SLOTS.iter().map(|(_, it)| it).find(|it| !it.taken.swap(true, SeqCst));
        let new = || &SLOTS[SLOTS.push(Slot { taken: true.into(), ..Slot::default() })];
        let slot = unused.unwrap_or_else(new);
        slot.tripped.store(false, SeqCst);
        slot.start.store(start.expose_provenance(), SeqCst);
        slot.len.store(len, SeqCst);
        Self(slot)
    }

    /// Whether the mapping has been replaced.
    pub(super) fn tripped(&self) -> bool {
        self.0.tripped.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
        self.0.taken.store(false, SeqCst);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the type that SA_SIGINFO implies.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
        earlier
    }
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, with an address if the code says so.
    let fault = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr().addr()) };
    if fault.is_some_and(replace_mapping_at) {
        return;
    }
    let Some(earlier) = EARLIER_HANDLER.get() else { return };
    // SAFETY: the earlier handler is called in the way that its flags ask for. If there was none,
    // its disposition is put back and meets the signal again.
    unsafe {
        match earlier.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, earlier, ptr::null_mut());
                libc::raise(signal);
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

fn replace_mapping_at(address: usize) -> bool {
    SLOTS.iter().any(|(_, slot)| {
        // Reading `start` on both sides shows that the slot was not reused in between.
        let (start, len) = (slot.start.load(SeqCst), slot.len.load(SeqCst));
        if address.wrapping_sub(start) >= len || slot.start.load(SeqCst) != start {
            return false;
        }
        slot.tripped.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (start, access) =
            (ptr::with_exposed_provenance_mut(start), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the guard's owner allows this, and the faulting thread is still using the range.
        unsafe { libc::mmap(start, len, access, flags, -1, 0) != libc::MAP_FAILED }
    })
}
