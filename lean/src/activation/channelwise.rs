//! `activation((x − mean) · scale + shift)` for each channel of channels-last values, and its
//! gradients: what batch norm and group norm share on the CPU.

use super::Activation;
use crate::cpu::flat::PIECE;
use crate::cpu::vector::{LANES, load, store, vectorized};
use pulp::Simd;

/// Rows are taken together until they have so many floats. That fills the vectors whatever the
/// channels, and keeps each running sum short.
const LEAST_LINE: usize = 512;

pub(crate) fn line(channels: usize) -> usize {
    let whole = LANES >> channels.trailing_zeros().min(LANES.ilog2());
    channels
        * if channels >= LEAST_LINE {
            1
        } else {
            LEAST_LINE.div_ceil(channels).next_multiple_of(whole)
        }
}

/// The floats that a kernel rewrites at once, which are whole lines.
pub(crate) fn piece(channels: usize) -> usize {
    PIECE.next_multiple_of(line(channels))
}

/// One value for each channel, repeated to fill a line.
pub(crate) fn along_line(values: Vec<f32>) -> Vec<f32> {
    match line(values.len()) / values.len() {
        1 => values,
        rows => values.repeat(rows),
    }
}

/// The sums of a line's places, by channel.
pub(crate) fn by_channel<T: Copy + Into<f64>>(sums: &[T], channels: usize) -> Vec<f64> {
    (0..channels)
        .map(|c| sums[c..].iter().step_by(channels).map(|sum| (*sum).into()).sum())
        .collect()
}

/// Each of its vectors is a line long. The slices that its methods take start at a line.
pub(crate) struct Channelwise {
    mean: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
    activation: Option<Activation>,
}

impl Channelwise {
    pub fn new(mean_scale_shift: [Vec<f32>; 3], activation: Option<Activation>) -> Self {
        let [mean, scale, shift] = mean_scale_shift.map(along_line);
        Self { mean, scale, shift, activation }
    }

    pub fn line(&self) -> usize {
        self.mean.len()
    }

    /// In place. `residual` is added before the activation, unless it is empty.
    pub fn forward(&self, values: &mut [f32], residual: &[f32]) {
        forward(self, values, residual);
    }

    /// Adds, for each place in a line, the gradient before the activation and then that times `x − mean`.
    pub fn add_sums(&self, x: &[f32], gradient: &[f32], sums: &mut [f32]) {
        add_sums(self, x, gradient, sums);
    }

    /// Writes `scale · gradient + slope · (x − mean) + level` over `own`, which is either `x` or
    /// the gradient at the output. `other` is the other one.
    pub fn backward(
        &self,
        own: &mut [f32],
        is_x: bool,
        other: &[f32],
        slope_level: &[Vec<f32>; 2],
    ) {
        backward(self, own, is_x, other, slope_level);
    }
}

/// One vector of a line.
#[derive(Clone, Copy)]
struct Place<S: Simd> {
    simd: S,
    activation: Option<Activation>,
    /// The mean, the scale and the shift.
    affine: [S::f32s; 3],
}

impl<S: Simd> Place<S> {
    #[inline(always)]
    fn forward(self, x: S::f32s, residual: Option<S::f32s>) -> S::f32s {
        let (simd, [mean, scale, shift]) = (self.simd, self.affine);
        let mut y = simd.mul_add_e_f32s(simd.sub_f32s(x, mean), scale, shift);
        if let Some(residual) = residual {
            y = simd.add_f32s(y, residual);
        }
        if let Some(activation) = self.activation { activation.value(simd, y) } else { y }
    }

    /// `x − mean`, and the gradient before the activation.
    #[inline(always)]
    fn passed(self, x: S::f32s, gradient: S::f32s) -> (S::f32s, S::f32s) {
        let (simd, [mean, scale, shift]) = (self.simd, self.affine);
        let centred = simd.sub_f32s(x, mean);
        let Some(activation) = self.activation else { return (centred, gradient) };
        (centred, activation.passed(simd, simd.mul_add_e_f32s(centred, scale, shift), gradient))
    }

    #[inline(always)]
    fn add(self, x: S::f32s, gradient: S::f32s, [plain, weighted]: [S::f32s; 2]) -> [S::f32s; 2] {
        let (centred, passed) = self.passed(x, gradient);
        [self.simd.add_f32s(plain, passed), self.simd.mul_add_e_f32s(passed, centred, weighted)]
    }

    #[inline(always)]
    fn backward(self, [own, other]: [S::f32s; 2], is_x: bool, dense: [S::f32s; 2]) -> S::f32s {
        let (x, gradient) = if is_x { (own, other) } else { (other, own) };
        let (centred, passed) = self.passed(x, gradient);
        let dense = self.simd.mul_add_e_f32s(dense[0], centred, dense[1]);
        self.simd.mul_add_e_f32s(passed, self.affine[1], dense)
    }
}

