//! The fused op without a pool, which goes through its tensors from end to end.

use super::kernels::Affine;
use crate::activation::Activation;
use crate::activation::channelwise::{Channelwise, along_line, by_channel, piece};
use crate::cpu::flat::Flat;
use crate::cpu::sums::totals;
use crate::raw::Raw;

pub(super) struct Lines {
    of: Channelwise,
    channels: usize,
}

impl Lines {
    pub fn new(Affine { mean, scale, shift }: Affine, activation: Option<Activation>) -> Self {
        Self { channels: mean.len(), of: Channelwise::new([mean, scale, shift], activation) }
    }

    pub fn forward(&self, x: Flat, residual: Option<Flat>) -> Raw {
        x.rewrite(piece(self.channels), |start, values| match &residual {
            Some(all) => all.read(start, values.len(), |own| self.of.forward(values, own)),
            None => self.of.forward(values, &[]),
        })
    }

    /// By channel, the gradient before the activation, and that times `x − mean`.
    pub fn sums(&self, x: &Flat, gradient: &Flat) -> [Vec<f64>; 2] {
        let (x, gradient, line) = (x.all(), gradient.all(), self.of.line());
        let sums = totals(x.len().div_ceil(line), line, line, |lines, sums| {
            let values = lines.start * line..x.len().min(lines.end * line);
            x.read(values.clone(), |x| {
                gradient.read(values, |gradient| self.of.add_sums(x, gradient, sums))
            });
        });
        sums.map(|sums| if line == self.channels { sums } else { by_channel(&sums, self.channels) })
    }

    /// Overwrites whichever of the two nothing else holds.
    pub fn backward(&self, x: Flat, gradient: Flat, slope_level: [Vec<f32>; 2]) -> Raw {
        let (is_x, slope_level) = (x.is_unique(), slope_level.map(along_line));
        let (own, other) = if is_x { (x, gradient) } else { (gradient, x) };
        own.rewrite(piece(self.channels), |start, own| {
            other.read(start, own.len(), |other| self.of.backward(own, is_x, other, &slope_level))
        })
    }
}
