//! `aotload serve`. `tests/torch` has the real clients.

mod harness;
mod one_model;
mod openai;
