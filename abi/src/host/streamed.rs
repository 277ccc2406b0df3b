//! Gives the CPU's operators their weights out of the model's store.

use aotload_ops::WeightStore;
use aotload_ops::cpu::{Context, decoder};
use aotload_tensor::Storage;

use super::{with_current, with_host};
use crate::{Tensor, TensorError};

/// With more rows, most experts are needed anyway.
const MOST_FORESEEN_ROWS: usize = 64;

/// The matrices that have one output for each expert, in the order of a call. Only speed depends on
/// whether they are the routers.
#[derive(Default)]
pub(crate) struct Routers {
    all: Vec<Tensor>,
    /// How many this call has used.
    used: usize,
    has_foreseen: bool,
}

impl Routers {
    pub fn begin_call(&mut self) {
        self.used = 0;
    }

    fn note(&mut self, weights: &Tensor) {
        if self.used == self.all.len() {
            self.all.push(weights.clone());
        }
        (self.used, self.has_foreseen) = (self.used + 1, false);
    }

    /// Once for each layer.
    fn take_next(&mut self) -> Option<Tensor> {
        self.all
            .get(self.used)
            .filter(|_| !std::mem::replace(&mut self.has_foreseen, true))
            .cloned()
    }
}

/// [`decoder::linear`]
pub(super) fn linear(
    cx: Context,
    input: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    outputs: usize,
) -> Result<Tensor, TensorError> {
    if with_store(|store| store?.expert_count()) == Some(outputs) {
        with_current(|host| host.routers.borrow_mut().note(weights));
    }
    with_weight([weights], |[it]| decoder::linear(cx, input, it, bias, outputs))
}

/// [`decoder::expert_linear`]. One layer changes its input little, so the next layer's router is
/// tried on this one's. Storage then has work while the cores are at the attention between them.
pub(super) fn expert_linear(
    cx: Context,
    [input, weights, chosen]: [&Tensor; 3],
    outputs: usize,
) -> Result<Tensor, TensorError> {
    with_store(|mut store| {
        if let Some(store) = store.as_mut().filter(|_| chosen.numel() <= MOST_FORESEEN_ROWS)
            && let Some(count) = store.expert_count()
            && let Some(router) =
                with_current(|host| host.routers.borrow_mut().take_next()).flatten()
            && let Ok(scores) =
                decoder::linear(cx, input, &router, None, count).and_then(|it| it.to_f32())
        {
            let best = |expert| {
                scores.iter().skip(expert).step_by(count).copied().fold(f32::MIN, f32::max)
            };
            let mut ranked = Vec::from_iter((0..count).map(|expert| (best(expert), expert)));
            ranked.sort_unstable_by(|one, other| other.0.total_cmp(&one.0));
            store.foresee(ranked.into_iter().map(|it| it.1).collect());
        }
        decoder::expert_linear(cx, input, weights, chosen, outputs, store)
    })
}

/// With the current model's store, if it has one.
pub(super) fn with_store<T>(work: impl FnOnce(Option<&mut dyn WeightStore>) -> T) -> T {
    with_host(|host| {
        let mut held = host.and_then(|host| host.store.try_borrow_mut().ok());
        work(held.as_mut().and_then(|it| Some(&mut **it.as_mut()? as &mut dyn WeightStore)))
    })
}

/// Runs an operator whose result views no operand. The last operand that the store has is replaced
/// by a view of the store's buffer, which has the same alignment, so the bits are the same.
pub(super) fn with_weight<T, const N: usize>(
    operands: [&Tensor; N],
    mut operator: impl FnMut([&Tensor; N]) -> Result<T, TensorError>,
) -> Result<T, TensorError> {
    with_store(|store| {
        let is_stored = |it: &&Tensor| {
            store.as_ref().zip(it.bytes().ok()).is_some_and(|(store, it)| store.has(it))
        };
        let Some((at, store)) = operands.iter().rposition(is_stored).zip(store) else {
            return operator(operands);
        };
        let (weight, mut result) = (operands[at], None);
        store.read(&[weight.bytes()?], &mut |arrived| {
            let (bytes, mut operands) = (arrived[0].1, operands);
            // SAFETY: the operator only reads it, and keeps no view of it.
            let storage = unsafe { Storage::borrow(None, bytes.as_ptr().cast_mut(), bytes.len()) };
            let (sizes, strides) = (weight.sizes().into(), weight.strides().into());
            let view = Tensor::over(storage, weight.dtype(), sizes, strides, 0);
            operands[at] = &view;
            operator(operands).map(|it| result = Some(it))
        })?;
        result.ok_or_else(|| TensorError::Invalid("the store gave no weight".into()))
    })
}