/// The first `count` whole vectors. A loop to `count` then has no checks.
#[inline(always)]
fn whole<S: Simd>(values: &[f32], count: usize) -> &[S::f32s] {
    &S::as_simd_f32s(values).0[..count]
}

/// Runs `$whole` for each of `$count` vectors, with a loop of its own for each cheap activation.
/// Then it runs `$rest` with the floats after them, if `$len` has any.
macro_rules! each_place {
    ($simd:ident, $of:ident, $count:expr, $len:expr, |$place:ident, $at:ident| $whole:block else $rest:block) => {{
        let (mean, scale, shift) = (
            whole::<S>(&$of.mean, $count),
            whole::<S>(&$of.scale, $count),
            whole::<S>(&$of.shift, $count),
        );
        macro_rules! with {
            ($activation:expr) => {
                for $at in 0..$count {
                    let affine = [mean[$at], scale[$at], shift[$at]];
                    let $place = Place { simd: $simd, activation: $activation, affine };
                    $whole
                }
            };
        }
        match $of.activation {
            None => with!(None),
            Some(Activation::Relu) => with!(Some(Activation::Relu)),
            Some(Activation::Relu6) => with!(Some(Activation::Relu6)),
            other => with!(other),
        }
        let $at = $count * S::F32_LANES;
        if $at < $len {
            let affine = [
                load($simd, &$of.mean[$at..]),
                load($simd, &$of.scale[$at..]),
                load($simd, &$of.shift[$at..]),
            ];
            let $place = Place { simd: $simd, activation: $of.activation, affine };
            $rest
        }
    }};
}

vectorized! {
    fn forward<'a, S>(simd, of: &'a Channelwise, values: &'a mut [f32], residual: &'a [f32]) {
        for (number, line) in values.chunks_mut(of.line()).enumerate() {
            let len = line.len();
            let residual = if residual.is_empty() { residual } else { &residual[number * of.line()..][..len] };
            let ((own, rest), (added, added_rest)) = (S::as_mut_simd_f32s(line), S::as_simd_f32s(residual));
            each_place!(simd, of, own.len(), len, |place, at| {
                own[at] = place.forward(own[at], added.get(at).copied());
            } else {
                store(simd, rest, place.forward(load(simd, rest), Some(load(simd, added_rest))));
            });
        }
    }
}

vectorized! {
    fn add_sums<'a, S>(simd, of: &'a Channelwise, x: &'a [f32], gradient: &'a [f32], sums: &'a mut [f32]) {
        let (of_plain, of_centred) = sums.split_at_mut(of.line());
        for (x, gradient) in x.chunks(of.line()).zip(gradient.chunks(of.line())) {
            let (len, count) = (x.len(), x.len() / S::F32_LANES);
            let (inputs, gradients) = (whole::<S>(x, count), whole::<S>(gradient, count));
            let (plain, plain_rest) = S::as_mut_simd_f32s(&mut of_plain[..len]);
            let (weighted, weighted_rest) = S::as_mut_simd_f32s(&mut of_centred[..len]);
            each_place!(simd, of, count, len, |place, at| {
                [plain[at], weighted[at]] = place.add(inputs[at], gradients[at], [plain[at], weighted[at]]);
            } else {
                let so_far = [load(simd, plain_rest), load(simd, weighted_rest)];
                let sums = place.add(load(simd, &x[at..]), load(simd, &gradient[at..]), so_far);
                store(simd, plain_rest, sums[0]);
                store(simd, weighted_rest, sums[1]);
            });
        }
    }
}

vectorized! {
    fn backward<'a, S>(simd, of: &'a Channelwise, own: &'a mut [f32], is_x: bool, other: &'a [f32], slope_level: &'a [Vec<f32>; 2]) {
        let [slope, level] = slope_level;
        for (own, other) in own.chunks_mut(of.line()).zip(other.chunks(of.line())) {
            let (len, (own, rest)) = (own.len(), S::as_mut_simd_f32s(own));
            let others = whole::<S>(other, own.len());
            let (slopes, levels) = (whole::<S>(slope, own.len()), whole::<S>(level, own.len()));
            each_place!(simd, of, own.len(), len, |place, at| {
                own[at] = place.backward([own[at], others[at]], is_x, [slopes[at], levels[at]]);
            } else {
                let dense = [load(simd, &slope[at..]), load(simd, &level[at..])];
                store(simd, rest, place.backward([load(simd, rest), load(simd, &other[at..])], is_x, dense));
            });
        }
    }
}
