//! The little of libstdc++ that we call: throwing, allocating, and a stream that stands in for `std::cerr`.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use libloading::os::unix::Library;

use super::function;
use crate::Error;

pub(crate) struct Cxx {
    pub throw_runtime_error: unsafe extern "C-unwind" fn(*const c_char) -> !,
    pub operator_new: unsafe extern "C" fn(usize) -> *mut c_void,
    pub operator_delete: unsafe extern "C" fn(*mut c_void),
    pub(super) hash_bytes: unsafe extern "C" fn(*const u8, usize, usize) -> usize,
    construct_stringbuf: unsafe extern "C" fn(*mut c_void, c_int),
    destroy_stringbuf: unsafe extern "C" fn(*mut c_void),
    read_streambuf: unsafe extern "C" fn(*mut c_void, *mut u8, isize) -> isize,
    construct_ostream: unsafe extern "C" fn(*mut c_void, *mut c_void),
    destroy_ostream: unsafe extern "C" fn(*mut c_void),
}

impl Cxx {
    pub(super) fn find(libstdcxx: &Library) -> Result<Self, Error> {
        const STRINGBUF: &str = "_ZNSt7__cxx1115basic_stringbufIcSt11char_traitsIcESaIcEE";
        const STREAMBUF: &str = "_ZNSt15basic_streambufIcSt11char_traitsIcEE";
        // SAFETY: the mangled names spell out these types, and libstdc++ is never unloaded.
        unsafe {
            Ok(Self {
                throw_runtime_error: function(libstdcxx, "_ZSt21__throw_runtime_errorPKc")?,
                operator_new: function(libstdcxx, "_Znwm")?,
                operator_delete: function(libstdcxx, "_ZdlPv")?,
                hash_bytes: function(libstdcxx, "_ZSt11_Hash_bytesPKvmm")?,
                construct_stringbuf: function(
                    libstdcxx,
                    &format!("{STRINGBUF}C1ESt13_Ios_Openmode"),
                )?,
                destroy_stringbuf: function(libstdcxx, &format!("{STRINGBUF}D1Ev"))?,
                read_streambuf: function(libstdcxx, &format!("{STREAMBUF}5sgetnEPcl"))?,
                construct_ostream: function(
                    libstdcxx,
                    "_ZNSoC1EPSt15basic_streambufIcSt11char_traitsIcEE",
                )?,
                destroy_ostream: function(libstdcxx, "_ZNSoD1Ev")?,
            })
        }
    }
}

/// Room for a `std::stringbuf` (104 bytes) or a `std::ostream` (272).
#[repr(align(16))]
struct Object(UnsafeCell<MaybeUninit<[u8; 512]>>);

impl Object {
    fn new() -> Box<Self> {
        Box::new(Self(UnsafeCell::new(MaybeUninit::uninit())))
    }

    fn address(&self) -> *mut c_void {
        self.0.get().cast()
    }
}

/// A `std::ostream` whose text we can read. Before torch 2.13, printing to `std::cerr` is the
/// only way in which an artifact says why a call failed.
pub(crate) struct CapturedStream {
    cxx: &'static Cxx,
    buffer: Box<Object>,
    stream: Box<Object>,
}

/// `std::ios::in | std::ios::out`
const READ_AND_WRITE: c_int = 8 | 16;

impl CapturedStream {
    pub(crate) fn new(cxx: &'static Cxx) -> Self {
        let (buffer, stream) = (Object::new(), Object::new());
        // SAFETY: each object has room, and stays at its address until it is destroyed.
        unsafe {
            (cxx.construct_stringbuf)(buffer.address(), READ_AND_WRITE);
            (cxx.construct_ostream)(stream.address(), buffer.address());
        }
        Self { cxx, buffer, stream }
    }

    pub(crate) fn address(&self) -> *mut c_void {
        self.stream.address()
    }

    /// What has been written since the last call.
    pub(crate) fn take_text(&self) -> String {
        let mut text = Vec::new();
        let mut piece = [0; 256];
        let (buffer, read_streambuf) = (self.buffer.address(), self.cxx.read_streambuf);
        // SAFETY: the buffer is constructed, and `piece` has room for what is asked.
        let read =
            |piece: &mut [u8; 256]| unsafe { read_streambuf(buffer, piece.as_mut_ptr(), 256) };
        while let count @ 1.. = read(&mut piece) {
            text.extend_from_slice(&piece[..count as usize]);
        }
        if !text.is_empty() {
            // Reading frees nothing, so start afresh.
            // SAFETY: the stream only holds the address, where a buffer is constructed again.
            unsafe {
                (self.cxx.destroy_stringbuf)(buffer);
                (self.cxx.construct_stringbuf)(buffer, READ_AND_WRITE);
            }
        }
        String::from_utf8_lossy(&text).into_owned()
    }
}

impl Drop for CapturedStream {
    fn drop(&mut self) {
        // SAFETY: both are constructed, and are not used again.
        unsafe {
            (self.cxx.destroy_ostream)(self.stream.address());
            (self.cxx.destroy_stringbuf)(self.buffer.address());
        }
    }
}
