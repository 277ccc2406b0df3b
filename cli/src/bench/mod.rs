//! The parts of `aotload bench`. Each sample is a fresh process, which is watched from outside.

pub mod baseline;
pub mod budget_plot;
mod cache;
mod metrics;
pub mod plot;
mod protocol;
pub mod render;
mod results;
pub mod sample;
mod watch;

pub use cache::Cache;
pub use protocol::{SampleJob, Workload};
pub use results::{Case, Loader, Results, Row, Settings};
pub use watch::{Sample, of_aotload, of_torch};
