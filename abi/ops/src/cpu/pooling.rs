//! Pools over windows that Inductor does not compile.

use std::ops::Range;

use aotload_tensor::{DType, Dims, Error, Number, Tensor, offsets, row_major};

use super::{Context, image_strides, looks_channels_last, mismatch, new_image};

/// The positions under one window along one axis, and how many it counts as.
type Window = (Range<usize>, usize);

/// The windows along the last axes of an image.
pub struct Windows<'a> {
    image: &'a Tensor,
    axes: Vec<Vec<Window>>,
}

/// Each list has a value for all axes, or one for each. No stride means the window's size.
pub struct Pooling {
    pub size: Dims,
    pub stride: Dims,
    pub padding: Dims,
    pub rounds_up: bool,
    pub counts_padding: bool,
}

impl Pooling {
    /// Where each window starts, counted with the padding, then its size, and the padding.
    fn starts(
        &self,
        axis: usize,
        input: usize,
        dilation: usize,
    ) -> Option<(Vec<usize>, usize, usize)> {
        let value = |list: &Dims| list.get(axis).or(list.first()).copied();
        let (size, padding) = (value(&self.size)?, value(&self.padding)?);
        let stride = Some(value(&self.stride).unwrap_or(size)).filter(|&it| it > 0)?;
        let slack = if self.rounds_up { stride - 1 } else { 0 };
        let last =
            (input + 2 * padding + slack).checked_sub(size.checked_sub(1)? * dilation + 1)?;
        Some((
            (0..=last).step_by(stride).filter(|&start| start < input + padding).collect(),
            size,
            padding,
        ))
    }

    pub fn windows<'a>(&self, image: &'a Tensor, axes: usize) -> Result<Windows<'a>, Error> {
        Windows::along(image, axes, |axis, input| {
            let (starts, size, padding) = self.starts(axis, input, 1)?;
            let window = |start: usize| {
                let end = (start + size).min(input + 2 * padding);
                let inside = start.saturating_sub(padding)..end.saturating_sub(padding).min(input);
                let count = if self.counts_padding { end - start } else { inside.len() };
                (inside, count)
            };
            Some(starts.into_iter().map(window).collect())
        })
    }

    /// `quantized::max_pool2d`, whose result has its channels last.
    pub fn maximum_of_bytes(
        &self,
        cx: Context,
        image: &Tensor,
        dilation: &[usize],
    ) -> Result<Tensor, Error> {
        let (&[batches, channels @ (1..), height, width], DType::U8 | DType::I8) =
            (image.sizes(), image.dtype())
        else {
            return Err(mismatch(&[image]));
        };
        let taps = |axis: usize, input: usize| {
            let step = *dilation.get(axis).or(dilation.first())?;
            let (starts, size, padding) = self.starts(axis, input, step)?;
            let taps = |start| {
                (0..size).filter_map(move |it| usize::checked_sub(start + it * step, padding))
            };
            Some(Vec::from_iter(
                starts.into_iter().map(|it| Vec::from_iter(taps(it).filter(|&at| at < input))),
            ))
        };
        let (rows, cols) = taps(0, height).zip(taps(1, width)).ok_or_else(|| mismatch(&[image]))?;
        let image = image.with_strides(&image_strides(image.sizes(), true)?, cx.account)?;
        let mut output =
            new_image(cx, image.dtype(), [batches, channels, rows.len(), cols.len()].into(), true)?;
        let (pixels, flip) = (image.bytes()?, if image.dtype() == DType::I8 { 0x80 } else { 0 });
        for (at, target) in output.bytes_mut()?.chunks_exact_mut(channels).enumerate() {
            let (line, cols) = (at / cols.len(), &cols[at % cols.len()]);
            target.fill(flip);
            for row in &rows[line % rows.len()] {
                for col in cols {
                    let pixel =
                        &pixels[((line / rows.len() * height + row) * width + col) * channels..];
                    target
                        .iter_mut()
                        .zip(pixel)
                        .for_each(|(most, it)| *most = (*most ^ flip).max(it ^ flip) ^ flip);
                }
            }
        }
        Ok(output)
    }
}

