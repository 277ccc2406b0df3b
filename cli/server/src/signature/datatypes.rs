//! The protocol's names for element types.

use aotload::DType;

/// BF16 is Triton's addition.
pub const TYPES: [(&str, DType); 13] = [
    ("BOOL", DType::Bool),
    ("UINT8", DType::U8),
    ("UINT16", DType::U16),
    ("UINT32", DType::U32),
    ("UINT64", DType::U64),
    ("INT8", DType::I8),
    ("INT16", DType::I16),
    ("INT32", DType::I32),
    ("INT64", DType::I64),
    ("FP16", DType::F16),
    ("BF16", DType::Bf16),
    ("FP32", DType::F32),
    ("FP64", DType::F64),
];

pub fn type_called(name: &str) -> Result<DType, String> {
    let listed = || format!("the datatype must be one of {}", TYPES.map(|it| it.0).join(", "));
    TYPES.iter().find(|it| it.0 == name).map(|it| it.1).ok_or_else(listed)
}

pub fn name_of(dtype: DType) -> Result<&'static str, String> {
    let lacking = || format!("the protocol has no datatype for {dtype}");
    TYPES.iter().find(|it| it.1 == dtype).map(|it| it.0).ok_or_else(lacking)
}
