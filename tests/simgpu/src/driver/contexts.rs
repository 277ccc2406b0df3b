//! Devices and their primary contexts.

use std::ffi::c_char;

use super::{Out, export};
use crate::state::*;

/// About what a context takes on a real card.
pub const CONTEXT_BYTES: usize = 400 << 20;
pub const MOST_SHARED_BYTES: u32 = 227 << 10;
const FIRST_CONTEXT: Handle = 0x1000;

export! {
    cuDriverGetVersion(version: Out<i32>) = call |state| {
        let (major, minor) = state.settings.driver;
        version.set(1000 * major + 10 * minor)
    };

    cuInit(flags: u32) = call |state| {
        state.require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        state.initialized = !state.devices.is_empty();
        if state.initialized { Ok(()) } else { Err(NO_DEVICE) }
    };

    cuDeviceGetCount(count: Out<i32>) = call |state| {
        state.device(0)?;
        count.set(state.devices.len() as i32)
    };

    cuDeviceGet(device: Out<i32>, ordinal: i32) = call |state| {
        state.device(ordinal)?;
        device.set(ordinal)
    };

    cuDeviceGetName(name: *mut c_char, len: i32, device: i32) = call |state| {
        let device = state.device(device)? as u32;
        let format = c"Simulated GPU %u (no real hardware)";
        // SAFETY: the caller has room for `len` bytes.
        unsafe { libc::snprintf(name, len.max(0) as usize, format.as_ptr(), device) };
        Ok(())
    };

    cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) = call |state| {
        state.device(device)?;
        value.set(match attribute {
            11 => i32::MAX,                                    // MAX_PITCH
            36 | 37 => 1000,                                   // MEMORY_CLOCK_RATE and BUS_WIDTH
            41 => 1,                                           // UNIFIED_ADDRESSING
            75 => state.settings.architecture as i32 / 10,     // COMPUTE_CAPABILITY_MAJOR
            76 => state.settings.architecture as i32 % 10,     // COMPUTE_CAPABILITY_MINOR
            97 => MOST_SHARED_BYTES as i32,                    // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            _ => return state.violation(INVALID_VALUE, format!("{attribute} is not simulated")),
        })
    };

    cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) = call |state| {
        let device = state.device(device)?;
        state.devices[device].poison.map_or(Ok(()), Err)?;
        if state.devices[device].users == 0 {
            state.charge(device, CONTEXT_BYTES)?;
        }
        state.devices[device].users += 1;
        context.set(FIRST_CONTEXT + device)
    };

    cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, is_active: Out<i32>) = call |state| {
        let device = state.device(device)?;
        flags.set(0)?;
        is_active.set((state.devices[device].users > 0).into())
    };

    /// A real driver frees what the context still owns. That would hide a leak, so it stays live.
    cuDevicePrimaryCtxRelease_v2(device: i32) = completing_call |state| {
        let index = state.device(device)?;
        state.require(state.devices[index].users > 0, INVALID_CONTEXT, "it was not retained")?;
        let device = &mut state.devices[index];
        device.users -= 1;
        if device.users > 0 {
            return Ok(());
        }
        device.used_bytes -= CONTEXT_BYTES;
        let (is_poisoned, left) = (device.poison.is_some(), state.live(|owner| owner == index));
        let problem = format!("the context ends while it owns {left:?}");
        state.require(is_poisoned || left.is_empty(), INVALID_CONTEXT, &problem)
    };

    cuCtxPushCurrent_v2(context: Handle) = call |state| {
        let device = context.wrapping_sub(FIRST_CONTEXT);
        let is_live = state.devices.get(device).is_some_and(|device| device.users > 0);
        state.require(is_live, INVALID_CONTEXT, "the context is not live")?;
        CONTEXTS.with_borrow_mut(|contexts| contexts.push(device));
        Ok(())
    };

    cuCtxPopCurrent_v2(context: Option<&mut Handle>) = completing_call |state| {
        let Some(device) = CONTEXTS.with_borrow_mut(Vec::pop) else {
            return state.violation(INVALID_CONTEXT, "no context is current on this thread");
        };
        if let Some(context) = context {
            *context = FIRST_CONTEXT + device;
        }
        Ok(())
    };

    cuCtxSynchronize() = completing_call |state| {
        state.forbid_in_any_capture()?;
        let device = state.current()?;
        let own = state.streams.iter().filter(|(_, stream)| stream.device == device);
        Vec::from_iter(own.map(|(&key, _)| key)).into_iter().try_for_each(|it| state.synchronize(it))
    };

    cuCtxGetDevice(device: Out<i32>) = call |state| device.set(state.current()? as i32);
}
