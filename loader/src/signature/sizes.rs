//! The dynamic sizes of a call, and whether they agree with each other.

use std::ops::RangeInclusive;

use super::Input;
use super::expression::is_symbol;
use super::source::Hints;
use crate::Tensor;

/// A dimension whose size may vary.
pub(super) struct Dynamic {
    pub input: usize,
    pub at: usize,
    pub range: RangeInclusive<usize>,
    pub tie: Tie,
}

/// What the export demands of a size, beyond its range.
pub(super) enum Tie {
    /// It is the start of its range, give or take a multiple of this.
    Steps(usize),
    /// It equals one of the dynamic sizes with these indices.
    OneOf(Vec<usize>),
    /// It may have to equal any of them, or none.
    AnyOf(Vec<usize>),
    /// It may be a multiple, or follow from others.
    Unknown,
}

pub(super) enum Agreement<'a> {
    Sure,
    /// This one should have had the size that the text gives.
    Broken(&'a Dynamic, String),
    /// This one may have to equal the other.
    MayBeTied(&'a Dynamic, &'a Dynamic),
    MayBeDerived(&'a Dynamic),
}

impl Dynamic {
    pub fn all_of(inputs: &[Input], hints: &[Hints], has_asserts: bool) -> Vec<Self> {
        let mut all = Vec::new();
        for (input, record) in inputs.iter().enumerate() {
            let ranges = record.shape().iter().cloned().enumerate();
            let varying = ranges.filter(|(_, range)| range.start() != range.end());
            all.extend(varying.map(|(at, range)| Self { input, at, range, tie: Tie::Unknown }));
        }
        for index in 0..all.len() {
            all[index].tie = all[index].find_tie(&all, hints, has_asserts);
        }
        all
    }

    fn find_tie(&self, all: &[Self], hints: &[Hints], has_asserts: bool) -> Tie {
        let those = |is_one: &dyn Fn(&Self) -> bool| {
            Vec::from_iter((0..all.len()).filter(|&index| is_one(&all[index])))
        };
        let asserted = |it: &Self| hints[it.input].sizes.get(it.at);
        let step = |it: &Self| hints[it.input].steps.as_ref()?.get(&it.at).copied();
        // An export takes each symbol to be 2 or more, so any sum or multiple starts higher.
        let is_plain = *self.range.start() <= 2;
        match (asserted(self), step(self)) {
            (_, Some(step)) => step.map_or(Tie::Unknown, Tie::Steps),
            (Some(size), _) => {
                match those(&|it| asserted(it) == Some(size) && step(it).is_some()).first() {
                    Some(&source) => Tie::OneOf(vec![source]),
                    None if is_symbol(size) && all.len() == 1 => Tie::Steps(1),
                    None => Tie::Unknown,
                }
            }
            _ if hints[self.input].steps.is_none() && is_plain => {
                Tie::AnyOf(those(&|it| it.range == self.range))
            }
            _ if hints[self.input].steps.is_none() || has_asserts => Tie::Unknown,
            _ => {
                let sources = those(&|it| it.range == self.range && step(it).is_some());
                let is_sole = those(&|it| step(it).is_some()).len() == 1;
                let is_bounded = *self.range.end() < i64::MAX as usize;
                match !sources.is_empty() && (is_plain || is_sole || is_bounded) {
                    true => Tie::OneOf(sources),
                    false => Tie::Unknown,
                }
            }
        }
    }

    pub fn size(&self, given: &[Tensor]) -> usize {
        given[self.input].shape()[self.at]
    }

    /// The least size for which the compiler has vouched.
    pub fn least_compiled(&self) -> usize {
        (*self.range.start()).max(2)
    }
}

/// The inputs must have their ranks.
pub(super) fn agreement<'a>(all: &'a [Dynamic], given: &[Tensor]) -> Agreement<'a> {
    let mut verdict = Agreement::Sure;
    for dynamic in all {
        let (size, start) = (dynamic.size(given), *dynamic.range.start());
        let size_of = |&index: &usize| all[index].size(given);
        match &dynamic.tie {
            Tie::Steps(step) => match (size % step + step - start % step) % step {
                0 => {}
                extra => {
                    let nearest = size.checked_sub(extra).unwrap_or(size + step - extra);
                    return Agreement::Broken(dynamic, nearest.to_string());
                }
            },
            Tie::OneOf(sources) if sources.iter().all(|it| size_of(it) != size) => {
                let sizes = Vec::from_iter(sources.iter().map(|it| size_of(it).to_string()));
                return Agreement::Broken(dynamic, sizes.join(" or "));
            }
            Tie::OneOf(others) | Tie::AnyOf(others) => {
                if let (Agreement::Sure, Some(&other)) =
                    (&verdict, others.iter().find(|it| size_of(it) != size))
                {
                    verdict = Agreement::MayBeTied(dynamic, &all[other]);
                }
            }
            Tie::Unknown => verdict = Agreement::MayBeDerived(dynamic),
        }
    }
    verdict
}
