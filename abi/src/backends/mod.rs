//! The implementations of [`Backend`](crate::Backend).

mod libtorch;
mod native;
mod survey;

pub use libtorch::{Libtorch, ProxyNodes};
pub use native::Native;
pub use survey::Survey;
