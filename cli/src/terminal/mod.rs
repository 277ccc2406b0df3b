//! What the user sees and types, apart from the reports.

pub mod failure;
pub mod logging;
pub mod message_reader;
pub mod progress;
pub mod writing;
