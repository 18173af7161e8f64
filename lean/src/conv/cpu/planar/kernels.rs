//! The vector loops over one group's planes.
//!
//! Invariant: `Planes::check` has held the farthest vector against both slices before a loop reads one.

use crate::cpu::vector::vectorized;
use pulp::Simd;

/// Outputs that share each vector of the input.
pub(super) const MOST_ROWS: usize = 4;

pub(super) struct Planes<'a> {
    pub input: &'a [f32],
    /// The offsets of each term's input and weight.
    pub terms: &'a [[usize; 2]],
    /// In rising order.
    pub vectors: &'a [usize],
    pub outputs: usize,
    /// Between two outputs' planes, and between their weights.
    pub plane: usize,
    pub per_output: usize,
}

impl Planes<'_> {
    #[inline(always)]
    fn check<S: Simd>(&self, output: &[f32], weights: &[f32]) {
        let end = self.vectors[self.vectors.len() - 1] + S::F32_LANES;
        let farthest = |side: usize| self.terms.iter().fold(0, |most, term| term[side].max(most));
        assert!(self.vectors.is_sorted() && farthest(0) + end <= self.input.len());
        assert!((self.outputs - 1) * self.plane + end <= output.len());
        assert!((self.outputs - 1) * self.per_output + farthest(1) < weights.len());
    }

    /// The rows from `first` on, in even parts.
    #[inline(always)]
    fn rows(&self, first: usize) -> usize {
        let left = self.outputs - first;
        left.div_ceil(left.div_ceil(MOST_ROWS))
    }
}

#[inline(always)]
unsafe fn read<S: Simd>(at: *const f32) -> S::f32s {
    unsafe { at.cast::<S::f32s>().read_unaligned() }
}

/// Calls `$kernel` with as many accumulators as the registers hold.
macro_rules! by_rows {
    ($planes:ident, $first:ident => $kernel:ident($($arg:expr),*)) => {
        let mut $first = 0;
        while $first < $planes.outputs {
            let rows = $planes.rows($first);
            // SAFETY: by the invariant.
            unsafe {
                match (rows, S::REGISTER_COUNT >= 32) {
                    (1, _) => $kernel::<S, 1, 6>($($arg),*),
                    (2, true) => $kernel::<S, 2, 6>($($arg),*),
                    (3, true) => $kernel::<S, 3, 6>($($arg),*),
                    (_, true) => $kernel::<S, MOST_ROWS, 6>($($arg),*),
                    (2, false) => $kernel::<S, 2, 4>($($arg),*),
                    (3, false) => $kernel::<S, 3, 3>($($arg),*),
                    (_, false) => $kernel::<S, MOST_ROWS, 3>($($arg),*),
                }
            }
            $first += rows;
        }
    };
}

vectorized! {
    /// Adds to `output`.
    pub(super) fn correlate<'a, S>(simd, planes: &'a Planes<'a>, weights: &'a [f32], output: &'a mut [f32]) {
        planes.check::<S>(output, weights);
        by_rows!(planes, first => add_outputs(
            simd,
            planes,
            weights[first * planes.per_output..].as_ptr(),
            output[first * planes.plane..].as_mut_ptr()
        ));
    }
}

vectorized! {
    /// Adds to `sums`, which lie as the weights do.
    pub(super) fn sum<'a, S>(simd, planes: &'a Planes<'a>, gradient: &'a [f32], sums: &'a mut [f32]) {
        planes.check::<S>(gradient, sums);
        by_rows!(planes, first => add_weights(
            simd,
            planes,
            gradient[first * planes.plane..].as_ptr(),
            &mut sums[first * planes.per_output..]
        ));
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds keep the sums in registers")]
unsafe fn add_outputs<S: Simd, const ROWS: usize, const N: usize>(
    simd: S,
    planes: &Planes,
    weights: *const f32,
    output: *mut f32,
) {
    for starts in planes.vectors.chunks(N) {
        // A last, short run repeats its last vector, and stores the same sum again.
        let mut run = [0; N];
        let mut sums = [[simd.splat_f32s(0.0); N]; ROWS];
        for v in 0..N {
            run[v] = starts[v.min(starts.len() - 1)];
            for r in 0..ROWS {
                sums[r][v] = unsafe { read::<S>(output.add(r * planes.plane + run[v])) };
            }
        }
        for &[offset, weight] in planes.terms {
            let mut factors = [simd.splat_f32s(0.0); ROWS];
            for r in 0..ROWS {
                factors[r] =
                    simd.splat_f32s(unsafe { *weights.add(r * planes.per_output + weight) });
            }
            let input = planes.input.as_ptr().wrapping_add(offset);
            for v in 0..N {
                let values = unsafe { read::<S>(input.add(run[v])) };
                for r in 0..ROWS {
                    sums[r][v] = simd.mul_add_e_f32s(factors[r], values, sums[r][v]);
                }
            }
        }
        for r in 0..ROWS {
            for v in 0..N {
                let target = output.wrapping_add(r * planes.plane + run[v]).cast::<S::f32s>();
                unsafe { target.write_unaligned(sums[r][v]) };
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds keep the sums in registers")]
unsafe fn add_weights<S: Simd, const ROWS: usize, const N: usize>(
    simd: S,
    planes: &Planes,
    gradient: *const f32,
    totals: &mut [f32],
) {
    for terms in planes.terms.chunks(N) {
        let mut inputs = [planes.input.as_ptr(); N];
        for t in 0..N {
            inputs[t] = inputs[t].wrapping_add(terms[t.min(terms.len() - 1)][0]);
        }
        let mut sums = [[simd.splat_f32s(0.0); N]; ROWS];
        for &start in planes.vectors {
            let mut factors = [simd.splat_f32s(0.0); ROWS];
            for r in 0..ROWS {
                factors[r] = unsafe { read::<S>(gradient.add(r * planes.plane + start)) };
            }
            for t in 0..N {
                let values = unsafe { read::<S>(inputs[t].add(start)) };
                for r in 0..ROWS {
                    sums[r][t] = simd.mul_add_e_f32s(factors[r], values, sums[r][t]);
                }
            }
        }
        for t in 0..N {
            for r in 0..ROWS {
                if let Some([_, weight]) = terms.get(t) {
                    totals[r * planes.per_output + weight] += simd.reduce_sum_f32s(sums[r][t]);
                }
            }
        }
    }
}
