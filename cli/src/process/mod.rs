//! Signals, crashes, the size and the environment of this process.

pub mod budget;
pub mod crash;
pub mod spin_count;