impl<'a> Windows<'a> {
    /// `windows` gets the number of an axis, and its size.
    fn along(
        image: &'a Tensor,
        axes: usize,
        windows: impl Fn(usize, usize) -> Option<Vec<Window>>,
    ) -> Result<Self, Error> {
        let sizes = image.sizes().len().checked_sub(axes).map(|planes| &image.sizes()[planes..]);
        let axes = sizes
            .and_then(|it| it.iter().enumerate().map(|(axis, &len)| windows(axis, len)).collect());
        Ok(Self { image, axes: axes.ok_or_else(|| mismatch(&[image]))? })
    }

    pub fn adaptive(image: &'a Tensor, sizes: &[usize]) -> Result<Self, Error> {
        Self::along(image, sizes.len(), |axis, input| {
            let window =
                |at: usize| at * input / sizes[axis]..((at + 1) * input).div_ceil(sizes[axis]);
            Some((0..sizes[axis]).map(|at| (window(at), window(at).len())).collect())
        })
    }

    /// `reduce` gets a window's values, each with its position in the plane, and what they count as.
    fn each(
        &self,
        cx: Context,
        dtype: DType,
        reduce: impl Fn(&mut dyn Iterator<Item = (f64, usize)>, usize) -> Number,
    ) -> Result<Tensor, Error> {
        let Self { image, axes } = self;
        let split = image.sizes().len() - axes.len();
        let ((planes, sizes), (plane_steps, steps)) =
            (image.sizes().split_at(split), image.strides().split_at(split));
        let (counts, dense, values) =
            (Dims::from_iter(axes.iter().map(Vec::len)), row_major(sizes)?, image.elements()?);
        let is_channels_last =
            axes.len() == 2 && looks_channels_last(image.sizes(), image.strides());
        let output = new_image(
            cx,
            dtype,
            planes.iter().chain(&counts).copied().collect(),
            is_channels_last,
        )?;
        let one = |plane: usize, mut number: usize| {
            let (mut lens, mut first, mut position, mut count) = (counts.clone(), plane, 0, 1);
            for (axis, windows) in axes.iter().enumerate().rev() {
                let (inside, counted) = &windows[number % windows.len()];
                (first, position) =
                    (first + inside.start * steps[axis], position + inside.start * dense[axis]);
                (lens[axis], count, number) =
                    (inside.len(), count * counted, number / windows.len());
            }
            let found = offsets(&lens, steps).map(|at| values.get(first + at).float());
            reduce(&mut found.zip(offsets(&lens, &dense).map(|at| position + at)), count)
        };
        let (count, one) = (counts.iter().product(), &one);
        output.filled(
            offsets(planes, plane_steps).flat_map(|plane| (0..count).map(move |it| one(plane, it))),
        )
    }

    pub fn average(&self, cx: Context, divisor: Option<i64>) -> Result<Tensor, Error> {
        self.each(cx, self.image.dtype(), |values, count| {
            Number::Float(
                values.map(|it| it.0).sum::<f64>() / divisor.map_or(count as f64, |it| it as f64),
            )
        })
    }

    /// The values and their positions. A NaN wins.
    pub fn maximum(&self, cx: Context) -> Result<[Tensor; 2], Error> {
        let best = |values: &mut dyn Iterator<Item = (f64, usize)>| {
            values
                .reduce(|best, it| if it.0 > best.0 || it.0.is_nan() { it } else { best })
                .unwrap_or_default()
        };
        Ok([
            self.each(cx, self.image.dtype(), |values, _| Number::Float(best(values).0))?,
            self.each(cx, DType::I64, |values, _| Number::Int(best(values).1 as i64))?,
        ])
    }
}
