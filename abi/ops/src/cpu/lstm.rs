//! One direction of one layer of an LSTM.

use aotload_tensor::{DType, Error, Number, Tensor};

use super::matmul::addmm;
use super::{Context, elementwise, mismatch, reshape};

pub struct Layer<'a> {
    /// For the input and for the hidden state, each with the rows of the gates i, f, g and o.
    pub weights: [&'a Tensor; 2],
    pub biases: Option<[&'a Tensor; 2]>,
    pub is_reversed: bool,
}

/// `input` is `[step, batch, feature]`. It gives each step's hidden state, the last one, and the last cell state.
pub fn lstm(
    cx: Context,
    input: &Tensor,
    layer: &Layer,
    [first_hidden, first_cell]: [&Tensor; 2],
) -> Result<[Tensor; 3], Error> {
    let [input_weights, hidden_weights] = layer.weights;
    let (&[steps, batch, features], &[_, width], 2) =
        (input.sizes(), hidden_weights.sizes(), input_weights.sizes().len())
    else {
        return Err(mismatch(&[input, hidden_weights]));
    };
    if [first_hidden.numel(), first_cell.numel()] != [batch * width; 2]
        || hidden_weights.sizes()[0] != 4 * width
    {
        return Err(mismatch(&[input, hidden_weights, first_hidden, first_cell]));
    }
    let bias =
        layer.biases.map(|[one, other]| elementwise::add(cx, one, other, 1.0)).transpose()?;
    let rows = reshape(cx, input, &[steps * batch, features])?;
    let from_input =
        addmm(cx, [&rows, &input_weights.permute([1, 0])], 1.0, bias.as_ref().map(|it| (1.0, it)))?;
    let output = Tensor::zeros(input.dtype(), &[steps, batch, width], cx.account)?;
    let mut hidden = reshape(cx, first_hidden, &[batch, width])?;
    let mut cell =
        Tensor::zeros(DType::F64, first_cell.sizes(), cx.account)?.filled(first_cell.numbers()?)?;
    for step in (0..steps).map(|at| if layer.is_reversed { steps - 1 - at } else { at }) {
        let addend = from_input.narrow(0, step * batch, batch)?;
        let gates =
            addmm(cx, [&hidden, &hidden_weights.permute([1, 0])], 1.0, Some((1.0, &addend)))?;
        let (gates, cells) = (gates.elements()?, cell.elements_mut()?);
        let advance = |at: usize| {
            let [admit, keep, new, emit] = [0, 1, 2, 3]
                .map(|gate| gates.get((at / width * 4 + gate) * width + at % width).float());
            let state = sigmoid(keep) * cells.get(at).float() + sigmoid(admit) * new.tanh();
            cells.set(at, Number::Float(state));
            Number::Float(sigmoid(emit) * state.tanh())
        };
        hidden = Tensor::zeros(input.dtype(), &[batch, width], cx.account)?
            .filled((0..batch * width).map(advance))?;
        // SAFETY: the output is new.
        unsafe { output.select(0, step)?.copy_from(&hidden, cx.account) }?;
    }
    let last_cell = cell.to_dtype(first_cell.dtype(), cx.account)?;
    Ok([output, reshape(cx, &hidden, first_hidden.sizes())?, last_cell])
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}
