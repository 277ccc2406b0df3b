//! Where a call's time goes. Each moment belongs to one line, until something else begins.
//!
//! Our operators announce themselves. The artifact's kernels and libtorch's operators are entered
//! through a hook, and count as ended at the next host function.

use std::arch::naked_asm;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use aotload_ops::work;

use super::{Host, with_current};
use crate::Tensor;

/// Further kernels count as the artifact's own code.
const HOOKS: usize = 4096;
const HOOK_BYTES: usize = 10;
/// Later ones still count in the lines.
const MOST_SPANS: usize = 1 << 20;

/// What a line of a profile is about.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProfileKind {
    /// One that the artifact calls out for.
    Operator,
    /// One that Inductor has generated.
    Kernel,
    /// Waiting for weights to come from storage.
    Waiting,
    /// The artifact's code between those, its views, and copies of inputs.
    Other,
}

/// The time that went to one kernel, or to one operator with one set of shapes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProfileLine {
    /// What sort of work it is.
    pub kind: ProfileKind,
    /// As the artifact calls it.
    pub name: String,
    /// Those of an operator's tensors, in the order of its arguments.
    pub shapes: Vec<Vec<usize>>,
    /// How often it ran.
    pub count: u64,
    /// Of all those runs, like the next two.
    pub duration: Duration,
    /// 0 unless it is a matmul, a convolution or attention.
    pub multiply_adds: u64,
    /// What those read of their weights, or of their second operand.
    pub weight_bytes: u64,
}

/// One run of a line.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs)]
pub struct Span {
    pub line: usize,
    pub start: Instant,
    pub duration: Duration,
}

/// What one runner has recorded.
#[derive(Debug, Default)]
#[expect(missing_docs)]
pub struct Recording {
    pub lines: Vec<ProfileLine>,
    pub spans: Vec<Span>,
}

type Key = (ProfileKind, String, Vec<Vec<usize>>);

#[derive(Default)]
pub(crate) struct Recorder {
    recording: Recording,
    lines: HashMap<Key, usize>,
    /// Within a call, the line that is running, and since when.
    open: Option<(usize, Instant)>,
    is_in_hooked: bool,
    waited: Duration,
    /// Each one's target is an address, or for a kernel an offset from `image`.
    hooks: Vec<(ProfileKind, String, usize)>,
    pub image: usize,
    /// By the address of their `CUfunction`.
    pub gpu_kernels: HashMap<usize, String>,
}

impl Recorder {
    fn line(&mut self, kind: ProfileKind, name: &str, shapes: Vec<Vec<usize>>) -> usize {
        let name = ["aoti_torch_", "cpu_", "cuda_"]
            .iter()
            .fold(name, |name, it| name.trim_start_matches(it));
        let lines = &mut self.recording.lines;
        *self.lines.entry((kind, name.into(), shapes)).or_insert_with_key(|key| {
            let ((kind, name, shapes), duration) = (key.clone(), Duration::ZERO);
            lines.push(ProfileLine {
                kind,
                name,
                shapes,
                count: 0,
                duration,
                multiply_adds: 0,
                weight_bytes: 0,
            });
            lines.len() - 1
        })
    }

    fn add(&mut self, span: Span, [multiply_adds, weight_bytes]: [usize; 2]) {
        let line = &mut self.recording.lines[span.line];
        (line.count, line.duration) = (line.count + 1, line.duration + span.duration);
        line.multiply_adds = line.multiply_adds.saturating_add(multiply_adds as u64);
        line.weight_bytes = line.weight_bytes.saturating_add(weight_bytes as u64);
        if line.kind != ProfileKind::Other && self.recording.spans.len() < MOST_SPANS {
            self.recording.spans.push(span);
        }
    }

    pub fn take(&mut self) -> Recording {
        self.lines.clear();
        std::mem::take(&mut self.recording)
    }
}

impl Host {
    /// Ends the line that is running, and begins this one. Outside a call it does nothing.
    fn switch(&self, kind: ProfileKind, name: &str, shapes: Vec<Vec<usize>>) {
        let Some(recorder) = &mut self.recorder.as_ref().map(|it| it.borrow_mut()) else { return };
        let Some((line, start)) = recorder.open else { return };
        let next = recorder.line(kind, name, shapes);
        // A GPU's work counts once it is done. A failure shows again at the end of the call.
        let _ = self.gpu().map(|gpu| gpu.stream().synchronize());
        let (now, waited) = (Instant::now(), self.waited().unwrap_or(recorder.waited));
        let wait = waited.saturating_sub(recorder.waited).min(now - start);
        if !wait.is_zero() {
            let line = recorder.line(ProfileKind::Waiting, "waiting for weights", Vec::new());
            recorder.add(Span { line, start, duration: wait }, [0; 2]);
        }
        recorder
            .add(Span { line, start: start + wait, duration: now - start - wait }, work::take());
        (recorder.open, recorder.waited, recorder.is_in_hooked) =
            (Some((next, now)), waited, false);
    }

