//! Modules, functions and launches.

use std::ffi::{CStr, c_char};
use std::ptr;

use super::contexts::MOST_SHARED_BYTES;
use super::{Out, export};
use crate::cubin::Cubin;
use crate::interpreter::{Interpreter, Launch};
use crate::ptx::{self, Fault, Program};
use crate::settings::{Bus, Kernels};
use crate::state::*;

const SHARED_SIZE_BYTES: u32 = 1;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;

/// `CUlaunchConfig`, without the attributes that follow.
#[repr(C)]
pub struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
}

type Arguments = *const *const u8;

export! {
    cuModuleLoadData(module: Out<Handle>, image: *const u8) = call |state| {
        let device = state.current()?;
        state.require(!image.is_null(), INVALID_VALUE, "the image is null")?;
        // SAFETY: the caller passes a whole image.
        let cubin = unsafe { Cubin::read(image) }.ok_or(INVALID_IMAGE)?;
        if !cubin.runs_on(state.settings.architecture) {
            return Err(NO_BINARY_FOR_GPU);
        }
        if cubin.ptx.is_some() && !state.settings.has_compiler {
            return Err(JIT_COMPILER_NOT_FOUND);
        }
        state.charge(device, cubin.len)?;
        let (handle, (launched, programs)) = (state.new_handle(), Default::default());
        let ptx = cubin.ptx.map(|text| state.settings.miscompiled(text));
        let value = Module { kernels: cubin.kernels, bytes: cubin.len, launched, ptx, programs };
        state.modules.insert(handle, Owned { device, value });
        module.set(handle)
    };

    cuModuleUnload(module: Handle) = completing_call |state| {
        let (bytes, device) = (state.own(|state| &mut state.modules, module)?.bytes, state.current()?);
        state.devices[device].used_bytes -= bytes;
        state.modules.remove(&module);
        state.functions.retain(|_, function| function.value.module != module);
        Ok(())
    };

    cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) = call |state| {
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        state.own(|state| &mut state.modules, module)?.kernels.get(&name).ok_or(NOT_FOUND)?;
        let (device, handle) = (state.current()?, state.new_handle());
        let value = Function { module, name, most_shared_bytes: 48 << 10 };
        state.functions.insert(handle, Owned { device, value });
        function.set(handle)
    };

    cuFuncGetAttribute(value: Out<i32>, attribute: u32, function: Handle) = call |state| {
        state.own(|state| &mut state.functions, function)?;
        state.require(attribute == SHARED_SIZE_BYTES, INVALID_VALUE, "that is not simulated")?;
        value.set(0)
    };

    /// An index past the last is how a caller learns the count, and so no misuse.
    cuFuncGetParamInfo(function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) = call |state| {
        let Function { module, name, .. } = state.own(|state| &mut state.functions, function)?;
        let (module, name) = (*module, name.clone());
        let sizes = &state.modules[&module].value.kernels[&name].parameters;
        let own = *sizes.get(index).ok_or(INVALID_VALUE)?;
        let aligned = |end: usize, size: usize| end.next_multiple_of(size.clamp(1, 8));
        offset.set(aligned(sizes[..index].iter().fold(0, |end, &it| aligned(end, it) + it), own))?;
        size.set(own)
    };

    cuFuncSetAttribute(function: Handle, attribute: u32, value: u32) = call |state| {
        let is_known = attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= MOST_SHARED_BYTES;
        state.require(is_known, INVALID_VALUE, "the attribute or its value is out of range")?;
        state.own(|state| &mut state.functions, function)?.most_shared_bytes = value;
        Ok(())
    };

    cuFuncSetCacheConfig(function: Handle, choice: u32) = call |state| {
        state.own(|state| &mut state.functions, function)?;
        state.require(choice < 4, INVALID_VALUE, "unknown choice")
    };

    cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_bytes: u32, stream: Handle, arguments: Arguments, extra: usize,
    ) = call |state| {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        // SAFETY: the caller passes the kernel's arguments.
        unsafe { state.launch(&Config { grid, block, shared_bytes, stream }, function, arguments, extra) }
    };

    cuLaunchKernelEx(config: Option<&Config>, function: Handle, arguments: Arguments, extra: usize) =
        // SAFETY: the caller passes the kernel's arguments.
        call |state| unsafe { state.launch(config.ok_or(INVALID_VALUE)?, function, arguments, extra) };
}

