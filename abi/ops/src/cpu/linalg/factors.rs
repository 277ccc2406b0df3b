//! The factorizations of one matrix. Pivots and signs are LAPACK's, where it defines them.

use faer::linalg::cholesky::llt::factor::LltError;
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve as triangular;
use faer::prelude::{Reborrow, ReborrowMut};
use faer::{Accum, Mat, MatMut, MatRef, Par, Side};
use num_complex::{Complex64, ComplexFloat};

/// `f64` or its complex numbers.
pub trait Scalar:
    faer::traits::ComplexField<Real = f64> + ComplexFloat<Real = f64> + From<f64> + Into<Complex64>
{
    fn of(value: Complex64) -> Self;
}

impl Scalar for f64 {
    fn of(value: Complex64) -> Self {
        value.re
    }
}

impl Scalar for Complex64 {
    fn of(value: Complex64) -> Self {
        value
    }
}

pub fn real<T: Scalar>(value: f64) -> T {
    T::of(value.into())
}

pub struct Lu<T> {
    pub factors: Mat<T>,
    /// The row that each one in turn was exchanged with.
    pub pivots: Vec<usize>,
}

impl<T: Scalar> Lu<T> {
    pub fn of(mut factors: Mat<T>) -> Self {
        let mut pivots = vec![0; factors.nrows().min(factors.ncols())];
        factor(factors.as_mut(), &mut pivots);
        Self { factors, pivots }
    }

    /// Negated where rows were exchanged, so that their product is the determinant.
    pub fn diagonal(&self) -> impl Iterator<Item = T> {
        let own = |(at, &pivot)| {
            if at == pivot { self.factors[(at, at)] } else { -self.factors[(at, at)] }
        };
        self.pivots.iter().enumerate().map(own)
    }

    /// The first zero on the diagonal, counted from 1, or else 0.
    pub fn info(&self) -> usize {
        self.diagonal().position(|it| it == real(0.0)).map_or(0, |at| at + 1)
    }

    pub fn solve(&self, mut right: Mat<T>) -> Mat<T> {
        exchange_rows(right.as_mut(), &self.pivots);
        triangular::solve_unit_lower_triangular_in_place(
            self.factors.as_ref(),
            right.as_mut(),
            Par::Seq,
        );
        triangular::solve_upper_triangular_in_place(
            self.factors.as_ref(),
            right.as_mut(),
            Par::Seq,
        );
        right
    }
}

fn exchange_rows<T: Scalar>(matrix: MatMut<T>, pivots: &[usize]) {
    for mut column in matrix.col_iter_mut() {
        for (at, &pivot) in pivots.iter().enumerate() {
            (column[at], column[pivot]) = (column[pivot], column[at]);
        }
    }
}

/// faer's own would divide by a pivot of zero, and a singular matrix has a determinant too.
fn factor<T: Scalar>(mut matrix: MatMut<T>, pivots: &mut [usize]) {
    if let [pivot] = pivots {
        let size = |row: &usize| matrix[(*row, 0)].l1_norm();
        *pivot = (1..matrix.nrows())
            .fold(0, |best, row| if size(&row) > size(&best) { row } else { best });
        exchange_rows(matrix.rb_mut(), pivots);
        let top = matrix[(0, 0)];
        for row in (1..matrix.nrows()).filter(|_| top != real(0.0)) {
            matrix[(row, 0)] /= top;
        }
    } else if let half @ 1.. = pivots.len() / 2 {
        let ((mut left, mut right), (first, second)) =
            (matrix.split_at_col_mut(half), pivots.split_at_mut(half));
        factor(left.rb_mut(), first);
        exchange_rows(right.rb_mut(), first);
        let ((corner, below), (mut beside, mut rest)) =
            (left.split_at_row_mut(half), right.split_at_row_mut(half));
        triangular::solve_unit_lower_triangular_in_place(corner.rb(), beside.rb_mut(), Par::Seq);
        matmul(rest.rb_mut(), Accum::Add, below.rb(), beside.rb(), real(-1.0), Par::Seq);
        factor(rest, second);
        exchange_rows(below, second);
        second.iter_mut().for_each(|pivot| *pivot += half);
    }
}

pub fn adjoint<T: Scalar>(matrix: MatRef<T>) -> Mat<T> {
    Mat::from_fn(matrix.ncols(), matrix.nrows(), |row, col| matrix[(col, row)].conj())
}

/// The lower factor, or else the order of the first minor that is not positive.
pub fn cholesky<T: Scalar>(matrix: MatRef<T>) -> Result<Mat<T>, usize> {
    let factors =
        matrix.llt(Side::Lower).map_err(|LltError::NonPositivePivot { index }| index + 1)?;
    Ok(factors.L().to_owned())
}

pub fn solve_triangular<T: Scalar>(
    matrix: MatRef<T>,
    right: MatMut<T>,
    is_upper: bool,
    is_unit: bool,
) {
    match (is_upper, is_unit) {
        (true, true) => triangular::solve_unit_upper_triangular_in_place(matrix, right, Par::Seq),
        (true, false) => triangular::solve_upper_triangular_in_place(matrix, right, Par::Seq),
        (false, true) => triangular::solve_unit_lower_triangular_in_place(matrix, right, Par::Seq),
        (false, false) => triangular::solve_lower_triangular_in_place(matrix, right, Par::Seq),
    }
}

/// With so many columns in Q. faer's own gives other phases than torch's.
pub fn qr<T: Scalar>(mut matrix: Mat<T>, cols: usize) -> [Mat<T>; 2] {
    let (rows, mut reflections) = (matrix.nrows(), Vec::new());
    let reflect = |target: MatMut<T>, vector: &Mat<T>, factor: T| {
        let mut projection = Mat::zeros(1, target.ncols());
        matmul(
            projection.as_mut(),
            Accum::Replace,
            adjoint(vector.as_ref()),
            target.rb(),
            factor,
            Par::Seq,
        );
        matmul(target, Accum::Add, vector, &projection, real(-1.0), Par::Seq);
    };
    for at in 0..rows.min(matrix.ncols()) {
        let mut rest = matrix.as_mut().get_mut(at.., at..);
        let (head, tail) = (rest[(0, 0)], rest.rb().get(1.., 0).norm_l2());
        if tail != 0.0 || head.im() != 0.0 {
            let new_head = real::<T>(-head.abs().hypot(tail).copysign(head.re()));
            let element =
                |row, _| if row == 0 { real(1.0) } else { rest[(row, 0)] / (head - new_head) };
            let (vector, factor) =
                (Mat::from_fn(rows - at, 1, element), (new_head - head) / new_head);
            reflect(rest.rb_mut(), &vector, factor.conj());
            rest.rb_mut().col_mut(0).fill(real(0.0));
            rest[(0, 0)] = new_head;
            reflections.push((at, vector, factor));
        }
    }
    let mut unitary = Mat::identity(rows, cols);
    for (at, vector, factor) in reflections.into_iter().rev() {
        reflect(unitary.as_mut().get_mut(at.., at..), &vector, factor);
    }
    [unitary, matrix.get(..cols, ..).to_owned()]
}
