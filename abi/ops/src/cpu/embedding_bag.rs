//! Sums, means and maxima over bags of a table's rows.

use aotload_tensor::{DType, Error, Number, Tensor, wrap};

use super::elementwise::promoted;
use super::{Context, mismatch};

const SUM: i64 = 0;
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
    /// Whether this is the operator that has no backward pass.
    pub is_forward_only: bool,
}

/// After the results come what a backward pass needs: each index's bag, each bag's size, and the
/// row of each maximum. Where torch leaves those empty or zero, so does this.
pub fn reduce(cx: Context, table: &Tensor, bags: &Bags, mode: i64) -> Result<[Tensor; 4], Error> {
    let refusal = || mismatch(&[table, bags.indices, bags.starts]);
    let (&[rows, width], &[row_step, col_step]) = (table.sizes(), table.strides()) else {
        return Err(refusal());
    };
    let factors = bags.factors.map(Tensor::numbers).transpose()?;
    let factors = factors.into_iter().flatten().map(Number::float).chain(std::iter::repeat(1.0));
    let entries = Vec::from_iter(bags.indices.numbers()?.map(Number::int).zip(factors));
    let mut bounds = Vec::from_iter(bags.starts.numbers()?.map(|start| start.int() as usize));
    let start_count = bounds.len();
    let is_torchs_fast_sum = mode == SUM
        && bags.padding < 0
        && (table.dtype() != DType::F64 && col_step == 1)
        && bags.factors.is_none_or(|it| it.strides() == [1]);
    // Its other code lets the last bag run to the last index, wherever the caller has ended it.
    if bags.has_end && !is_torchs_fast_sum {
        bounds.pop();
    }
    bounds.extend((!bags.has_end || !is_torchs_fast_sum).then_some(entries.len()));
    let bag_count = bounds.len().saturating_sub(1);
    let integers = |sizes: &[usize]| {
        Tensor::zeros(promoted(bags.indices.dtype(), bags.starts.dtype()), sizes, cx.account)
    };
    let mut counts =
        integers(&[if mode == SUM && bags.is_forward_only { start_count } else { bag_count }])?;
    let mut largest = integers(&[if mode == MAXIMUM { bag_count } else { 0 }, width])?;
    let (count_cells, largest_cells) = (counts.elements_mut()?, largest.elements_mut()?);
    let mut output = Tensor::zeros(table.dtype(), &[bag_count, width], cx.account)?;
    let (values, cells, mut totals) = (table.elements()?, output.elements_mut()?, vec![0.0; width]);
    for (bag, bounds) in bounds.windows(2).enumerate() {
        let mut count = 0;
        totals.fill(0.0);
        let members = entries.get(bounds[0]..bounds[1]).ok_or_else(refusal)?;
        for &(index, factor) in members.iter().filter(|(index, _)| *index != bags.padding) {
            let start = wrap(index, rows, "index")? * row_step;
            for (col, total) in totals.iter_mut().enumerate() {
                let value = values.get(start + col * col_step).float() * factor;
                if mode != MAXIMUM {
                    *total += value;
                } else if count == 0 || value > *total {
                    *total = value;
                    largest_cells.set(bag * width + col, Number::Int(index));
                }
            }
            count += 1;
        }
        if mode != SUM {
            count_cells.set(bag, Number::Int(count.into()));
        }
        let divisor = if mode == MEAN { f64::from(count.max(1)) } else { 1.0 };
        for (at, total) in (bag * width..).zip(&totals) {
            cells.set(at, Number::Float(total / divisor));
        }
    }
    let bag_of = |at: usize| {
        Number::Int(bounds[..bag_count].partition_point(|&start| start <= at) as i64 - 1)
    };
    let owners = integers(&[if is_torchs_fast_sum { 0 } else { entries.len() }])?
        .filled((0..).map(bag_of))?;
    let largest = if mode == MAXIMUM { largest } else { counts.copy_dense(cx.account)? };
    Ok([output, owners, counts, largest])
}
