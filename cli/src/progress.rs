//! Progress bars. They are only drawn if stderr is a terminal, and are wiped when dropped.

use std::ops::ControlFlow;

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

/// It appears with the first progress, so a load on the CPU has none.
pub struct LoadBar(Bar);

impl LoadBar {
    pub fn new() -> Self {
        let template = "loading weights {wide_bar} {bytes}/{total_bytes} at {bytes_per_sec}";
        Self(Bar::new(ProgressBar::no_length(), template))
    }

    pub fn observer(&self) -> impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static {
        let bar = self.0.0.clone();
        move |progress| {
            bar.update(|state| {
                state.set_len(progress.total_bytes);
                state.set_pos(progress.done_bytes);
            });
            ControlFlow::Continue(())
        }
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
