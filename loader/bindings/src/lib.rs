//! What the Python package and the C library share. It promises no stable interface.

pub mod dlpack;
pub mod options;
pub mod shared;
