//! `torch.linalg`, over batches of matrices, in `f64` or its complex numbers.

mod factors;

use aotload_tensor::{DType, Dims, Error, Number, Tensor, row_major, strides_in_order};
use factors::{Lu, Scalar, adjoint, real};
use faer::{Mat, Side};
use num_complex::Complex64;

use super::{Context, broadcast, mismatch};

/// Each gives the results of torch's operator, in their order.
#[derive(Clone, Copy)]
pub enum Job {
    Determinant,
    SignAndLogarithm,
    LuFactors,
    Inverse,
    /// `AX = B`, or else `XA = B`.
    Solve {
        is_left: bool,
    },
    SolveTriangular {
        is_left: bool,
        is_upper: bool,
        is_unit: bool,
    },
    Cholesky {
        is_upper: bool,
    },
    /// From that factor.
    CholeskySolve {
        is_upper: bool,
    },
    CholeskyInverse {
        is_upper: bool,
    },
    Eigh {
        is_upper: bool,
        has_vectors: bool,
    },
    Svd {
        is_full: bool,
        has_vectors: bool,
    },
    Qr {
        is_full: bool,
        has_q: bool,
    },
}

/// `right` is the other side of the equations.
pub fn run(
    cx: Context,
    job: Job,
    matrices: &Tensor,
    right: Option<&Tensor>,
) -> Result<Vec<Tensor>, Error> {
    let (dtype, refusal) = (matrices.dtype(), || mismatch(&[matrices, right.unwrap_or(matrices)]));
    let (own_batch, &[rows, cols]) = matrices.sizes().split_last_chunk().ok_or_else(refusal)?;
    let is_vector = matches!(job, Job::Solve { .. })
        && right.is_some_and(|it| {
            it.sizes().len() == 1 || it.sizes() == &matrices.sizes()[..own_batch.len() + 1]
        });
    let as_matrix =
        |it: &Tensor| if is_vector { crate::views::unsqueeze(it, -1) } else { Ok(it.clone()) };
    let sides = right.map(as_matrix).transpose()?;
    let (other_batch, &side) = sides
        .as_ref()
        .map_or(Some((&[][..], &[rows, rows])), |it| it.sizes().split_last_chunk())
        .ok_or_else(refusal)?;
    let is_left =
        !matches!(job, Job::Solve { is_left: false } | Job::SolveTriangular { is_left: false, .. });
    let may_be_oblong = matches!(job, Job::LuFactors | Job::Svd { .. } | Job::Qr { .. });
    if !(may_be_oblong || rows == cols) || side[usize::from(!is_left)] != rows {
        return Err(refusal());
    }
    let (batch, least) = (broadcast([own_batch, other_batch]), rows.min(cols));
    let new = |dtype, batch: &[usize], own: &[usize], is_by_columns: bool| {
        let sizes = Dims::from_iter(batch.iter().chain(own).copied());
        let mut order = Dims::from_iter(0..sizes.len());
        if let ([.., row, col], true) = (&mut order[..], is_by_columns) {
            std::mem::swap(row, col);
        }
        Tensor::allocate(
            dtype,
            sizes.clone(),
            strides_in_order(&sizes, order.into_iter())?,
            cx.account,
        )
    };
    let matrix = |own: [usize; 2]| new(dtype, &batch, &own, true);
    let list = |dtype, own: &[usize]| new(dtype, &batch, own, false);
    let unwanted = || Tensor::allocate(dtype, [0][..].into(), row_major(&[0])?, cx.account);
    let wanted = |is_wanted: bool, own| if is_wanted { matrix(own) } else { unwanted() };
    let (square, info, pivots) =
        (|| matrix([rows, cols]), || list(DType::I32, &[]), || list(DType::I32, &[least]));
    let mut results = match job {
        Job::Determinant => vec![list(dtype, &[])?, square()?, pivots()?],
        Job::SignAndLogarithm => {
            vec![list(dtype, &[])?, list(dtype.real(), &[])?, square()?, pivots()?]
        }
        Job::LuFactors => vec![square()?, pivots()?, info()?],
        Job::Inverse | Job::Cholesky { .. } => vec![square()?, info()?],
        Job::Solve { .. } => {
            vec![new(dtype, &batch, &side[..2 - usize::from(is_vector)], is_left)?]
        }
        Job::SolveTriangular { .. } | Job::CholeskySolve { .. } | Job::CholeskyInverse { .. } => {
            vec![matrix(side)?]
        }
        Job::Eigh { has_vectors, .. } => {
            vec![list(dtype.real(), &[rows])?, wanted(has_vectors, [rows, rows])?]
        }
        Job::Svd { is_full, has_vectors } => {
            let [left, right] = [rows, cols].map(|it| if is_full { it } else { least });
            vec![
                wanted(has_vectors, [rows, left])?,
                list(dtype.real(), &[least])?,
                wanted(has_vectors, [right, cols])?,
            ]
        }
        Job::Qr { is_full, has_q } => {
            let inner = if is_full { rows } else { least };
            vec![wanted(has_q, [rows, inner])?, matrix([inner, cols])?]
        }
    };
    // The factors of a solution have the matrices' own batch, so a wider one needs a second pass.
    let is_solve = matches!(job, Job::Solve { .. });
    if is_solve && own_batch == &batch[..] {
        results.extend([square()?, pivots()?, info()?]);
    }
    let expanded = |it: &Tensor, own: [usize; 2]| it.expand(&[&batch[..], &own].concat());
    let inputs = [
        Some(expanded(matrices, [rows, cols])?),
        sides.as_ref().map(|it| expanded(it, side)).transpose()?,
    ];
    let (count, is_row_major) =
        (batch.iter().product(), matrices.has_strides(&row_major(matrices.sizes())?));
    match dtype {
        DType::F32 | DType::F64 => each::<f64>((job, is_row_major), count, &inputs, &mut results),
        DType::Complex64 | DType::Complex128 => {
            each::<Complex64>((job, false), count, &inputs, &mut results)
        }
        _ => Err(Error::Unsupported(format!("linear algebra in {dtype}"))),
    }?;
    if is_solve && results.len() == 1 {
        results.extend(run(cx, Job::LuFactors, matrices, None)?);
    }
    Ok(results)
}

