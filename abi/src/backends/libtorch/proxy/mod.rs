//! The proxy executor: calls the operators that have no C entry through libtorch's dispatcher.

mod plan;
mod registry;
mod schema;

use std::ffi::c_char;
use std::{ptr, slice};

use libloading::os::unix::Library;
use plan::{Output, Plan, Slot};

use super::shim::{Shim, check, get};
use crate::backend::Handle;
use crate::host::profile;
use crate::nodes::{self, ProxyNodes, mismatch};
use crate::system::{Name, function};
use crate::{Error, System};

/// torch 2.10, whose encoding of the stack we use.
const ENCODING: u64 = 2 << 56 | 10 << 48;

pub(super) struct Proxy {
    plans: Vec<Plan>,
    /// The entry before torch 2.10 ignores the last argument.
    dispatch: unsafe extern "C" fn(*const c_char, *const c_char, *mut u64, u64) -> i32,
    rich: Option<Rich>,
    /// Older versions print the reason for a failure themselves.
    last_error: Option<extern "C" fn() -> *const c_char>,
}

/// The lists and strings that came with torch 2.10.
struct Rich {
    new_list: unsafe extern "C" fn(usize, *mut u64) -> i32,
    push: unsafe extern "C" fn(u64, u64) -> i32,
    len: unsafe extern "C" fn(u64, *mut usize) -> i32,
    item: unsafe extern "C" fn(u64, usize, *mut u64) -> i32,
    delete_list: unsafe extern "C" fn(u64) -> i32,
    new_string: unsafe extern "C" fn(*const u8, usize, *mut u64) -> i32,
}

impl Rich {
    fn find(library: &Library) -> Result<Self, Error> {
        // SAFETY: these are the types in torch's `stable/c/shim.h`, and it is never unloaded.
        unsafe {
            Ok(Self {
                new_list: function(library, "torch_new_list_reserve_size")?,
                push: function(library, "torch_list_push_back")?,
                len: function(library, "torch_list_size")?,
                item: function(library, "torch_list_get_item")?,
                delete_list: function(library, "torch_delete_list")?,
                new_string: function(library, "torch_new_string_handle")?,
            })
        }
    }
}

/// What the artifact has passed and a call has not used yet.
struct Passed<'a> {
    ints: slice::Iter<'a, i64>,
    tensors: slice::Iter<'a, Handle>,
}

impl Proxy {
    pub fn new(library: &Library, nodes: &ProxyNodes) -> Result<Self, Error> {
        let rich = Rich::find(library).ok();
        let entry =
            if rich.is_some() { "torch_call_dispatcher" } else { "aoti_torch_call_dispatcher" };
        // SAFETY: that is its type in torch's headers, and it is never unloaded.
        let dispatch = unsafe { function(library, entry) }.map_err(|_| {
            let first = nodes.operators().next().unwrap_or_default();
            Error::Operator(
                first.into(),
                "needs a C dispatcher entry, which came with torch 2.7".into(),
            )
        })?;
        let plan = |node: &nodes::Node| {
            let refuse = |reason: String| Error::Operator(node.target.clone(), reason);
            let schema = registry::schema_of(library, &node.target)?;
            let schema = schema
                .ok_or_else(|| refuse("is in neither libtorch nor an operator library".into()))?;
            plan::plan(node, &schema, rich.is_some()).map_err(refuse)
        };
        // SAFETY: as above.
        let last_error = unsafe { function(library, "torch_exception_get_what_without_backtrace") };
        let plans = nodes.iter().map(plan).collect::<Result<_, _>>()?;
        Ok(Self { plans, dispatch, rich, last_error: last_error.ok() })
    }

