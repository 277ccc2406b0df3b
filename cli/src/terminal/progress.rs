//! Progress bars. They are only drawn if stderr is a terminal, and are wiped when dropped.

use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use aotload::Progress;
use indicatif::{ProgressBar, ProgressStyle};

struct Bar(ProgressBar);

impl Bar {
    fn new(bar: ProgressBar, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
        Self(bar.with_style(style))
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Shows each load's upload to a GPU, from its first chunk to its last.
pub fn upload_observer() -> impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static {
    let template = "loading weights {wide_bar} {bytes}/{total_bytes} at {bytes_per_sec}";
    let bar = Mutex::new(None);
    move |Progress { done_bytes, total_bytes, .. }| {
        let mut bar = bar.lock().unwrap_or_else(PoisonError::into_inner);
        let shown = bar.get_or_insert_with(|| Bar::new(ProgressBar::no_length(), template));
        shown.0.update(|state| {
            state.set_len(total_bytes);
            state.set_pos(done_bytes);
        });
        bar.take_if(|_| done_bytes >= total_bytes);
        ControlFlow::Continue(())
    }
}

pub struct SampleBar(Bar);

impl SampleBar {
    pub fn new(samples: usize) -> Self {
        Self(Bar::new(ProgressBar::new(samples as u64), "sample {pos} of {len}: {wide_msg}"))
    }

    pub fn advance(&self, case: String) {
        self.0.0.inc(1);
        self.0.0.set_message(case);
    }
}

pub struct TokenBar(Bar);

impl TokenBar {
    pub fn new(tokens: usize) -> Self {
        Self(Bar::new(ProgressBar::new(tokens as u64), "scoring {wide_bar} {pos}/{len} tokens"))
    }

    pub fn advance(&self) {
        self.0.0.inc(1);
    }
}