/// `_linalg_check_errors`
pub fn check(info: &Tensor, name: &str) -> Result<(), Error> {
    let Some((at, code)) = info.numbers()?.map(Number::int).enumerate().find(|it| it.1 != 0) else {
        return Ok(());
    };
    let problem = match name.contains("cholesky") {
        true => format!("is not positive definite, from its leading minor of order {code} on"),
        false => "is singular".into(),
    };
    Err(Error::Invalid(format!("{name}: matrix {at} {problem}")))
}

fn each<T: Scalar>(
    job: (Job, bool),
    count: usize,
    inputs: &[Option<Tensor>],
    results: &mut [Tensor],
) -> Result<(), Error> {
    let layouts =
        Vec::from_iter(results.iter().map(|it| (Dims::from(it.sizes()), Dims::from(it.strides()))));
    let mut places = Vec::from_iter(
        layouts.iter().map(|(sizes, strides)| aotload_tensor::offsets(sizes, strides)),
    );
    let cells: Vec<_> = results.iter_mut().map(Tensor::elements_mut).collect::<Result<_, _>>()?;
    let sources =
        inputs.iter().flatten().map(|it| it.numbers().map(|numbers| (numbers, it.sizes())));
    let mut sources: Vec<_> = sources.collect::<Result<_, _>>()?;
    for _ in 0..count {
        let mut read = sources.iter_mut().map(|(numbers, sizes)| {
            let next = |_, _| T::of(numbers.next().map_or(Complex64::ZERO, Number::complex));
            Mat::from_fn(sizes[sizes.len() - 1], sizes[sizes.len() - 2], next)
                .transpose()
                .to_owned()
        });
        let (matrix, right) = (read.next().unwrap_or_else(Mat::new), read.next());
        for ((result, places), cells) in
            compute(job, matrix, right)?.iter().zip(&mut places).zip(&cells)
        {
            for (&value, at) in result.row_iter().flat_map(|row| row.iter()).zip(places) {
                cells.set(at, Number::Complex(value.into()));
            }
        }
    }
    Ok(())
}

