//! Small cases for each kernel, whose results are compared with those of plain Rust on the CPU.

mod cases;

use aotload_cuda::Gpu;
use aotload_cuda::kernels::KernelFile;
pub use aotload_kernels::Isa;
use aotload_kernels::Serial;
use aotload_tensor::{Account, DType, Error, Number, Tensor};
use cases::Target;

use crate::{cpu, cuda};

pub struct Check {
    pub name: &'static str,
    /// `None` if a GPU leaves it to cuBLAS.
    pub kernels: Option<KernelFile>,
    case: fn(Target, DType) -> Result<Vec<Tensor>, Error>,
}

pub const CHECKS: [Check; 8] = [
    Check { name: "matmuls", kernels: None, case: cases::matmuls },
    Check { name: "copies", kernels: Some(KernelFile::Copy), case: cases::copies },
    Check { name: "attention", kernels: Some(KernelFile::Attention), case: cases::attention },
    Check { name: "paged attention", kernels: Some(KernelFile::Attention), case: cases::paged },
    Check {
        name: "convolutions",
        kernels: Some(KernelFile::Convolution),
        case: cases::convolutions,
    },
    Check {
        name: "torch's int8 and int4",
        kernels: Some(KernelFile::Quantized),
        case: cases::torchs,
    },
    Check {
        name: "format 2's int8 and int4",
        kernels: Some(KernelFile::Quantized),
        case: cases::panels,
    },
    Check {
        name: "layers with a state",
        kernels: Some(KernelFile::Recurrent),
        case: cases::recurrent,
    },
];

/// The largest difference that rounding explains, as a share of the largest value.
const TOLERANCES: [(DType, f64); 3] = [(DType::F32, 2e-4), (DType::F16, 4e-3), (DType::Bf16, 3e-2)];

/// `None` if the results agree, and otherwise how they differ.
pub type Verdict = Result<Option<String>, Error>;

fn on_cpu(isa: Isa) -> Target<'static> {
    Target::Cpu(cpu::Context { threads: &Serial, account: Account::NONE, isa: Some(isa) })
}

impl Check {
    pub fn on_cpu(&self, isa: Isa) -> Verdict {
        self.on(on_cpu(isa))
    }

    pub fn on_gpu(&self, gpu: &Gpu) -> Verdict {
        // With small tiles, small cases take the paths of large ones.
        self.on(Target::Gpu(cuda::Context { gpu, account: Account::NONE, tile_bytes: 64 << 10 }))
    }

    fn on(&self, target: Target) -> Verdict {
        for (dtype, tolerance) in TOLERANCES {
            let expected = (self.case)(on_cpu(Isa::portable()), dtype)?;
            for (at, (found, expected)) in
                (self.case)(target, dtype)?.iter().zip(&expected).enumerate()
            {
                if let Some(how) = difference(found, expected, tolerance)? {
                    return Ok(Some(format!("case {} in {dtype} gives {how}", at + 1)));
                }
            }
        }
        Ok(None)
    }
}

/// Captures a product and a copy, and launches them as a graph. The GPU must have cuBLAS.
pub fn graph(gpu: &Gpu) -> Verdict {
    let cx = cuda::Context::new(gpu, Account::NONE);
    let (x, account) = (Target::Gpu(cx).noise(DType::F32, &[24, 24])?, cx.account);
    let (product, output) =
        (cx.allocate(DType::F32, &[24, 24])?, cx.allocate(DType::F32, &[24, 24])?);
    // SAFETY: the tensors are this function's own, and they outlive the graph's launch.
    unsafe {
        let work = || {
            cuda::matmul(cx, &product, [&x, &x], 1.0, None)?;
            output.copy_from(&product.permute([1, 0]), account).map(|()| Vec::new())
        };
        work()?;
        let (expected, graph) = (output.on_host(account)?, gpu.capture(work)?);
        [&product, &output].iter().try_for_each(|it| it.fill(Number::Int(0), account))?;
        graph.launch()?;
        difference(&output, &expected, TOLERANCES[0].1)
    }
}

fn difference(found: &Tensor, expected: &Tensor, tolerance: f64) -> Verdict {
    let expected = Vec::from_iter(expected.numbers()?.map(Number::float));
    let most = tolerance * expected.iter().fold(0.0, |most, it| it.abs().max(most));
    let found = found.on_host(Account::NONE)?;
    let mut pairs = found.numbers()?.map(Number::float).zip(expected);
    let wrong = pairs.find(|(found, expected)| found.is_nan() || (found - expected).abs() > most);
    Ok(wrong.map(|(found, expected)| format!("{found:.4} where {expected:.4} is right")))
}
