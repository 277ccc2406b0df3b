//! How a function reports its outcome: as an `aotload_error`, or NULL.

use std::ffi::c_int;

use crate::arguments::{Out, Text};
use crate::boundary::protected;
use crate::error::{Error, Result};
use crate::object::{Mut, Opaque, Ref};

/// The whole of a function that returns an error.
pub fn call(work: impl FnOnce() -> Result<()>) -> Mut<Error> {
    protected(work).flatten().map_or_else(Mut::new, |()| Mut::NULL)
}

impl<T: Opaque> Out<Mut<T>> {
    /// The whole of a call whose result is a new object.
    pub fn make(&self, name: &str, make: impl FnOnce() -> Result<T>) -> Mut<Error> {
        call(|| {
            self.require(name)?;
            self.set(Mut::NULL);
            make().map(|value| self.set(Mut::new(value)))
        })
    }
}

impl Opaque for Error {
    const NAME: &str = "aotload_error";
    const TAG: [u8; 8] = *b"aotERROR";
}

#[unsafe(no_mangle)]
extern "C" fn aotload_error_kind(error: Ref<Error>) -> c_int {
    error
        .optional("")
        .map_or_else(|wrong| wrong.kind as c_int, |it| it.map_or(0, |it| it.kind as _))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_error_message(error: Ref<Error>) -> Text {
    Text::of(match error.optional("") {
        Ok(error) => error.map_or(c"", |error| &error.message),
        Err(_) => c"error is not an aotload_error",
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_error_free(error: Mut<Error>) {
    error.free();
}