    fn waited(&self) -> Option<Duration> {
        self.store.try_borrow().ok()?.as_ref().map(|store| store.waited())
    }

    fn switch_to_other(&self) {
        self.switch(ProfileKind::Other, OTHER, Vec::new());
    }

    #[inline]
    pub(super) fn leave_hooked(&self) {
        if self.recorder.as_ref().is_some_and(|it| it.borrow().is_in_hooked) {
            self.switch_to_other();
        }
    }

    pub(crate) fn begin_profiled_call(&self) {
        let Some(recorder) = &mut self.recorder.as_ref().map(|it| it.borrow_mut()) else { return };
        let line = recorder.line(ProfileKind::Other, OTHER, Vec::new());
        (recorder.waited, _) = (self.waited().unwrap_or_default(), work::take());
        recorder.open = Some((line, Instant::now()));
    }

    pub(crate) fn end_profiled_call(&self) {
        self.switch_to_other();
        self.recorder.iter().for_each(|it| it.borrow_mut().open = None);
    }

    /// For a profile, the address to call in place of `target`. A kernel's is its offset in the image.
    pub fn hook(&self, kind: ProfileKind, name: &str, target: usize) -> Option<usize> {
        let hooks = &mut self.recorder.as_ref()?.borrow_mut().hooks;
        let first = (hook_entries as *const ()).expose_provenance();
        let entry = (hooks.len() < HOOKS).then(|| first + hooks.len() * HOOK_BYTES)?;
        hooks.push((kind, name.into(), target));
        Some(entry)
    }
}

const OTHER: &str = "views, copies and the code between";

/// Ends its line when it is dropped.
pub(crate) struct Running(());

impl Drop for Running {
    fn drop(&mut self) {
        with_current(Host::switch_to_other);
    }
}

/// `None` unless the call is being profiled.
#[inline]
pub(crate) fn operator(name: &str, shapes: impl FnOnce() -> Vec<Vec<usize>>) -> Option<Running> {
    with_current(|host| {
        host.recorder.as_ref()?;
        host.switch(ProfileKind::Operator, name, shapes());
        Some(Running(()))
    })?
}

pub(super) fn gpu_kernel(host: &Host, function: usize) -> Option<Running> {
    let name = host.recorder.as_ref()?.borrow().gpu_kernels.get(&function)?.clone();
    host.switch(ProfileKind::Kernel, &name, Vec::new());
    Some(Running(()))
}

/// Lets a table's macro ask any argument for its shape. A tensor's own method wins over the trait's.
pub(super) struct AnyArgument<'a, T>(pub &'a T);

impl AnyArgument<'_, &Tensor> {
    pub fn shape(&self) -> Option<Vec<usize>> {
        Some(self.0.sizes().into())
    }
}

pub(super) trait NoTensor {
    fn shape(&self) -> Option<Vec<usize>> {
        None
    }
}

impl<T> NoTensor for AnyArgument<'_, T> {}

/// Begins a hook's line, and gives its target.
extern "C" fn enter_hook(number: usize) -> usize {
    let enter = |host: &Host| {
        let recorder = host.recorder.as_ref()?;
        let (kind, name, target) = recorder.borrow().hooks.get(number)?.clone();
        host.switch(kind, &name, Vec::new());
        let mut recorder = recorder.borrow_mut();
        recorder.is_in_hooked = true;
        Some(target + if kind == ProfileKind::Kernel { recorder.image } else { 0 })
    };
    // Only the wrapper calls these, on the thread that has its host.
    with_current(enter).flatten().unwrap_or_else(|| std::process::abort())
}

/// Each entry pushes its number. The registers with arguments are kept over [`enter_hook`], and the
/// target is jumped to with the stack as it was, so it returns and throws straight to its caller.
// SAFETY: as that says. `r11` is free at any call.
#[unsafe(naked)]
extern "C" fn hook_entries() {
    naked_asm!(
        ".set .Laotload_hook, 0",
        ".rept {hooks}",
        ".byte 0x68", ".long .Laotload_hook", ".byte 0xe9", ".long 2f - . - 4",
        ".set .Laotload_hook, .Laotload_hook + 1",
        ".endr",
        "2:",
        ".irp register, rdi, rsi, rdx, rcx, r8, r9", "push \\register", ".endr",
        "sub rsp, 128",
        ".irp at, 0, 1, 2, 3, 4, 5, 6, 7", "movups [rsp + 16 * \\at], xmm\\at", ".endr",
        "mov rdi, [rsp + 176]",
        "call {enter}",
        "mov r11, rax",
        ".irp at, 0, 1, 2, 3, 4, 5, 6, 7", "movups xmm\\at, [rsp + 16 * \\at]", ".endr",
        "add rsp, 128",
        ".irp register, r9, r8, rcx, rdx, rsi, rdi", "pop \\register", ".endr",
        "add rsp, 8",
        "jmp r11",
        hooks = const HOOKS,
        enter = sym enter_hook,
    )
}
