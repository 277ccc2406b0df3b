//! Resizing with antialiasing, as Pillow does it.

use aotload_tensor::{DType, Error, Number, Tensor, offsets};

use super::{Context, looks_channels_last, mismatch, new_image};

pub struct Resize<'a> {
    pub is_cubic: bool,
    pub sizes: &'a [usize],
    pub aligns_corners: bool,
    /// Of the output to the input, where the caller gave them.
    pub factors: [Option<f64>; 2],
}

/// For each output along one axis, its first input and the weights from there on.
struct Filter {
    taps: Vec<(usize, Vec<f64>)>,
    /// For bytes, the weights are integers that sum to about this, and each pass is rounded.
    unit: Option<f64>,
}

impl Filter {
    /// Resizes each row, and gives the result transposed.
    fn apply(&self, rows: &[f64], width: usize) -> Vec<f64> {
        let sums = self.taps.iter().flat_map(|(first, weights)| {
            rows.chunks_exact(width).map(|row| {
                row[*first..].iter().zip(weights.iter()).map(|(x, it)| x * it).sum::<f64>()
            })
        });
        sums.map(|sum| self.unit.map_or(sum, |unit| (sum / unit + 0.5).floor().clamp(0.0, 255.0)))
            .collect()
    }
}

impl Resize<'_> {
    fn weight(&self, distance: f64) -> f64 {
        match (self.is_cubic, distance.abs()) {
            (false, x) => (1.0 - x).max(0.0),
            (true, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (true, x @ ..2.0) => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
            _ => 0.0,
        }
    }

    fn filter(&self, axis: usize, input: usize, dtype: DType) -> Filter {
        let output = self.sizes[axis];
        if output == input {
            return Filter { taps: (0..input).map(|at| (at, vec![1.0])).collect(), unit: None };
        }
        let scale = match self.factors[axis].filter(|&it| it > 0.0) {
            _ if self.aligns_corners && output < 2 => 0.0,
            _ if self.aligns_corners => (input - 1) as f64 / (output - 1) as f64,
            factor => factor.map_or(input as f64 / output as f64, f64::recip),
        };
        let reach = scale.max(1.0) * if self.is_cubic { 2.0 } else { 1.0 };
        let taps = |at: usize| {
            let centre = scale * (at as f64 + 0.5);
            let [first, end] = [-reach, reach].map(|it| ((centre + it + 0.5) as usize).min(input));
            let weight =
                |it: usize| self.weight((it as f64 - centre + 0.5) * scale.max(1.0).recip());
            let total: f64 = (first..end).map(weight).sum();
            (
                first,
                Vec::from_iter(
                    (first..end).map(|it| if total == 0.0 { 0.0 } else { weight(it) / total }),
                ),
            )
        };
        let mut taps = Vec::from_iter((0..output).map(taps));
        let most = taps.iter().flat_map(|it| &it.1).fold(0.0, |most, &it| it.max(most));
        // The finest unit in which every weight fits in 16 bits.
        let unit = (0..=22)
            .map(|bits| f64::from(1 << bits))
            .find(|unit| (2.0 * most * unit).round() >= 32768.0);
        let unit = (dtype == DType::U8).then(|| unit.unwrap_or(f64::from(1 << 22)));
        if let Some(unit) = unit {
            taps.iter_mut().flat_map(|it| &mut it.1).for_each(|it| *it = (*it * unit).round());
        }
        Filter { taps, unit }
    }

    pub fn run(&self, cx: Context, image: &Tensor) -> Result<Tensor, Error> {
        let (&[batches, channels, height @ (1..), width @ (1..)], &[rows @ (1..), cols @ (1..)]) =
            (image.sizes(), self.sizes)
        else {
            return Err(mismatch(&[image]));
        };
        let is_channels_last = looks_channels_last(image.sizes(), image.strides());
        let output =
            new_image(cx, image.dtype(), [batches, channels, rows, cols].into(), is_channels_last)?;
        let (down, across) =
            (self.filter(0, height, image.dtype()), self.filter(1, width, image.dtype()));
        let (pixels, (sizes, strides)) = (image.elements()?, (image.sizes(), image.strides()));
        let planes = offsets(&sizes[..2], &strides[..2]).flat_map(|first| {
            let plane = Vec::from_iter(
                offsets(&sizes[2..], &strides[2..]).map(|at| pixels.get(first + at).float()),
            );
            down.apply(&across.apply(&plane, width), height)
        });
        output.filled(planes.map(Number::Float))
    }
}
