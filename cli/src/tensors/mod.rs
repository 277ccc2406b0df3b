//! The inputs and outputs of the commands that call a model on tensors.

pub mod file;
pub mod peer;
pub mod seeded;
