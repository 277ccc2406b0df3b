//! Memory at this moment, where the library gives only peaks. Nothing else here uses `aotload-abi`.

use aotload_abi::DeviceWatch;
pub use aotload_abi::ProcessMemory;

/// What the ledger has on all GPUs.
pub fn device_bytes() -> u64 {
    // A watch starts from what is held.
    DeviceWatch::start().peak()
}
