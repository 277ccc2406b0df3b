//! `aotload serve`. `tests/torch` and `tests/serving` have the real clients.

mod access;
mod harness;
mod kserve;
mod many_models;
mod one_model;
mod openai;
mod soak;
mod state;
mod tensors;
mod triton;
