//! torchvision's operators for detectors.

use aotload_tensor::{DType, Error, Number, Tensor};

use super::{Context, mismatch, ordering};

fn rows_of<const N: usize>(tensor: &Tensor) -> Result<Vec<[f64; N]>, Error> {
    if tensor.sizes().len() != 2 || tensor.sizes()[1] != N {
        return Err(mismatch(&[tensor]));
    }
    Ok(Vec::from_iter(tensor.numbers()?.map(Number::float)).as_chunks().0.into())
}

/// Rounds as the tensor's own arithmetic would, where that decides a comparison.
fn rounding_of(tensor: &Tensor) -> fn(f64) -> f64 {
    if tensor.dtype() == DType::F64 { |it| it } else { |it| f64::from(it as f32) }
}

/// The indices of the boxes that no better one overlaps by more than `threshold`, the best first.
pub fn nms(cx: Context, boxes: &Tensor, scores: &Tensor, threshold: f64) -> Result<Tensor, Error> {
    let (corners, round) = (rows_of::<4>(boxes)?, rounding_of(boxes));
    if scores.sizes() != [corners.len()] {
        return Err(mismatch(&[boxes, scores]));
    }
    let area =
        |[left, top, right, bottom]: [f64; 4]| round(round(right - left) * round(bottom - top));
    let overlap = |one: [f64; 4], other: [f64; 4]| {
        let side =
            |at: usize| round(one[at + 2].min(other[at + 2]) - one[at].max(other[at])).max(0.0);
        let shared = round(side(0) * side(1));
        round(shared / round(round(area(one) + area(other)) - shared))
    };
    let ([_, order], mut kept) = (ordering::sort(cx, scores, 0, true)?, Vec::<i64>::new());
    for index in order.numbers()?.map(Number::int) {
        if !kept
            .iter()
            .any(|&it| overlap(corners[it as usize], corners[index as usize]) > threshold)
        {
            kept.push(index);
        }
    }
    Tensor::zeros(DType::I64, &[kept.len()], cx.account)?.filled(kept.into_iter().map(Number::Int))
}

pub struct RoiAlign {
    pub scale: f64,
    pub sizes: [usize; 2],
    /// Along each axis of a bin. Otherwise there is one for each pixel.
    pub samples: Option<usize>,
    pub is_aligned: bool,
}

impl RoiAlign {
    /// For each bin along one axis, the pixels that it reads and their shares.
    fn bins(
        &self,
        axis: usize,
        [start, end]: [f64; 2],
        len: usize,
        round: fn(f64) -> f64,
    ) -> Vec<Vec<(usize, f64)>> {
        let place = |it: f64| {
            round(round(it * round(self.scale)) - if self.is_aligned { 0.5 } else { 0.0 })
        };
        let (start, extent) = (place(start), round(place(end) - place(start)));
        let bin =
            round(if self.is_aligned { extent } else { extent.max(1.0) } / self.sizes[axis] as f64);
        // A box far outside the image must not ask for endless samples.
        let samples = self.samples.unwrap_or(bin.ceil() as usize).min(1 << 20);
        let taps = |number: usize| {
            let mut taps: Vec<(usize, f64)> = Vec::new();
            for sample in 0..samples {
                let within = round(round((sample as f64 + 0.5) * bin) / samples as f64);
                let at = round(round(start + round(number as f64 * bin)) + within);
                if len > 0 && (-1.0..=len as f64).contains(&at) {
                    let at = at.clamp(0.0, (len - 1) as f64);
                    for (pixel, share) in
                        [(at as usize, 1.0 - at.fract()), (at.ceil() as usize, at.fract())]
                    {
                        match taps.iter_mut().rev().take(2).find(|it| it.0 == pixel) {
                            Some(known) => known.1 += share / samples as f64,
                            None => taps.push((pixel, share / samples as f64)),
                        }
                    }
                }
            }
            taps
        };
        (0..self.sizes[axis]).map(taps).collect()
    }

    /// Each region is the number of its image, and then a box.
    pub fn run(&self, cx: Context, images: &Tensor, regions: &Tensor) -> Result<Tensor, Error> {
        let (&[count, channels, height, width], &[image_step, channel_step, row_step, col_step]) =
            (images.sizes(), images.strides())
        else {
            return Err(mismatch(&[images]));
        };
        let (regions, pixels, round) =
            (rows_of::<5>(regions)?, images.elements()?, rounding_of(images));
        let sizes = [regions.len(), channels, self.sizes[0], self.sizes[1]];
        let mut output = Tensor::zeros(images.dtype(), &sizes, cx.account)?;
        let (cells, mut place) = (output.elements_mut()?, 0);
        for [image, left, top, right, bottom] in regions {
            if !(0.0..count as f64).contains(&image) {
                return Err(Error::Invalid(format!("a region is in image {image} of {count}")));
            }
            let (rows, cols) = (
                self.bins(0, [top, bottom], height, round),
                self.bins(1, [left, right], width, round),
            );
            for plane in (0..channels).map(|it| image as usize * image_step + it * channel_step) {
                for (rows, cols) in
                    rows.iter().flat_map(|rows| cols.iter().map(move |cols| (rows, cols)))
                {
                    let pixel = |row: usize, col: usize| {
                        pixels.get(plane + row * row_step + col * col_step).float()
                    };
                    let line =
                        |row| cols.iter().map(|&(col, share)| share * pixel(row, col)).sum::<f64>();
                    cells.set(
                        place,
                        Number::Float(rows.iter().map(|&(row, share)| share * line(row)).sum()),
                    );
                    place += 1;
                }
            }
        }
        Ok(output)
    }
}
