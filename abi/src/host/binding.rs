//! Which function an artifact gets for each of its imports.

use super::{Host, Supplier, openmp, sleef, table};

/// The part of torch's C interface that stays ours under libtorch.
const ALWAYS_OURS: [&str; 3] = [
    "aoti_torch_check",
    "aoti_torch_create_tensor_from_blob",
    "aoti_torch_create_tensor_from_blob_v2",
];
const PROXY: &str = "aoti_torch_proxy_executor_call_function";

/// The CUDA calls that mean something in a survey, which has no driver.
const SURVEYED_CUDA: [&str; 5] =
    ["cudaMalloc", "cudaMemcpy", "cudaFree", "cudaGetDevice", "cudaGetErrorString"];

impl Host {
    /// Whether the native backend has the function called `symbol`.
    pub fn supplies(symbol: &str) -> bool {
        native(symbol).is_some()
    }

    /// Whether `symbol` is a part of OpenMP that our team does not have.
    pub fn needs_libgomp_for(symbol: &str) -> bool {
        openmp::is_openmp(symbol) && openmp::find(symbol).is_none()
    }

    /// The address that the artifact must get for `symbol`, or `None` to leave it to the dynamic
    /// linker. `is_torchs` says that the system's libraries will not have it.
    pub fn binding(&self, symbol: &str, is_torchs: bool) -> Option<usize> {
        let function = match &self.settings.supplier {
            _ if symbol == "_ZSt4cerr" => Some(self.stderr.address().cast_const().cast()),
            Supplier::Native => {
                native(symbol).or(openmp::find(symbol).filter(|_| !self.settings.needs_libgomp))
            }
            Supplier::Survey { .. } if is_cuda(symbol) && !SURVEYED_CUDA.contains(&symbol) => {
                Some(table::code::<0> as *const ())
            }
            Supplier::Survey { .. } => {
                native(symbol).or(is_torchs.then_some(table::code::<1> as *const ()))
            }
            Supplier::Libtorch(_) if symbol == PROXY => Some(super::failure::proxy as *const ()),
            Supplier::Libtorch(libtorch) => {
                let is_ours = !symbol.starts_with("aoti_torch_") || ALWAYS_OURS.contains(&symbol);
                // Its own copy of libgomp may have another name, and two teams would fight.
                let is_openmp = openmp::is_openmp(symbol);
                let theirs = || libtorch.symbol(symbol).filter(|_| is_torchs || is_openmp);
                table::find(symbol).filter(|_| is_ours).or_else(theirs)
            }
        };
        function.map(<*const ()>::expose_provenance)
    }
}

fn native(symbol: &str) -> Option<*const ()> {
    table::find(symbol).or_else(|| sleef::find(symbol))
}

fn is_cuda(symbol: &str) -> bool {
    let rest = symbol.strip_prefix("cuda").or(symbol.strip_prefix("cu"));
    rest.is_some_and(|rest| rest.starts_with(char::is_uppercase))
}
