//! Whether a call can be checked, and the trials of those that the artifact cannot vouch for.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aotload_abi::{Argument, Container, Dims, Finding};

use super::Signature;
use super::sizes::{Agreement, Dynamic, Tie, agreement};
use crate::{ErrorKind, Tensor};

/// Beyond these, a trial is repeated.
const MOST_PROOFS: usize = 256;

/// What a model's trials have shown so far. It takes no lock, which a fork could leave taken.
#[derive(Default)]
pub(super) struct Proofs {
    /// The dynamic sizes of calls with a small one, and what was wrong with the call, if anything.
    pub small: boxcar::Vec<(Dims, Option<&'static str>)>,
    /// Calls that have passed the artifact's asserts: their sizes, and the order of their strides.
    asserted: boxcar::Vec<(Dims, Vec<Dims>)>,
    /// Then a call that an assert stops has done no harm.
    writes_nothing: AtomicBool,
    /// Whether two dimensions of token ids are free of each other.
    takes_any_batch: OnceLock<bool>,
}

impl Signature {
    /// The one verdict on a call whose types and bounds are right: whether it may run.
    pub fn judge(
        &self,
        container: &mut Container,
        arguments: &[Argument],
        given: &[Tensor],
    ) -> Result<(), ErrorKind> {
        if !self.is_checked || given.is_empty() {
            return Ok(());
        }
        if self.inputs.is_empty() {
            return self.cannot_tell("what types and shapes it takes".into());
        }
        let key =
            |it: &Dynamic| format!("dimension {} of input {}", it.at, self.input_keys[it.input]);
        let doubt = match agreement(&self.dynamic, given) {
            Agreement::Broken(it, sizes) => {
                let wanted =
                    format!("size {sizes} in dimension {}, to fit the other sizes,", it.at);
                return Err(self.refusal(&wanted, it.input, given, ""));
            }
            Agreement::Sure => None,
            Agreement::MayBeTied(..) if self.are_tokens(container, given)? => None,
            Agreement::MayBeTied(one, other) => {
                Some(format!("whether {} must equal {}", key(one), key(other)))
            }
            Agreement::MayBeDerived(it) => {
                Some(format!("whether {} must be a multiple, or fit another size", key(it)))
            }
        };
        let order = || {
            let at = (0..given.len()).find(|&at| self.has_unknown_order(at, &given[at]))?;
            Some(format!("in which order the dimensions of input {} must lie", self.input_keys[at]))
        };
        match doubt.or_else(order) {
            Some(_) if self.has_asserts => self.try_asserts(container, arguments, given)?,
            Some(doubt) => self.cannot_tell(doubt)?,
            None => {}
        }
        self.try_small_sizes(container, arguments, given)
    }

    pub(super) fn cannot_tell(&self, what: String) -> Result<(), ErrorKind> {
        if self.trusts_inputs {
            return Ok(());
        }
        Err(ErrorKind::InvalidInput(format!(
            "does not tell {what}, so this call cannot be checked; give --trust-inputs if the inputs are like the export's (a .pt2 of torch 2.16 or later tells the most)"
        )))
    }

    /// Matrices of one shape, such as ids and their mask, whose rows and columns may differ in
    /// number. If the export had tied those, a call with more of either would stray.
    fn are_tokens(&self, container: &mut Container, given: &[Tensor]) -> Result<bool, ErrorKind> {
        let tensors = || self.dynamic.iter().map(|it| &given[it.input]);
        let first = given[self.dynamic[0].input].shape();
        if self.has_asserts
            || !tensors().all(|it| it.shape().len() == 2 && it.shape() == first)
            || tensors().all(|it| it.dtype().is_inexact())
        {
            return Ok(false);
        }
        if let Some(&known) = self.proofs.takes_any_batch.get() {
            return Ok(known);
        }
        let mut is_sound = true;
        for longer in [0, 1] {
            let mut shapes = Vec::from_iter(given.iter().map(|it| Dims::from(it.shape())));
            for it in &self.dynamic {
                shapes[it.input][it.at] = it.least_compiled() + usize::from(it.at == longer);
            }
            let zeros = |(it, shape): (&Tensor, Dims)| {
                aotload_abi::Tensor::zeros(it.dtype(), &shape, aotload_abi::Account::NONE)
                    .map(Tensor)
            };
            let probes: Vec<_> = given.iter().zip(shapes).map(zeros).collect::<Result<_, _>>()?;
            match self.try_out(container, &self.arguments(&probes)?, &probes, true)? {
                Finding::Unknown(_) => return Ok(false),
                finding => is_sound &= matches!(finding, Finding::Sound(_)),
            }
        }
        Ok(*self.proofs.takes_any_batch.get_or_init(|| is_sound))
    }

    /// The artifact asserts an input's sizes only when it first uses it, by when it may have
    /// written to another, or to a buffer.
    fn try_asserts(
        &self,
        container: &mut Container,
        arguments: &[Argument],
        given: &[Tensor],
    ) -> Result<(), ErrorKind> {
        let Proofs { asserted, writes_nothing, .. } = &self.proofs;
        if writes_nothing.load(Relaxed) {
            return Ok(());
        }
        let sizes = self.sizes_of(given);
        let order = |it: &Argument| {
            let mut order = Dims::from_iter(0..it.strides.len());
            order.sort_by_key(|&at| std::cmp::Reverse(it.strides[at]));
            order
        };
        let orders = Vec::from_iter(arguments.iter().map(order));
        let has_derived = self.dynamic.iter().any(|it| matches!(it.tie, Tie::Unknown));
        // Sizes that differed in a call that passed are not tied.
        let keeps_ties = |known: &Dims| {
            let pairs = (0..sizes.len()).flat_map(|one| (0..one).map(move |other| (one, other)));
            pairs.into_iter().all(|(a, b)| known[a] != known[b] || sizes[a] == sizes[b])
        };
        let covers = |(known, known_orders): &(Dims, Vec<Dims>)| {
            *known_orders == orders && (*known == sizes || !has_derived && keeps_ties(known))
        };
        if !asserted.iter().any(|(_, it)| covers(it)) {
            match self.try_out(container, arguments, given, false)? {
                Finding::Sound(it) if !it.writes && !sizes.contains(&0) => {
                    writes_nothing.store(true, Relaxed)
                }
                Finding::Fails => {}
                _ => remember(asserted, (sizes, orders)),
            }
        }
        Ok(())
    }

    pub(super) fn sizes_of(&self, given: &[Tensor]) -> Dims {
        self.dynamic.iter().map(|it| it.size(given)).collect()
    }

    pub(super) fn try_out(
        &self,
        container: &mut Container,
        arguments: &[Argument],
        given: &[Tensor],
        on_both_sides: bool,
    ) -> Result<Finding, ErrorKind> {
        // SAFETY: the types and ranks have been checked.
        let finding = unsafe { container.try_out(arguments, on_both_sides) };
        finding.map_err(|error| self.explain(error, given))
    }
}

pub(super) fn remember<T>(proofs: &boxcar::Vec<T>, proof: T) {
    if proofs.count() < MOST_PROOFS {
        proofs.push(proof);
    }
}
