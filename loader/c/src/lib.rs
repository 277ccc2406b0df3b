//! The C library. `include/aotload.h` documents each function, and `tests/c/test_header.py` checks
//! that the two agree.

mod arguments;
mod boundary;
mod call;
mod constants;
mod description;
mod engine;
mod error;
mod info;
mod model;
mod object;
mod options;
mod source;
mod tensor;

use arguments::Text;

#[unsafe(no_mangle)]
extern "C" fn aotload_version() -> Text {
    Text::of_terminated(concat!(env!("CARGO_PKG_VERSION"), "\0"))
}
