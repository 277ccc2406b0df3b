//! Values laid out as libstdc++'s, for the calls that take one by reference and only read it.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr;

use super::Cxx;

/// A `const char*` from C++, which lives as long as the object that gave it.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub(crate) struct Name(pub *const c_char);

impl Name {
    pub(crate) fn as_c_str(&self) -> &CStr {
        // SAFETY: only C++ makes one, and we read it before its owner is deleted.
        if self.0.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0) } }
    }

    pub(crate) fn text(self) -> String {
        self.as_c_str().to_string_lossy().into_owned()
    }
}

/// A `const std::string`, in the layout that GCC has used since version 5.
#[repr(C)]
pub(crate) struct StringView<'a> {
    text: *const c_char,
    len: usize,
    /// Shares its 16 bytes with short text, which would lie in the string itself.
    capacity: [usize; 2],
    borrowed: PhantomData<&'a CStr>,
}

impl<'a> StringView<'a> {
    pub fn of(text: &'a CStr) -> Self {
        let len = text.count_bytes();
        Self { text: text.as_ptr(), len, capacity: [len, 0], borrowed: PhantomData }
    }
}

/// What a `std::string` of before C++11 points into: a header, and then the text.
struct OldString(Vec<usize>);

impl OldString {
    fn of(text: &CStr) -> Self {
        let (len, capacity, never_shared) = (text.count_bytes(), text.count_bytes(), usize::MAX);
        let word =
            |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | usize::from(byte));
        let text = text.to_bytes_with_nul().chunks(size_of::<usize>()).map(word);
        Self([len, capacity, never_shared].into_iter().chain(text).collect())
    }

    /// The string itself is only this pointer.
    fn text(&self) -> *const usize {
        self.0.as_ptr().wrapping_add(3)
    }
}

/// `std::_Hashtable`. All its nodes form one list, and a bucket points to the link before its first.
#[repr(C)]
struct Hashtable {
    buckets: *const Link,
    bucket_count: usize,
    before_begin: Link,
    element_count: usize,
    max_load_factor: f32,
    next_resize: usize,
    single_bucket: Link,
}

/// `std::__detail::_Hash_node`, with the hash that it caches for a string.
#[repr(C)]
struct Node<Key> {
    next: Link,
    key: Key,
    value: *mut c_void,
    hash: usize,
}

/// Points to another link, which in a node is its first member.
type Link = Cell<*const c_void>;

/// Calls `read` with a `const std::unordered_map<std::string, void*>`. torch's wheels before 2.7
/// have `old_strings`.
pub(crate) fn with_string_map<T>(
    cxx: &Cxx,
    entries: &[(&CStr, *mut c_void)],
    old_strings: bool,
    read: impl FnOnce(*const c_void) -> T,
) -> T {
    let texts = entries.iter().map(|&(text, _)| text);
    if old_strings {
        let strings = Vec::from_iter(texts.map(OldString::of));
        with_map(cxx, entries, strings.iter().map(OldString::text), read)
    } else {
        with_map(cxx, entries, texts.map(StringView::of), read)
    }
}

/// The table has one bucket, so a lookup walks the whole list.
fn with_map<Key, T>(
    cxx: &Cxx,
    entries: &[(&CStr, *mut c_void)],
    keys: impl Iterator<Item = Key>,
    read: impl FnOnce(*const c_void) -> T,
) -> T {
    const SEED_OF_STD_HASH: usize = 0xc70f_6907;
    let node = |(&(text, value), key): (&(&CStr, _), Key)| {
        // SAFETY: it reads the bytes of the text.
        let hash =
            unsafe { (cxx.hash_bytes)(text.as_ptr().cast(), text.count_bytes(), SEED_OF_STD_HASH) };
        Node { next: Link::default(), key, value, hash }
    };
    let nodes = Vec::from_iter(entries.iter().zip(keys).map(node));
    let mut table = Hashtable {
        buckets: ptr::null(),
        bucket_count: 1,
        before_begin: Link::default(),
        element_count: nodes.len(),
        max_load_factor: 1.0,
        next_resize: 0,
        single_bucket: Link::default(),
    };
    table.buckets = &raw const table.single_bucket;
    let mut last = &table.before_begin;
    for node in &nodes {
        last.set(ptr::from_ref(node).cast());
        last = &node.next;
    }
    if !nodes.is_empty() {
        table.single_bucket.set((&raw const table.before_begin).cast());
    }
    read((&raw const table).cast())
}