impl State {
    /// # Safety
    /// `arguments` must point to a pointer to each of the kernel's arguments.
    unsafe fn launch(
        &mut self,
        config: &Config,
        function: Handle,
        arguments: Arguments,
        extra: usize,
    ) -> Outcome {
        let Function { module, name, most_shared_bytes } =
            self.own(|state| &mut state.functions, function)?;
        let (module, name, most_shared_bytes) = (*module, name.clone(), *most_shared_bytes);
        let threads: u64 = config.block.iter().map(|&size| u64::from(size)).product();
        let mut limits = config.grid.iter().zip([i32::MAX as u32, 65_535, 65_535]);
        let is_valid = limits.all(|(size, most)| (1..=most).contains(size))
            && (1..=1024).contains(&threads)
            && config.shared_bytes <= most_shared_bytes
            && extra == 0;
        self.require(is_valid, INVALID_VALUE, "the grid, block or shared memory is out of range")?;
        let is_own = self.modules[&module].value.ptx.is_some();
        let is_allowed = is_own || self.settings.kernels != Kernels::Refused;
        self.require(is_allowed, NOT_SUPPORTED, "kernels need --kernels FILE or --kernels skip")?;

        if !self.modules[&module].value.launched.contains(&name) {
            let (device, bytes) = (self.current()?, self.settings.lazy_bytes);
            self.charge(device, bytes)?;
            let module = self.own(|state| &mut state.modules, module)?;
            module.bytes += bytes;
            module.launched.insert(name.clone());
        }

        let read = |(index, &size): (usize, &usize)| {
            let mut words = vec![0u64; size.div_ceil(8)];
            // SAFETY: the caller's promise. The module gives the count and the sizes.
            unsafe { ptr::copy(*arguments.add(index), words.as_mut_ptr().cast(), size) };
            words
        };
        let sizes = &self.modules[&module].value.kernels[&name].parameters;
        let arguments: Vec<u64> = sizes.iter().enumerate().flat_map(read).collect();
        let pointers = arguments.iter().map(|&bits| bits as usize);
        let pointers: Vec<usize> = pointers.filter(|&bits| is_address(bits)).collect();
        let uses = pointers.iter().map(|&pointer| pointer..pointer).collect();
        let memory_start = self.memory.addresses.start;
        let launch = Launch { name, grid: config.grid, threads, arguments, memory_start };
        let run = move |state: &mut Self| {
            let is_loaded = state.modules.contains_key(&module);
            state.require(
                is_loaded,
                LAUNCH_FAILED,
                "a module was unloaded with a kernel queued",
            )?;
            // Triton mostly compiles for that, and the interpreter knows where it does not. Each
            // access of aotload's own kernels is checked as it is made.
            let is_checked_later = is_own || state.settings.kernels != Kernels::Skipped;
            let are_aligned = is_checked_later || pointers.iter().all(|pointer| pointer % 16 == 0);
            state.require(are_aligned, MISALIGNED_ADDRESS, "a kernel's pointer is misaligned")?;
            state.report.kernels += 1;
            if state.settings.assert_at == Some(state.report.kernels) {
                return Err(state.settings.fault.unwrap_or(ASSERT));
            }
            if is_own { state.run_ptx(module, &launch) } else { state.interpret(&launch) }
        };
        self.enqueue(config.stream, uses, run).map(drop)
    }

    fn run_ptx(&mut self, module: Handle, launch: &Launch) -> Outcome {
        let is_copied = launch.name == "copy" && !matches!(self.settings.bus, Bus::Free);
        if self.settings.kernels == Kernels::Skipped && !is_copied {
            return Ok(());
        }
        let Module { ptx, programs, .. } = &mut self.modules.get_mut(&module).unwrap().value;
        let program = programs.entry(launch.name.clone()).or_insert_with(|| {
            let parsed = Program::parse(ptx.as_ref().unwrap(), &launch.name);
            parsed.unwrap_or_else(|statement| panic!("this PTX is not simulated: {statement}"))
        });
        match ptx::run(program, launch, &self.memory, &mut self.report) {
            Ok(()) => Ok(()),
            Err(Fault::Assert) => Err(ASSERT),
            Err(Fault::Misuse(how)) => {
                self.violation(LAUNCH_FAILED, format!("{}: {how}", launch.name))
            }
        }
    }

    fn interpret(&mut self, launch: &Launch) -> Outcome {
        let Kernels::Interpreted(kernels) = &self.settings.kernels else { return Ok(()) };
        let running = self.interpreter.take();
        let start = running.map_or_else(|| Interpreter::start(kernels, &self.memory.path()), Ok);
        match start.and_then(|it| self.interpreter.insert(it).run(launch)) {
            Ok(None) => Ok(()),
            Ok(Some(message)) => {
                eprintln!("simgpu: {} failed a device assert: {message}", launch.name);
                Err(ASSERT)
            }
            Err(error) => self.violation(LAUNCH_FAILED, format!("the interpreter failed: {error}")),
        }
    }
}

/// A cubin does not say which parameters are pointers. No size is as large as an address of this
/// process, so a host pointer is caught too.
fn is_address(bits: usize) -> bool {
    (1 << 44..1 << 47).contains(&bits)
}
