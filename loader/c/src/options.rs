//! `aotload_options`

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use aotload_bindings::options::{InvalidOption, Named, Reader};

use crate::arguments::{Out, Text};
use crate::call::call;
use crate::error::{Error, Result};
use crate::object::{Mut, Opaque, Ref};

/// The names that take several values.
const REPEATABLE: [&str; 3] = ["weights", "op_library", "stop"];

#[derive(Default)]
pub struct Options(Vec<Named>);

impl Opaque for Options {
    const NAME: &str = "aotload_options";
    const TAG: [u8; 8] = *b"aotOPTNS";
}

#[unsafe(no_mangle)]
extern "C" fn aotload_options_new(options: Out<Mut<Options>>) -> Mut<Error> {
    options.make("options", || Ok(Options::default()))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_options_set(
    mut options: Mut<Options>,
    name: Text,
    value: Text,
) -> Mut<Error> {
    call(|| {
        // SAFETY: the header forbids other threads to use them now.
        let Options(given) = unsafe { options.get_mut("options") }?;
        let (name, value) = (name.utf8("name")?, OsStr::from_bytes(value.bytes("value")?));
        if !REPEATABLE.contains(&name) {
            given.retain(|(earlier, _)| earlier != name);
        }
        given.push((name.into(), value.into()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_options_free(options: Mut<Options>) {
    options.free();
}

/// NULL stands for the defaults.
pub fn read<T>(
    options: &Ref<Options>,
    read: impl FnOnce(&mut Reader) -> std::result::Result<T, InvalidOption>,
) -> Result<T> {
    let given = options.optional("options")?.map_or(&[][..], |options| &options.0);
    Reader::read(given, read).map_err(Error::argument)
}
