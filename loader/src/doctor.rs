//! Checks and measures this machine, with no artifact.

use std::error::Error;
use std::fs;
use std::io::{self, BufReader, Seek, Write};
use std::time::Instant;

use aotload_abi::checks::{self, CHECKS, Isa, Verdict};
use aotload_abi::{Account, DType, Gpu, GpuError, GpuFacts, GpuProblem, Tensor, Uploader};
use rustix::fs::{Advice, fadvise};

use crate::{ByteSize, Device, available_host_memory, cache_folder, check};

/// Larger than the caches of a GPU or a disk.
const SAMPLE_BYTES: usize = 256 << 20;
const CHUNK_BYTES: usize = 4 << 20;

/// What was found, or what is wrong.
pub type Finding = Result<String, Box<dyn Error>>;

/// Gives `tell` each subject's finding, as it is made. With no `device`, a GPU is optional.
pub fn examine(device: Option<Device>, tell: &mut dyn FnMut(&str, Finding)) {
    tell("machine", machine());
    let plain = [("AVX2", Isa::avx2()), ("AVX-512", Isa::avx512())];
    for (name, isa) in plain.into_iter().filter_map(|(name, isa)| Some((name, isa?))) {
        tell(name, cpu_kernels(isa));
        let extended = isa.with_dot_products();
        let extensions = [(extended.has_vnni(), " VNNI"), (extended.has_bf16(), " bf16")];
        let added = String::from_iter(extensions.iter().filter(|it| it.0).map(|it| it.1));
        if !added.is_empty() {
            tell(&format!("{name}{added}"), cpu_kernels(extended));
        }
    }
    tell("storage", storage());
    match (device, device.is_none().then(|| GpuFacts::of(0))) {
        (Some(Device::Cpu), _) => {}
        (
            _,
            Some(Err(GpuError::NoGpu(
                why @ (GpuProblem::NoDriver(_) | GpuProblem::NoSuchDevice { .. }),
            ))),
        ) => {
            tell("GPU", Ok(format!("not checked: {why}")));
        }
        (Some(Device::Cuda(index)), _) => examine_gpu(index, tell),
        (None, _) => examine_gpu(0, tell),
    }
}

fn machine() -> Finding {
    let (cpus, release) =
        (fs::read_to_string("/proc/cpuinfo")?, fs::read_to_string("/proc/sys/kernel/osrelease")?);
    let name = cpus.lines().find_map(|it| it.strip_prefix("model name")?.split_once(": "));
    let (name, count) = (name.map_or("unknown", |it| it.1), std::thread::available_parallelism()?);
    let memory = ByteSize(available_host_memory().ok_or("the available memory cannot be read")?);
    Ok(format!("{name}, {count} CPUs, {memory} available, Linux {}", release.trim()))
}

fn judged(verdict: Verdict) -> Finding {
    verdict?.map_or(Ok("right".into()), |how| Err(how.into()))
}

fn cpu_kernels(isa: Isa) -> Finding {
    for check in &CHECKS {
        judged(check.on_cpu(isa)).map_err(|how| format!("{}: {how}", check.name))?;
    }
    Ok("all kernels are right".into())
}

fn rate(bytes: usize, started: Instant) -> String {
    format!("{:.1} GB/s", bytes as f64 / started.elapsed().as_secs_f64() / 1e9)
}

/// No two chunks are alike, so that a misplaced one is noticed, and no disk can fold them.
fn fill(chunk: &mut [u8], number: usize) {
    let mut state = number as u64 + 1;
    for word in chunk.as_chunks_mut::<8>().0 {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        *word = state.to_le_bytes();
    }
}

