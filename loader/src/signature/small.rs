//! Calls with a size below those that the compiler took for granted.

use aotload_abi::{Argument, Container, Dims, Effects, Finding};
use memchr::memmem;

use super::Signature;
use super::verdict::remember;
use crate::open::Elf;
use crate::{ErrorKind, Tensor};

const STRAYS: &str = ", for which its code reaches outside a tensor or crashes";
const LACKS_EXTREME: &str = ", for which it would take the maximum or minimum of nothing";

/// Whether a kernel's name, which lists its operators, has one with no result for no elements.
pub(super) fn seeks_extremes(elf: &Elf) -> bool {
    const OPERATORS: [&str; 8] =
        ["amax", "amin", "aminmax", "argmax", "argmin", "max", "min", "vector"];
    let names = elf.code().into_iter().flat_map(|code| {
        memmem::find_iter(code, b"_fused_").filter_map(|at| code[at..].split(|&it| it == 0).next())
    });
    let mut words = names.flat_map(|name| name.split(|&it| it == b'_'));
    words.any(|word| OPERATORS.iter().any(|it| it.as_bytes() == word))
}

impl Signature {
    /// Code that is sound for a small size stays so when the other sizes grow.
    pub(super) fn try_small_sizes(
        &self,
        container: &mut Container,
        arguments: &[Argument],
        given: &[Tensor],
    ) -> Result<(), ErrorKind> {
        let Some(small) = self.dynamic.iter().find(|it| it.size(given) < it.least_compiled())
        else {
            return Ok(());
        };
        let sizes = self.sizes_of(given);
        let is_within = |known: &Dims| {
            self.dynamic.iter().zip(known.iter().zip(&sizes)).all(|(it, (&known, &size))| {
                size == known || (it.least_compiled()..size).contains(&known)
            })
        };
        let known = self.proofs.small.iter().find_map(|(_, (known, fault))| {
            (*known == sizes || fault.is_none() && is_within(known)).then_some(*fault)
        });
        let fault = match known {
            Some(fault) => fault,
            None => {
                let fault = match self.try_out(container, arguments, given, true)? {
                    Finding::Fails => return Ok(()),
                    Finding::Unknown(reason) => {
                        let size = small.size(given);
                        return self
                            .cannot_tell(format!("whether size {size} works, and {reason}"));
                    }
                    Finding::Strays => Some(STRAYS),
                    Finding::Sound(effects) if self.lacks_extreme(effects, given) => {
                        Some(LACKS_EXTREME)
                    }
                    Finding::Sound(_) => {
                        self.takes_next_row(container, arguments, given)?.then_some(STRAYS)
                    }
                };
                remember(&self.proofs.small, (sizes, fault));
                fault
            }
        };
        let wanted = &self.inputs[small.input];
        fault.map_or(Ok(()), |it| Err(self.refusal(&wanted.to_string(), small.input, given, it)))
    }

    /// torch refuses the maximum of nothing, and compiled code gives what its search starts from.
    fn lacks_extreme(&self, effects: Effects, given: &[Tensor]) -> bool {
        let mut emptiness = given.iter().map(|it| it.0.numel() == 0);
        self.seeks_extremes
            && effects.gives_elements
            && emptiness.clone().any(|it| it)
            && (effects.gives_extremes || emptiness.all(|it| it))
    }

    /// With one column, `x[0, 1]` lands in the next row, where no fence is. With no columns all rows
    /// start at one address, from which only the first and the last column are one step or less.
    fn takes_next_row(
        &self,
        container: &mut Container,
        arguments: &[Argument],
        given: &[Tensor],
    ) -> Result<bool, ErrorKind> {
        let (mut emptied, mut reach, mut has_rows) = (given.to_vec(), vec![0; given.len()], false);
        for it in self.dynamic.iter().filter(|it| it.size(given) == 1) {
            let (strides, shape) = (&arguments[it.input].strides, given[it.input].shape());
            has_rows |=
                strides.iter().zip(shape).any(|(&step, &len)| len > 1 && step >= strides[it.at]);
            reach[it.input] = strides[it.at].max(reach[it.input]);
            emptied[it.input] = Tensor(emptied[it.input].0.narrow(it.at, 0, 0)?);
        }
        match self.arguments(&emptied) {
            Ok(arguments) if has_rows => Ok(container.reaches_beyond(&arguments, &reach)?),
            _ => Ok(false),
        }
    }
}
