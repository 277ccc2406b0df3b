//! The choice of instructions, which is made at run time.

use std::env;

use once_cell::race::OnceBox;

use super::{Avx2, Avx512, Portable, Simd};
use crate::Error;

/// The environment variable that holds the kernels to an older instruction set.
const LIMIT: &str = "AOTLOAD_MAX_ISA";

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    pub(crate) level: Level,
    /// `vdpbf16ps`
    pub(crate) bf16: Support,
    /// `vpdpbusd`
    pub(crate) vnni: Support,
    /// Whether other work on vectors takes the place of multiplying, as with Intel's AVX-512.
    pub(crate) has_two_vector_ports: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    Portable,
    Avx2(Avx2),
    Avx512(Avx512),
}

/// Of a dot-product instruction, at the level's width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Support {
    Absent,
    Present,
    /// Plain Rust stands in for it.
    Modelled,
}

impl Support {
    fn when(is_present: bool) -> Self {
        if is_present { Self::Present } else { Self::Absent }
    }
}

/// Only AMD has SSE4a.
pub(crate) fn is_amd() -> bool {
    is_x86_feature_detected!("sse4a")
}

impl Isa {
    /// The fastest one that `AOTLOAD_MAX_ISA` allows.
    pub fn best() -> Result<Self, Error> {
        // It has no lock, which a fork could leave taken.
        static BEST: OnceBox<Result<Isa, String>> = OnceBox::new();
        let detect = || {
            let limit = env::var_os(LIMIT).unwrap_or_default().to_string_lossy().to_lowercase();
            let widest = Isa::avx512().or_else(Isa::avx2);
            let allowed = match limit.as_str() {
                "" => widest.map(Isa::with_dot_products),
                "avx512" => widest,
                "avx2" => Isa::avx2(),
                _ => return Err(limit),
            };
            Ok(allowed.unwrap_or(Isa::portable()))
        };
        BEST.get_or_init(|| Box::new(detect())).clone().map_err(Error::UnknownIsa)
    }

    fn of(level: Level) -> Self {
        let has_two_vector_ports = match level {
            // So that any CPU can test what follows from it.
            Level::Portable => true,
            Level::Avx2(_) => false,
            Level::Avx512(_) => !is_amd(),
        };
        Self { level, bf16: Support::Absent, vnni: Support::Absent, has_two_vector_ports }
    }

    /// Plain Rust, which needs no extension.
    pub fn portable() -> Self {
        Self::of(Level::Portable)
    }

    /// AVX2 with FMA and F16C.
    pub fn avx2() -> Option<Self> {
        Avx2::detect().map(Level::Avx2).map(Self::of)
    }

    /// AVX-512 F and BW.
    pub fn avx512() -> Option<Self> {
        Avx512::detect().map(Level::Avx512).map(Self::of)
    }

    /// Adds the dot-product instructions that this CPU has at the same width.
    pub fn with_dot_products(self) -> Self {
        let (bf16, vnni) = match self.level {
            Level::Portable => (false, false),
            Level::Avx2(_) => (false, is_x86_feature_detected!("avxvnni")),
            // On Intel, the bf16 instruction is no faster than two FMAs.
            Level::Avx512(_) => (
                is_x86_feature_detected!("avx512bf16") && is_amd(),
                is_x86_feature_detected!("avx512vnni"),
            ),
        };
        Self { bf16: Support::when(bf16), vnni: Support::when(vnni), ..self }
    }

    /// Adds slow models of the dot-product instructions, so that any CPU can test their kernels.
    pub fn with_modelled_dot_products(self) -> Self {
        Self {
            bf16: Support::Modelled,
            vnni: Support::Modelled,
            has_two_vector_ports: true,
            ..self
        }
    }

    /// Whether bf16 is multiplied in pairs.
    pub fn has_bf16(self) -> bool {
        self.bf16 != Support::Absent
    }

    /// Whether bytes are multiplied in fours.
    pub fn has_vnni(self) -> bool {
        self.vnni != Support::Absent
    }

    /// The `f32`s in a vector.
    #[inline(always)]
    pub fn lanes(self) -> usize {
        match self.level {
            Level::Portable => Portable::LANES,
            Level::Avx2(_) => Avx2::LANES,
            Level::Avx512(_) => Avx512::LANES,
        }
    }
}