fn storage() -> Finding {
    let folder = cache_folder().unwrap_or_else(std::env::temp_dir);
    let measure = || -> io::Result<String> {
        fs::create_dir_all(&folder)?;
        let (mut file, mut chunk) = (tempfile::tempfile_in(&folder)?, vec![0; CHUNK_BYTES]);
        for number in 0..SAMPLE_BYTES / CHUNK_BYTES {
            fill(&mut chunk, number);
            file.write_all(&chunk)?;
        }
        file.sync_all().and(file.rewind())?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        let started = Instant::now();
        io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, file), &mut io::sink())?;
        Ok(rate(SAMPLE_BYTES, started))
    };
    let rate = measure().map_err(|error| format!("{}: {error}", folder.display()))?;
    Ok(format!("one reader gets {rate} in {}", folder.display()))
}

fn examine_gpu(index: usize, tell: &mut dyn FnMut(&str, Finding)) {
    let plain = match Gpu::open(index) {
        Ok(gpu) => gpu,
        Err(error) => return tell("GPU", Err(error.into())),
    };
    tell("GPU", card(&plain));
    tell("bus", bus(&plain));
    tell("GPU memory", memory(&plain));
    let gpu = match Gpu::open_with_cublas(index, &check::site_packages()) {
        Ok(gpu) => gpu,
        Err(error) => return tell("cuBLAS", Err(error.into())),
    };
    tell("cuBLAS", Ok(gpu.cublas_version().unwrap_or_default()));
    CHECKS.iter().for_each(|check| tell(check.name, judged(check.on_gpu(&gpu))));
    tell("graph", judged(checks::graph(&gpu)));
}

fn card(gpu: &Gpu) -> Finding {
    let GpuFacts { name, architecture, cuda_version, .. } = gpu.facts();
    let [free, total] = <[usize; 2]>::from(gpu.memory()?).map(|it| ByteSize(it as u64));
    Ok(format!("{name}, sm_{architecture}, CUDA {cuda_version}, {free} of {total} free"))
}

/// Through pinned slots, as a load streams its weights.
fn bus(gpu: &Gpu) -> Finding {
    let (target, chunks) = (gpu.allocate(SAMPLE_BYTES)?, SAMPLE_BYTES / CHUNK_BYTES);
    let mut uploader = Uploader::new(&gpu.pool.stream, CHUNK_BYTES)?;
    // The timed pass sends the slots as they are, so that filling them does not count.
    let mut send = |fills: bool| {
        let started = Instant::now();
        for number in 0..chunks {
            let slot = uploader.next_slot()?;
            fills.then(|| fill(slot, number));
            uploader.send(0..CHUNK_BYTES, &target, number * CHUNK_BYTES)?;
        }
        gpu.finish().map(|()| rate(SAMPLE_BYTES, started))
    };
    let (rate, mut sent, mut found) = (send(false)?, vec![0; CHUNK_BYTES], vec![0; CHUNK_BYTES]);
    send(true)?;
    for number in 0..chunks {
        fill(&mut sent, number);
        let from = (target.start().addr() + number * CHUNK_BYTES) as u64;
        // SAFETY: that chunk lies in the target.
        unsafe { gpu.stream().download(&mut found, from) }.and(gpu.finish())?;
        if found != sent {
            return Err(format!("chunk {number} came back changed").into());
        }
    }
    Ok(format!("{rate} to the GPU, pinned by {}", gpu.pinned_by().join(" and ")))
}

fn memory(gpu: &Gpu) -> Finding {
    const COPIES: usize = 8;
    let (sizes, strides, account) = ([SAMPLE_BYTES / 2][..].into(), [1][..].into(), Account::NONE);
    let source = Tensor::allocate_in(Some(&gpu.pool), DType::U8, sizes, strides, account)?;
    let target = source.copy_dense(account)?;
    gpu.finish()?;
    let started = Instant::now();
    // SAFETY: both are this function's own.
    (0..COPIES).try_for_each(|_| unsafe { target.copy_from(&source, account) })?;
    gpu.finish()?;
    let rate = rate(COPIES * SAMPLE_BYTES, started);
    drop((source, target));
    gpu.trim()?;
    Ok(format!("{rate} read and written in a copy"))
}
