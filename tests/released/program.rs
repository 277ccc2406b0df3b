//! A program written against release 6802ef4. It names all that was public, and is never edited.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::{ControlFlow, RangeInclusive};
use std::path::PathBuf;
use std::time::Duration;

use aotload::*;

const DEMO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/demo/stories.pt2");
const ARTIFACTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/artifacts");

/// Compiles only if the type has each field, with that type.
macro_rules! has_fields {
    ($($type:ty { $($field:ident: $kind:ty),* })*) => {
        $($(const _: fn(&$type) -> &$kind = |it| &it.$field;)*)*
    };
}

has_fields! {
    Inspection {
        packaging: Packaging, models: Vec<String>, model: Option<String>, torch_versions: String,
        device: Device, gpu_architectures: Vec<u32>, instruction_extensions: Vec<String>,
        weight_layout: WeightLayout, weight_bytes: u64, inflated_bytes: u64,
        metadata: BTreeMap<String, String>, has_input_checks: bool, backend: Backend,
        unsupported_imports: Vec<String>, libtorch: Option<PathBuf>, problems: Vec<Error>
    }
    Survey {
        constants: Vec<Constant>, input_names: Vec<String>, output_names: Vec<String>,
        inputs: Vec<Input>, plan: Result<MemoryPlan, Error>
    }
    MemoryPlan {
        mapped_bytes: u64, paged_bytes: u64, resident_bytes: u64, offloaded_bytes: u64,
        reserve_bytes: u64
    }
    LoadReport {
        backend: Backend, libtorch: Option<PathBuf>, device: Device, threads: usize,
        checks_inputs: bool, weight_bytes: u64, inflated_bytes: u64, misaligned_weight_bytes: u64,
        paged_bytes: u64, gpu: Option<GpuReport>, duration: Duration, steps: Vec<StepTime>,
        memory: MemoryPeaks
    }
    GpuReport {
        name: String, cuda_version: String, cublas_version: Option<String>,
        free_memory_change_bytes: u64, resident_bytes: u64, offloaded_bytes: u64,
        reserve_bytes: u64, upload: UploadReport
    }
    UploadReport {
        mode: LoadMode, bytes: u64, duration: Duration, readers: usize, chunk_bytes: u64,
        pinned_bytes: u64
    }
    Shortfall {
        device: Device, weight_bytes: u64, reserve_bytes: u64, movable_bytes: u64, free_bytes: u64,
        total_bytes: u64, budget_bytes: Option<u64>, missing_bytes: u64
    }
    StepTime { name: &'static str, duration: Duration }
    MemoryPeaks { host_bytes: u64, host_private_bytes: u64, device_bytes: u64 }
    WorkingMemory { held_bytes: u64, peak_bytes: u64, live_tensors: usize }
    Progress { done_bytes: u64, total_bytes: u64 }
}

const fn is_shared<T: Send + Sync + std::fmt::Debug>() {}
const fn is_sent<T: Send + std::fmt::Debug>() {}
const _: [(); 4] =
    [is_shared::<Error>(), is_shared::<Tensor>(), is_shared::<LoadOptions>(), is_sent::<Model>()];

fn advice(kind: &ErrorKind) -> String {
    use ErrorKind::*;
    match kind {
        Io(cause) | NoDirectReads(cause) => cause.kind().to_string(),
        NotAnArtifact(text)
        | Damaged(text)
        | Unsupported(text)
        | UnsupportedCall(text)
        | OverLimit(text)
        | LibraryMissing(text)
        | WrongWeights(text)
        | Link(text)
        | CubinRejected(text)
        | InvalidInput(text)
        | GpuPoisoned(text)
        | Execution(text) => text.clone(),
        NoGpu(
            GpuProblem::NoDriver(text)
            | GpuProblem::DriverTooOld(text)
            | GpuProblem::NoCublas(text),
        ) => text.clone(),
        NoGpu(GpuProblem::NoSuchDevice { index, count }) => format!("{index} of {count}"),
        ModelNotChosen(names)
        | InstructionsMissing(names)
        | UnsupportedImports(names)
        | UnknownImports(names)
        | ConstantsMissing(names)
        | CubinsMissing(names) => names.join(" "),
        NoRoomToInflate { needed_bytes, reason, .. } => format!("{needed_bytes} {reason}"),
        NoLibtorch { versions, needed_for, reason, .. } => {
            format!("{versions} {needed_for:?} {reason}")
        }
        OperatorRefused { name, reason, .. } => format!("{name} {reason}"),
        NoRoomToPin { needed_bytes, available_bytes, .. } => {
            format!("{needed_bytes} {available_bytes}")
        }
        OutOfMemory { asked_bytes, held_bytes, free_device_bytes, .. } => {
            format!("{asked_bytes} {held_bytes} {free_device_bytes:?}")
        }
        WrongDevice(device) => device.to_string(),
        DoesNotFit(shortfall) => ByteSize(shortfall.missing_bytes).to_string(),
        WeightsAbsent | Cancelled | FileChanged => "no more to say".into(),
        other => other.to_string(),
    }
}

fn load(options: &LoadOptions, path: &str) -> Result<Model, Error> {
    // SAFETY: it is a fixture, and gets the inputs that it was exported for.
    unsafe { options.load(path) }
}

#[test]
fn it_loads_and_runs() -> Result<(), Error> {
    let monitor = MemoryMonitor::start();
    let options = LoadOptions::new()
        .model("model")
        .backend(Backend::Native)
        .device(Device::Cpu)
        .threads(2)
        .check_inputs(true)
        .allow_size_one(true)
        .defer_weights(false)
        .libtorch("/absent")
        .load_mode(LoadMode::Mmap)
        .chunk_bytes(0)
        .readers(0)
        .device_memory(1 << 30)
        .reserve(0)
        .offload(false)
        .on_progress(|_: Progress| ControlFlow::Continue(()));
    let mut model = load(&options, DEMO)?;
    model.read_ahead();
    let inputs =
        [Tensor::from_slice(&[1, 3], &[0i32, 48, 79])?, Tensor::from_slice(&[3], &[0i32, 1, 2])?];
    let logits: Tensor = model.run(&inputs)?.remove(0);
    assert_eq!(
        (logits.shape(), logits.device(), logits.is_none()),
        (&[1, 3, 768][..], Device::Cpu, false)
    );
    assert_eq!(logits.to_host()?.select(1, 2)?.to_f32_vec()?.len(), 768);
    assert_eq!(logits.to_bytes()?.len(), 3 * 768 * logits.dtype().size());

    let shape: &[RangeInclusive<usize>] = model.inputs()[0].shape();
    assert_eq!((model.inputs()[0].dtype(), shape), (DType::I32, &[1..=1, 2..=256][..]));
    assert_eq!((model.input_names().len(), model.output_names().len()), (2, 1));
    assert!(model.call_spec().0.contains("tuple") && model.metadata()["AOTI_DEVICE_KEY"] == "cpu");
    assert_eq!(model.cuda_stream(), None::<*mut c_void>);
    assert!(model.working_memory().held_bytes > 0 && monitor.peaks().host_bytes > 0);
    assert_eq!((model.report().threads, model.report().backend.to_string()), (2, "native".into()));

    let error = model.run(&inputs[..1]).unwrap_err();
    assert_eq!((advice(error.kind()), error.help()), ("takes 2 inputs, not 1".into(), None));
    Ok(())
}

#[test]
fn it_reads_and_replaces_constants() -> Result<(), Error> {
    let weights = format!("{ARTIFACTS}/2.16-blob.weights.safetensors");
    let mut model =
        load(&LoadOptions::new().weights(&weights), &format!("{ARTIFACTS}/2.16-blob.pt2"))?;
    let cache: &Constant = model.constants().iter().find(|it| it.name() == "k_cache").unwrap();
    assert_eq!((cache.dtype(), cache.shape(), cache.bytes()), (f32::DTYPE, &[3, 9][..], 108));
    let kinds = [
        cache.is_parameter(),
        cache.is_token_embedding(),
        cache.is_lookup_table(),
        cache.is_kv_cache(),
    ];
    assert_eq!(kinds, [false, false, false, true]);

    model.write_constants(&[("k_cache", &Tensor::from_bytes(DType::F32, &[3, 9], &[0; 108])?)])?;
    let mut values = vec![2f32; 27];
    let (data, shape, strides) = (values.as_mut_ptr().cast(), vec![3, 9], vec![9, 1]);
    let parts = RawParts { data, device: Device::Cpu, dtype: DType::F32, shape, strides };
    // SAFETY: the elements lie in the vector, which only this thread can reach, through the tensor.
    unsafe {
        let shared = model.borrow_tensor(&parts, values)?;
        assert_eq!(shared.raw_parts().data, data);
        model.share_constants(&[("k_cache", &shared)])?;
    }
    assert_eq!(model.read_constant("k_cache")?.to_vec::<f32>()?, [2.0; 27]);
    model.replace_weights(&[weights])
}

#[test]
fn it_describes_an_artifact() -> Result<(), Error> {
    let found = LoadOptions::default().inspect(DEMO)?;
    assert_eq!((found.packaging, found.problems.len()), (Packaging::Archive, 0));
    // SAFETY: it is a fixture.
    assert!(unsafe { LoadOptions::new().survey(DEMO) }?.plan?.mapped_bytes > 0);
    let attachments = LoadOptions::new().attachments(format!("{ARTIFACTS}/2.16-format-1.pt2"))?;
    assert!(attachments.contains_key("tokenizer.json"));
    assert!(load(&LoadOptions::new().operator_library("/absent.so"), "/absent.pt2").is_err());

    use DType::*;
    let types = [
        U8, I8, I16, I32, I64, F16, F32, F64, Complex64, Complex128, Bool, Bf16, F8E5M2, F8E4M3,
        U16, U32, U64,
    ];
    assert_eq!(types.map(DType::size), [1, 1, 2, 4, 8, 2, 4, 8, 8, 16, 1, 2, 1, 1, 2, 4, 8]);
    assert_eq!(
        ("cuda:1".parse::<Device>()?, Bf16.to_string()),
        (Device::Cuda(1), "bfloat16".into())
    );
    let layouts =
        [WeightLayout::Linked, WeightLayout::Appended, WeightLayout::Blob, WeightLayout::Absent];
    let others = (
        Packaging::Library,
        Packaging::Folder,
        LoadMode::Read,
        LoadMode::Direct,
        Backend::Libtorch,
    );
    assert_eq!(
        format!("{layouts:?} {others:?}"),
        "[Linked, Appended, Blob, Absent] (Library, Folder, Read, Direct, Libtorch)"
    );
    Ok(())
}