    /// # Safety
    /// The handles must be live.
    pub unsafe fn call(
        &self,
        shim: &Shim,
        node: i32,
        ints: &[i64],
        tensors: &[Handle],
    ) -> Result<(), Error> {
        let plan =
            usize::try_from(node).ok().and_then(|at| self.plans.get(at)).ok_or_else(mismatch)?;
        let _span = profile::operator(&plan.target, Vec::new);
        let passed = &mut Passed { ints: ints.iter(), tensors: tensors.iter() };
        // SAFETY: the caller's promise. The stack has a word of the right kind for each of the
        // schema's parameters, which the call takes, and room for the results.
        unsafe {
            let words = plan.slots.iter().map(|slot| self.word(shim, slot, passed));
            let mut stack: Vec<u64> = words.collect::<Result<_, _>>()?;
            stack.resize(stack.len().max(plan.outputs.len()), 0);
            let status = (self.dispatch)(
                plan.name.as_ptr(),
                plan.overload.as_ptr(),
                stack.as_mut_ptr(),
                ENCODING,
            );
            if status != 0 {
                let reason = self.last_error.map(|get| Name(get()).text());
                let reason = reason.map_or(String::new(), |it| format!(": {}", it.trim()));
                return check(status, &format!("run {}{reason}", plan.target));
            }
            for (output, word) in plan.outputs.iter().zip(stack) {
                self.deliver(shim, output, word, passed)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The handles must be live.
    unsafe fn word(&self, shim: &Shim, slot: &Slot, passed: &mut Passed) -> Result<u64, Error> {
        let (rich, mut word) = (|| self.rich.as_ref().ok_or_else(mismatch), 0);
        // SAFETY: the caller's promise, and each call gets what its header asks for.
        unsafe {
            match slot {
                Slot::Word(fixed) => word = *fixed,
                Slot::Int => word = passed.ints.next().ok_or_else(mismatch)?.cast_unsigned(),
                // The dispatcher takes the handle, and the artifact keeps its own.
                Slot::Tensor => {
                    let own = *passed.tensors.next().ok_or_else(mismatch)?;
                    word = get(shim.assign_tensors_out, own)?.expose_provenance() as u64;
                }
                Slot::Text(text) => {
                    check(
                        (rich()?.new_string)(text.as_ptr(), text.len(), &mut word),
                        "make a string",
                    )?;
                }
                Slot::List(items) => {
                    check((rich()?.new_list)(items.len(), &mut word), "make a list")?;
                    for item in items {
                        check((rich()?.push)(word, self.word(shim, item, passed)?), "fill a list")?;
                    }
                }
                Slot::Present(value) => {
                    let value = self.word(shim, value, passed)?;
                    let cell = (System::get()?.cxx.operator_new)(size_of::<u64>()).cast::<u64>();
                    cell.write(value);
                    word = cell.expose_provenance() as u64;
                }
            }
        }
        Ok(word)
    }

    /// Moves a result into the handles that the artifact has passed for it.
    ///
    /// # Safety
    /// The word must be such a result, and the handles must be live.
    unsafe fn deliver(
        &self,
        shim: &Shim,
        output: &Output,
        word: u64,
        passed: &mut Passed,
    ) -> Result<(), Error> {
        let pointer: Handle = ptr::with_exposed_provenance_mut(word as usize);
        // SAFETY: the caller's promise. What the dispatcher gives is ours to delete.
        unsafe {
            match *output {
                Output::OptionalTensor { is_wanted: false } if word == 0 => Ok(()),
                Output::Number => Ok(()),
                Output::Tensor => {
                    let status =
                        passed.tensors.next().map(|&target| (shim.assign_tensors)(pointer, target));
                    (shim.delete_tensor_object)(pointer);
                    check(status.ok_or_else(mismatch)?, "assign a result")
                }
                Output::OptionalTensor { is_wanted } => {
                    let handle = *pointer.cast::<u64>().as_ref().ok_or_else(mismatch)?;
                    (System::get()?.cxx.operator_delete)(pointer);
                    if is_wanted {
                        return self.deliver(shim, &Output::Tensor, handle, passed);
                    }
                    let unwanted = ptr::with_exposed_provenance_mut(handle as usize);
                    check((shim.delete_tensor_object)(unwanted), "delete a result")
                }
                Output::Tensors => {
                    let (rich, mut len, mut item) =
                        (self.rich.as_ref().ok_or_else(mismatch)?, 0, 0);
                    check((rich.len)(word, &mut len), "read a list")?;
                    for at in 0..len {
                        check((rich.item)(word, at, &mut item), "read a list")?;
                        self.deliver(shim, &Output::Tensor, item, passed)?;
                    }
                    check((rich.delete_list)(word), "delete a list")
                }
            }
        }
    }
}
