//! Pads an image and converts its elements, so that a tile needs no test at the edges.

use bytemuck::cast_slice_mut;

use super::{Element, Form};
use crate::scratch::Scratch;
use crate::{Axis, Cpu, Error, Float, pool};

/// `[batch, plane, row, column, group, channel]`
#[derive(Clone, Copy)]
pub(super) struct Image<'a> {
    pub bytes: &'a [u8],
    pub batches: usize,
    pub extents: [usize; 3],
    pub groups: usize,
    pub group_bytes: usize,
}

impl<'a> Image<'a> {
    /// The bytes from one plane, row or column to the next.
    pub fn strides(&self) -> [usize; 3] {
        let column = self.groups * self.group_bytes;
        [column * self.extents[2] * self.extents[1], column * self.extents[2], column]
    }

    /// With every window inside it. For a transposed convolution, its positions are spread out.
    /// `padding` is the byte of an integer zero, and signed bytes become unsigned by adding 128.
    pub fn prepared(
        self,
        cpu: Cpu,
        (element, form, padding): (Element, Form, u8),
        (axes, transposed): ([Axis; 3], bool),
        scratch: &'a mut Scratch,
    ) -> Result<Self, Error> {
        let channels = self.group_bytes / element.size();
        let group_bytes = channels.div_ceil(form.channels()) * form.step_bytes();
        let is_same = matches!((element, form), (Element::U8, Form::Vnni) | (_, Form::F32));
        if is_same
            && group_bytes == self.group_bytes
            && !transposed
            && axes.iter().all(|it| it.padding == 0)
        {
            return Ok(self);
        }
        let stride = |it: Axis| if transposed { 1 } else { it.stride };
        let extents = axes.map(|it| (it.output - 1) * stride(it) + (it.taps - 1) * it.dilation + 1);
        let source_of = |at: usize, position: usize| match transposed {
            true => axes[at].source(true, position, axes[at].taps - 1),
            false => Axis { stride: 1, ..axes[at] }.source(false, position, 0),
        };
        let counts = extents.into_iter().chain([self.batches, self.groups]);
        let words = scratch.take(counts.fold(group_bytes / 4, usize::saturating_mul))?;
        let padding =
            u32::from(padding) * if form == Form::Halves { 0x0001_0001 } else { 0x0101_0101 };
        let [_, line_bytes, column_bytes] = self.strides();
        let column_words = self.groups * group_bytes / 4;
        let lines = cast_slice_mut::<_, u32>(words).chunks_exact_mut(extents[2] * column_words);
        pool::for_each(
            pool::sized_for(cpu.pool, self.bytes.len() / 4),
            lines.enumerate(),
            |(), (at, line)| {
                let (batch, plane) = (at / extents[1] / extents[0], at / extents[1] % extents[0]);
                let source = source_of(0, plane).zip(source_of(1, at % extents[1]));
                let source =
                    source.map(|it| (batch * self.extents[0] + it.0) * self.extents[1] + it.1);
                for (column, target) in line.chunks_exact_mut(column_words).enumerate() {
                    let Some((line, column)) = source.zip(source_of(2, column)) else {
                        target.fill(padding);
                        continue;
                    };
                    let source = &self.bytes[line * line_bytes + column * column_bytes..];
                    for (group, to) in target.chunks_exact_mut(group_bytes / 4).enumerate() {
                        convert(
                            element,
                            form,
                            &source[group * self.group_bytes..][..self.group_bytes],
                            to,
                        );
                    }
                }
                Ok(())
            },
        )?;
        Ok(Self { bytes: bytemuck::cast_slice(words), extents, group_bytes, ..self })
    }
}

/// The channels past the last are zeros.
fn convert(element: Element, form: Form, from: &[u8], to: &mut [u32]) {
    let flip = if element == Element::Signed(Float::I8) { 0x80 } else { 0 };
    let last = to.len() - form.step_bytes() / 4;
    to[last..].fill(0);
    match form {
        Form::F32 | Form::Vnni => {
            cast_slice_mut::<_, u8>(to)
                .iter_mut()
                .zip(from)
                .for_each(|(to, from)| *to = from ^ flip);
        }
        Form::Bf16 => {
            for (to, &from) in to.iter_mut().zip(from.as_chunks().0) {
                *to = u32::from(u16::from_le_bytes(from)) << 16;
            }
        }
        Form::Halves => {
            let halves = cast_slice_mut::<_, u16>(to).as_chunks_mut::<4>().0;
            for (to, from) in halves.iter_mut().zip(from.chunks(4)) {
                for (place, byte) in [0, 2, 1, 3].into_iter().zip(from) {
                    to[place] = (byte ^ flip).into();
                }
            }
        }
    }
}
