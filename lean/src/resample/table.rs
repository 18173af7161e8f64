//! Which inputs of one axis each output takes, and how much of each.

use std::ops::Range;

/// How a pool or a resize maps one axis.
#[derive(Clone, Copy, Debug)]
pub enum Map {
    /// The mean of a window, in which padding counts as zeros.
    Average {
        /// The window's length.
        kernel: usize,
        /// The distance between windows.
        stride: usize,
        /// The zeros on each side.
        padding: usize,
    },
    /// The mean of windows that cover the axis evenly.
    Adaptive,
    /// The nearest value.
    Nearest,
    /// Linear interpolation.
    Linear {
        /// PyTorch's `align_corners`.
        aligns_corners: bool,
    },
}

impl Map {
    /// Whether it is the identity where it does not change the size.
    pub(super) fn keeps_its_size_as_is(self) -> bool {
        !matches!(self, Self::Average { kernel: 2.., .. })
    }

    /// No output takes more inputs.
    pub(super) fn widest(self, [inputs, outputs]: [usize; 2]) -> usize {
        let most = match self {
            Self::Average { kernel, .. } => kernel,
            Self::Adaptive => inputs / outputs + 2,
            Self::Nearest => 1,
            Self::Linear { .. } => 2,
        };
        most.min(inputs)
    }

    /// Adds the weights of an output's inputs, and gives the first of those. It never falls from one output to the next.
    fn weigh(self, at: usize, [inputs, outputs]: [usize; 2], weights: &mut Vec<f32>) -> usize {
        let ratio = inputs as f64 / outputs as f64;
        let (taken, count) = match self {
            Self::Average { kernel, stride, padding } => (
                (at * stride).saturating_sub(padding)..(at * stride + kernel - padding).min(inputs),
                kernel,
            ),
            Self::Adaptive => {
                let taken = at * inputs / outputs..((at + 1) * inputs).div_ceil(outputs);
                (taken.clone(), taken.len())
            }
            Self::Nearest => {
                let nearest = ((at as f64 * ratio) as usize).min(inputs - 1);
                (nearest..nearest + 1, 1)
            }
            Self::Linear { aligns_corners } => {
                let place = match aligns_corners {
                    true => at as f64 * ((inputs - 1) as f64 / (outputs - 1).max(1) as f64),
                    false => ((at as f64 + 0.5) * ratio - 0.5).max(0.0),
                };
                let below = (place as usize).min(inputs - 1);
                if below + 1 < inputs && inputs != outputs {
                    let share = (place - below as f64) as f32;
                    weights.extend([1.0 - share, share]);
                    return below;
                }
                (below..below + 1, 1)
            }
        };
        weights.extend(taken.clone().map(|_| (count as f32).recip()));
        taken.start
    }
}

/// A row for each output: its first input, and where its weights end.
pub(super) struct Table {
    rows: Vec<[u32; 2]>,
    weights: Vec<f32>,
    pub is_identity: bool,
}

impl Table {
    /// The bytes of a table, and of its transposed form.
    pub fn bytes(map: Map, sizes @ [inputs, outputs]: [usize; 2]) -> [usize; 2] {
        [outputs, inputs].map(|rows| 8 * rows + 4 * outputs * map.widest(sizes))
    }

    pub fn new(map: Map, sizes @ [inputs, outputs]: [usize; 2]) -> Self {
        let mut weights = Vec::with_capacity(outputs * map.widest(sizes));
        let row = |at| [map.weigh(at, sizes, &mut weights) as u32, weights.len() as u32];
        let rows = Vec::from_iter((0..outputs).map(row));
        let is_own =
            |(at, row): (u32, &[u32; 2])| *row == [at, at + 1] && weights[at as usize] == 1.0;
        Self { is_identity: inputs == outputs && (0..).zip(&rows).all(is_own), rows, weights }
    }

    /// With a row for each input.
    pub fn transposed(&self, inputs: usize) -> Self {
        let (mut weights, mut first) = (Vec::with_capacity(self.weights.capacity()), 0);
        let row = |input: usize| {
            while first < self.rows.len() && self.row(first).0.end <= input {
                first += 1;
            }
            let readers = (first..self.rows.len()).map(|output| self.row(output));
            let readers = readers.take_while(|(taken, _)| taken.start <= input);
            weights.extend(readers.map(|(taken, own)| own[input - taken.start]));
            [first as u32, weights.len() as u32]
        };
        Self { rows: (0..inputs).map(row).collect(), weights, ..*self }
    }

    /// Each row's first input and its weights.
    #[inline(always)]
    pub fn all(&self) -> impl Iterator<Item = (usize, &[f32])> {
        let mut start = 0;
        self.rows.iter().map(move |&[first, end]| {
            (
                first as usize,
                &self.weights[std::mem::replace(&mut start, end as usize)..end as usize],
            )
        })
    }

    #[inline(always)]
    pub fn row(&self, at: usize) -> (Range<usize>, &[f32]) {
        let ([first, end], start) =
            (self.rows[at], at.checked_sub(1).map_or(0, |at| self.rows[at][1]));
        (
            first as usize..(first + end - start) as usize,
            &self.weights[start as usize..end as usize],
        )
    }
}
