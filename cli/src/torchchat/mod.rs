//! What torchchat's command lines need beyond ours.

mod flags;
mod models;

pub use flags::OtherFlags;
pub use models::{folder_of, name_of};
