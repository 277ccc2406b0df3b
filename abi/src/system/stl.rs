//! Values laid out as libstdc++'s, for the calls that take one by reference and only read it.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;

use super::Cxx;

/// A `const std::string`, in the layout that GCC has used since version 5.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct StringView<'a>([usize; 4], PhantomData<&'a CStr>);

impl<'a> StringView<'a> {
    pub fn of(text: &'a CStr) -> Self {
        let len = text.count_bytes();
        Self([text.as_ptr().expose_provenance(), len, len, 0], PhantomData)
    }
}

/// A `const std::unordered_map<std::string, void*>`, with one bucket.
pub(crate) struct StringMap<'a> {
    /// The table, then each node.
    words: Vec<usize>,
    _old_strings: Vec<Vec<usize>>,
    keys: PhantomData<&'a CStr>,
}

impl<'a> StringMap<'a> {
    /// torch's wheels before 2.7 have `old_strings`: a pointer to text that follows a header.
    pub fn new(cxx: &Cxx, entries: &[(&'a CStr, *mut c_void)], old_strings: bool) -> Self {
        const SEED: usize = 0xc70f_6907;
        const FIRST_NODE: usize = 2;
        const ONLY_BUCKET: usize = 6;
        // With this capacity the words never move.
        let mut words = Vec::<usize>::with_capacity(7 * (entries.len() + 1));
        let start = words.as_mut_ptr().expose_provenance();
        let (address, load_factor) = (|at: usize| start + 8 * at, 1f32.to_bits() as usize);
        words.extend([address(ONLY_BUCKET), 1, 0, entries.len(), load_factor, 0, 0]);
        let (mut link, mut kept) = (FIRST_NODE, Vec::new());
        for &(key, value) in entries {
            words[ONLY_BUCKET] = address(FIRST_NODE);
            (words[link], link) = (address(words.len()), words.len());
            words.push(0);
            if old_strings {
                let string = old_string(key);
                words.push(string[3..].as_ptr().expose_provenance());
                kept.push(string);
            } else {
                words.extend(StringView::of(key).0);
            }
            // SAFETY: it reads the bytes of the key.
            let hash = unsafe { (cxx.hash_bytes)(key.as_ptr().cast(), key.count_bytes(), SEED) };
            words.extend([value.expose_provenance(), hash]);
        }
        Self { words, _old_strings: kept, keys: PhantomData }
    }

    pub fn address(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }
}

/// The length, the capacity, a count of -1 that forbids sharing, and the text.
fn old_string(text: &CStr) -> Vec<usize> {
    let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | usize::from(byte));
    let header = [text.count_bytes(), text.count_bytes(), usize::MAX];
    header.into_iter().chain(text.to_bytes_with_nul().chunks(8).map(word)).collect()
}
