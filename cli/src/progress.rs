//! The progress bar of a load. It is only drawn if stderr is a terminal.

use std::ops::ControlFlow;

use aotload::Progress;
use indicatif::{ProgressBar, ProgressStyle};

const TEMPLATE: &str = "loading weights {wide_bar} {bytes}/{total_bytes} at {bytes_per_sec}";

/// It appears with the first progress, and is wiped when dropped.
pub struct LoadBar(ProgressBar);

impl LoadBar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).unwrap_or(ProgressStyle::default_bar());
        Self(ProgressBar::no_length().with_style(style))
    }

    pub fn observer(&self) -> impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static {
        let bar = self.0.clone();
        move |progress| {
            bar.update(|state| {
                state.set_len(progress.total_bytes);
                state.set_pos(progress.done_bytes);
            });
            ControlFlow::Continue(())
        }
    }
}

impl Drop for LoadBar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
