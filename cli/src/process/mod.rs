//! Signals, crashes and the environment of this process.

pub mod crash;
pub mod spin_count;