/// For a determinant, torch factors the transpose of a real matrix that `is_row_major`.
fn compute<T: Scalar>(
    (job, is_row_major): (Job, bool),
    matrix: Mat<T>,
    right: Option<Mat<T>>,
) -> Result<Vec<Mat<T>>, Error> {
    let (rows, cols) = matrix.shape();
    let one = |value: T| Mat::from_fn(1, 1, |_, _| value);
    let reals = |values: &[f64]| Mat::from_fn(1, values.len(), |_, at| real(values[at]));
    let parts = |lu: Lu<T>| {
        let pivots = Vec::from_iter(lu.pivots.iter().map(|&it| it as f64 + 1.0));
        let info = one(real(lu.info() as f64));
        [lu.factors, reals(&pivots), info]
    };
    let turned_if = |is_turned: bool, it: Mat<T>| if is_turned { adjoint(it.as_ref()) } else { it };
    let right = || right.unwrap_or_else(|| Mat::identity(rows, rows));
    let diverged = |name: &str| {
        Error::Invalid(format!("{name} did not converge, as for values that are not finite"))
    };
    Ok(match job {
        Job::Determinant | Job::SignAndLogarithm => {
            let lu = Lu::of(turned_if(is_row_major, matrix));
            let product =
                |of: fn(T) -> T| one(lu.diagonal().fold(real(1.0), |all, it| all * of(it)));
            let sign = |it: T| if it.abs() == 0.0 { it } else { it / real::<T>(it.abs()) };
            let first = match job {
                Job::Determinant => vec![product(|it| it)],
                _ => vec![product(sign), one(real(lu.diagonal().map(|it| it.abs().ln()).sum()))],
            };
            first.into_iter().chain(parts(lu)).collect()
        }
        Job::LuFactors => parts(Lu::of(matrix)).into(),
        Job::Inverse => {
            let lu = Lu::of(matrix);
            vec![lu.solve(right()), one(real(lu.info() as f64))]
        }
        Job::Solve { is_left: true } => {
            let lu = Lu::of(matrix);
            [lu.solve(right())].into_iter().chain(parts(lu)).collect()
        }
        Job::Solve { is_left: false } => {
            let solution = Lu::of(adjoint(matrix.as_ref())).solve(turned_if(true, right()));
            [turned_if(true, solution)].into_iter().chain(parts(Lu::of(matrix))).collect()
        }
        Job::SolveTriangular { is_left, is_upper, is_unit } => {
            let (matrix, mut solution) =
                (turned_if(!is_left, matrix), turned_if(!is_left, right()));
            factors::solve_triangular(
                matrix.as_ref(),
                solution.as_mut(),
                is_upper == is_left,
                is_unit,
            );
            vec![turned_if(!is_left, solution)]
        }
        Job::Cholesky { is_upper } => match factors::cholesky(turned_if(is_upper, matrix).as_ref())
        {
            Ok(lower) => vec![turned_if(is_upper, lower), one(real(0.0))],
            Err(order) => vec![Mat::full(rows, rows, real(f64::NAN)), one(real(order as f64))],
        },
        Job::CholeskySolve { is_upper } | Job::CholeskyInverse { is_upper } => {
            let (lower, mut solution) = (turned_if(is_upper, matrix), right());
            factors::solve_triangular(lower.as_ref(), solution.as_mut(), false, false);
            factors::solve_triangular(
                adjoint(lower.as_ref()).as_ref(),
                solution.as_mut(),
                true,
                false,
            );
            vec![solution]
        }
        Job::Eigh { .. } | Job::Svd { .. } if rows * cols == 0 => {
            vec![Mat::identity(rows, rows), Mat::new(), Mat::identity(cols, cols)]
        }
        Job::Eigh { is_upper, .. } => {
            let mut matrix = matrix;
            (0..rows).for_each(|at| matrix[(at, at)] = real(matrix[(at, at)].re()));
            let found = matrix.self_adjoint_eigen(if is_upper { Side::Upper } else { Side::Lower });
            let found = found.map_err(|_| diverged("linalg.eigh"))?;
            vec![found.S().column_vector().as_mat().to_owned(), found.U().to_owned()]
        }
        Job::Svd { .. } if !matrix.is_all_finite() => return Err(diverged("linalg.svd")),
        Job::Svd { has_vectors: false, .. } => {
            vec![Mat::new(), reals(&matrix.singular_values().map_err(|_| diverged("linalg.svd"))?)]
        }
        Job::Svd { is_full, .. } => {
            let found = if is_full { matrix.svd() } else { matrix.thin_svd() }
                .map_err(|_| diverged("linalg.svd"))?;
            vec![
                found.U().to_owned(),
                found.S().column_vector().as_mat().to_owned(),
                adjoint(found.V()),
            ]
        }
        Job::Qr { is_full, .. } => {
            factors::qr(matrix, if is_full { rows } else { rows.min(cols) }).into()
        }
    })
}
