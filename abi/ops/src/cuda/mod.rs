//! Operators on a GPU.

mod matmul;
#[cfg(test)]
mod tests;

pub use matmul::matmul;
