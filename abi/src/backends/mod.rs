//! The implementations of [`Backend`](crate::Backend).

mod libtorch;
mod native;
mod survey;

pub use libtorch::Libtorch;
pub use native::Native;
pub use survey::Survey;

pub use crate::nodes::ProxyNodes;
