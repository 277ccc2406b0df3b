//! `--memory` covers the whole process, and so its code too.

#![expect(unsafe_code, reason = "only the linker knows how large the program is")]

use aotload::LoadOptions;

// SAFETY: the linker defines both in every program, and only their addresses are used.
unsafe extern "C" {
    static __executable_start: u8;
    static _end: u8;
}

/// All of the code counts, since Linux maps much more of it than a run reads.
pub fn with_budget(options: LoadOptions, bytes: u64) -> LoadOptions {
    let code_bytes = (&raw const _end).addr() - (&raw const __executable_start).addr();
    options.memory(bytes).code_bytes(code_bytes as u64)
}
