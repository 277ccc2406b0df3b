//! Asks libtorch for an operator's schema. Only its C++ interface tells that, and the C entry
//! reads whatever the schema says from the stack, however short that is.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use libloading::os::unix::Library;

use super::plan;
use crate::system::{StringView, function};
use crate::{Error, System};

/// `std::optional<c10::OperatorHandle>`
#[repr(C)]
struct Found {
    /// Its first member is the `OperatorEntry`.
    definition: MaybeUninit<*const c_void>,
    _position: MaybeUninit<*const c_void>,
    is_present: bool,
}

/// A `std::string` that we own. Short text lies in the string itself.
#[repr(C)]
struct OwnedString {
    text: *mut u8,
    len: usize,
    room: [u8; 16],
}

/// `None` if nothing has registered the operator.
pub(super) fn schema_of(library: &Library, target: &str) -> Result<Option<String>, Error> {
    let Some((name, overload)) = plan::names(target) else { return Ok(None) };
    let key = [StringView::of(&name), StringView::of(&overload)];
    let mut state = OwnedString { text: std::ptr::null_mut(), len: 0, room: [0; 16] };
    // SAFETY: the mangled names spell out the arguments, and the results are those of torch's
    // `Dispatcher.h`. The string is constructed in place, and freed once it has been read.
    let state = unsafe {
        let dispatcher: unsafe extern "C" fn() -> *mut c_void =
            function(library, "_ZN3c1010Dispatcher13realSingletonEv")?;
        let find: unsafe extern "C" fn(*mut c_void, &[StringView; 2]) -> Found =
            function(library, "_ZN3c1010Dispatcher10findSchemaERKNS_12OperatorNameE")?;
        let describe: unsafe extern "C" fn(*mut OwnedString, *const c_void) =
            function(library, "_ZNK3c104impl13OperatorEntry9dumpStateB5cxx11Ev")?;
        let found = find(dispatcher(), &key);
        if !found.is_present {
            return Ok(None);
        }
        describe(&mut state, found.definition.assume_init());
        let text =
            String::from_utf8_lossy(slice::from_raw_parts(state.text, state.len)).into_owned();
        if state.text != state.room.as_mut_ptr() {
            (System::get()?.cxx.operator_delete)(state.text.cast());
        }
        text
    };
    Ok(state.lines().find_map(|line| line.strip_prefix("schema: ")).map(String::from))
}
