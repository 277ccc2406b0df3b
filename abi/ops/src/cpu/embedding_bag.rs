//! Sums, means and maxima over bags of a table's rows.

use aotload_tensor::{Error, Number, Tensor, wrap};

use super::{Context, mismatch};

const MEAN: i64 = 1;
const MAXIMUM: i64 = 2;

pub struct Bags<'a> {
    pub indices: &'a Tensor,
    /// Where each bag starts in the indices.
    pub starts: &'a Tensor,
    /// Whether the last of those is only the end of the bag before.
    pub has_end: bool,
    /// A factor for each index.
    pub factors: Option<&'a Tensor>,
    /// A row to leave out, or -1.
    pub padding: i64,
}

/// The results after the first serve only the backward pass, and are left empty.
pub fn reduce(cx: Context, table: &Tensor, bags: &Bags, mode: i64) -> Result<[Tensor; 4], Error> {
    let refusal = || mismatch(&[table, bags.indices, bags.starts]);
    let (&[rows, width], &[row_step, col_step]) = (table.sizes(), table.strides()) else {
        return Err(refusal());
    };
    let factors = bags.factors.map(Tensor::numbers).transpose()?;
    let factors = factors.into_iter().flatten().map(Number::float).chain(std::iter::repeat(1.0));
    let entries = Vec::from_iter(bags.indices.numbers()?.map(Number::int).zip(factors));
    let mut bounds = Vec::from_iter(bags.starts.numbers()?.map(|start| start.int() as usize));
    bounds.extend((!bags.has_end).then_some(entries.len()));
    let mut output =
        Tensor::zeros(table.dtype(), &[bounds.len().saturating_sub(1), width], cx.account)?;
    let (values, cells, mut totals) = (table.elements()?, output.elements_mut()?, vec![0.0; width]);
    for (bag, bounds) in bounds.windows(2).enumerate() {
        let mut count = 0;
        totals.fill(0.0);
        let members = entries.get(bounds[0]..bounds[1]).ok_or_else(refusal)?;
        for &(index, factor) in members.iter().filter(|(index, _)| *index != bags.padding) {
            let start = wrap(index, rows, "index")? * row_step;
            for (col, total) in totals.iter_mut().enumerate() {
                let value = values.get(start + col * col_step).float() * factor;
                *total =
                    if mode == MAXIMUM && count > 0 { value.max(*total) } else { *total + value };
            }
            count += 1;
        }
        let divisor = if mode == MEAN { f64::from(count.max(1)) } else { 1.0 };
        for (at, total) in (bag * width..).zip(&totals) {
            cells.set(at, Number::Float(total / divisor));
        }
    }
    let empty = Tensor::zeros(bags.indices.dtype(), &[0], cx.account)?;
    Ok([output, empty.clone(), empty.clone(), empty])
}
