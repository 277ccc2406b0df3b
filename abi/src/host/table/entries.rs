//! Turns the lines of a table of operators into C entry points.

/// The body of an entry: it reads the lists, and gives the status of `$body`.
macro_rules! entry_body {
    ($name:ident($($arg:ident $([$len:expr])?),*) $body:expr) => {
        $crate::host::failure::status(stringify!($name), || {
            #[allow(unused_imports, reason = "a line may have only tensors")]
            use $crate::host::profile::{AnyArgument, NoTensor};
            // SAFETY: the line names the length that the artifact passes with the list.
            $($(let $arg = unsafe { $arg.read($len) }?;)?)*
            let shapes = || [$(AnyArgument(&$arg).shape()),*].into_iter().flatten().collect();
            let _span = $crate::host::profile::operator(stringify!($name), shapes);
            $body
        })
    };
}

/// Sizes, strides and counts are `int64_t` in C. A line may leave out trailing arguments that it
/// does not read. A list is followed by its length in brackets, and the body gets its items.
macro_rules! operators {
    (
        computing with $cx:ident {
            $($op:ident $(| $op_alias:ident)* ($($op_arg:ident: $op_type:ty $([$op_len:expr])?),*) = $op_body:expr;)*
        }
        computing in place {
            $($put:ident $(| $put_alias:ident)* ($($put_arg:ident: $put_type:ty $([$put_len:expr])?),*) = $put_body:expr;)*
        }
    ) => {
        pub(super) fn find(symbol: &str) -> Option<*const ()> {
            Some(match symbol {
                $(stringify!($op) $(| stringify!($op_alias))* => {
                    extern "C" fn entry($($op_arg: $op_type),*) -> i32 {
                        entry_body!($op($($op_arg $([$op_len])?),*) with_context(|$cx: Context| $op_body))
                    }
                    entry as *const ()
                })*
                $(stringify!($put) $(| stringify!($put_alias))* => {
                    #[allow(clippy::needless_question_mark, reason = "most bodies have another type of error")]
                    unsafe extern "C" fn entry($($put_arg: $put_type),*) -> i32 {
                        entry_body!($put($($put_arg $([$put_len])?),*) with_context(|$cx: Context| {
                            // SAFETY: the artifact waits for us and we hold no slice. If the output is
                            // an input of the run, `Container::run` keeps other threads away from it.
                            Ok(unsafe { $put_body }?)
                        }))
                    }
                    entry as *const ()
                })*
                _ => return None,
            })
        }
    };
}

pub(super) use {entry_body, operators};
