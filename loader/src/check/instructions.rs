//! Which instructions an artifact uses. It was built with `-march=native`, and does not say what
//! that meant, so its code is decoded.

use std::arch::x86_64::__cpuid_count;

use aotload_abi::{ForkDelay, Int4Packing};
use iced_x86::{Code, CpuidFeature as Feature, Decoder, DecoderOptions, Instruction};

use crate::ErrorKind;
use crate::open::{Artifact, Elf};

macro_rules! extensions {
    ($($feature:ident $name:tt)*; $($other:ident $other_name:literal $present:expr,)*) => {
        /// What a compiler may use and a CPU may lack: each one's name, and whether this one has it.
        fn extension(feature: Feature) -> Option<(&'static str, bool)> {
            Some(match feature {
                $(Feature::$feature => ($name, is_x86_feature_detected!($name)),)*
                $(Feature::$other => ($other_name, $present),)*
                _ => return None,
            })
        }
    };
}

extensions! {
    SSE3 "sse3" SSSE3 "ssse3" SSE4_1 "sse4.1" SSE4_2 "sse4.2" SSE4A "sse4a" POPCNT "popcnt"
    LZCNT "lzcnt" BMI1 "bmi1" BMI2 "bmi2" MOVBE "movbe" TBM "tbm" ADX "adx" GFNI "gfni"
    AVX "avx" AVX2 "avx2" FMA "fma" F16C "f16c" AVX_VNNI "avxvnni" AVX_IFMA "avxifma"
    AVX_VNNI_INT8 "avxvnniint8" AVX_VNNI_INT16 "avxvnniint16" AVX_NE_CONVERT "avxneconvert"
    AVX512F "avx512f" AVX512CD "avx512cd" AVX512BW "avx512bw" AVX512DQ "avx512dq"
    AVX512VL "avx512vl" AVX512ER "avx512er" AVX512PF "avx512pf" AVX512_IFMA "avx512ifma"
    AVX512_VBMI "avx512vbmi" AVX512_VBMI2 "avx512vbmi2" AVX512_VNNI "avx512vnni"
    AVX512_BITALG "avx512bitalg" AVX512_VPOPCNTDQ "avx512vpopcntdq" AVX512_BF16 "avx512bf16"
    AVX512_FP16 "avx512fp16" AVX512_VP2INTERSECT "avx512vp2intersect";
    XOP "xop" cpuid(AMD_FEATURES, 0)[1] >> 11 & 1 == 1,
    FMA4 "fma4" cpuid(AMD_FEATURES, 0)[1] >> 16 & 1 == 1,
    AMX_TILE "amx-tile" may_use_tiles(),
    AMX_BF16 "amx-bf16" cpuid(7, 0)[2] >> 22 & 1 == 1,
    AMX_INT8 "amx-int8" cpuid(7, 0)[2] >> 25 & 1 == 1,
    AMX_FP16 "amx-fp16" cpuid(7, 1)[0] >> 21 & 1 == 1,
}

const AMD_FEATURES: u32 = 0x8000_0001;

/// `eax`, `ecx` and `edx`.
fn cpuid(leaf: u32, subleaf: u32) -> [u32; 3] {
    // SAFETY: every x86-64 processor has the instruction.
    #[allow(unused_unsafe, reason = "it is safe from Rust 1.94")]
    let found = unsafe { __cpuid_count(leaf, subleaf) };
    [found.eax, found.ecx, found.edx]
}

/// Linux makes a process ask for AMX, which torch does when it starts.
fn may_use_tiles() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: it takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

/// The extensions that are used, and whether this CPU has each.
pub(crate) struct Instructions(Vec<(&'static str, bool)>);

impl Instructions {
    pub fn of(elf: &Elf) -> Self {
        // The decoder makes its tables once, under a lock.
        let _delay = ForkDelay::begin();
        let (mut is_used, mut instruction) =
            (vec![false; Code::values().len()], Instruction::new());
        for section in &elf.instructions {
            let mut decoder = Decoder::new(64, section, DecoderOptions::NONE);
            while decoder.can_decode() {
                decoder.decode_out(&mut instruction);
                is_used[instruction.code() as usize] = true;
            }
        }
        // A CPU without BMI1 runs this one as the older instruction that it extends.
        let is_harmless = |code: &Code| code.mnemonic() == iced_x86::Mnemonic::Tzcnt;
        let codes = Code::values().filter(|code| is_used[*code as usize] && !is_harmless(code));
        let mut features = Vec::from_iter(codes.flat_map(|code| code.cpuid_features()).copied());
        features.sort();
        features.dedup();
        let mut used = Vec::from_iter(features.into_iter().filter_map(extension));
        used.sort_unstable();
        Self(used)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|(name, _)| *name)
    }

    pub fn check(&self) -> Result<(), ErrorKind> {
        let missing = Vec::from_iter(self.0.iter().filter(|it| !it.1).map(|it| it.0.into()));
        if missing.is_empty() { Ok(()) } else { Err(ErrorKind::InstructionsMissing(missing)) }
    }

    /// torch packs for the vectors that it computes with, and compiles for the same.
    pub fn int4_packing(&self, artifact: &Artifact) -> Int4Packing {
        let mut sleef = artifact.elf.imports().filter_map(|it| it.name.strip_prefix("Sleef_"));
        let is_wide = |name: &str| {
            name.split('_').next().is_some_and(|it| it.ends_with("f16") || it.ends_with("d8"))
        };
        let stated = || artifact.metadata.get("AOTI_CPU_ISA").map(|isa| isa.contains("AVX512"));
        match sleef.next().map(is_wide).or_else(stated) {
            Some(true) => Int4Packing::Avx512,
            None if self.names().any(|name| name == "avx512f") => Int4Packing::Avx512,
            _ => Int4Packing::Avx2,
        }
    }
}
