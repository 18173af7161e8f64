//! Sums down the columns of a matrix, such as over all positions of a channels-last image.
//!
//! Neighbouring threads take neighbouring columns, so reads are coalesced. There are seldom enough columns to fill
//! a GPU, so the rows are split among blocks, and a second launch adds up the blocks' partial sums.

use super::{BLOCKS_TO_FILL, GpuKernel, MAX_VECTOR, THREADS, words};
use crate::raw::Raw;
use burn::backend::TensorMetadata;
use burn_repro_recorder::{Needs, Output, Storage};

/// `sets` matrices, each of which is summed by itself.
#[derive(Clone, Copy)]
pub(crate) struct Columns {
    pub sets: usize,
    pub rows: usize,
    pub width: usize,
    /// Blocks that share each column of a set.
    pub splits: usize,
    /// Threads of a block that lie side by side in a row.
    pub lanes: usize,
}

impl Columns {
    pub fn new(sets: usize, rows: usize, width: usize) -> Self {
        const WARP: usize = 32;
        /// This keeps the partial sums far smaller than the matrix.
        const MIN_ROWS_PER_THREAD: usize = 8;
        let vectors = width.div_ceil(MAX_VECTOR);
        let lanes = vectors.next_power_of_two().min(WARP);
        let to_fill = BLOCKS_TO_FILL.div_ceil(sets * vectors.div_ceil(lanes));
        let splits = to_fill.min(rows.div_ceil(THREADS / lanes * MIN_ROWS_PER_THREAD));
        Self { sets, rows, width, splits, lanes }
    }

    /// The number of partial sums, for one quantity that is summed.
    pub fn partial_sums(&self) -> usize {
        self.splits * self.sets * self.width
    }
}

/// Takes `[batch, channels, ..]`, and gives the sum of each channel. It reads the tensor once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChannelSums;

fn channels(dims: &[usize]) -> Columns {
    Columns::new(1, dims.iter().product::<usize>() / dims[1], dims[1])
}

impl GpuKernel for ChannelSums {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let columns = channels(&inputs[0].shape());
        let scratch = if columns.splits > 1 { words(columns.partial_sums()) } else { 0 };
        Needs { scratch, ..Output::new(&[columns.width], Storage::RowMajor).into() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<super::prelude::CubeTensor>) -> Vec<super::prelude::CubeTensor> {
        use super::views::allocate;
        let (x, columns) = (&inputs[0], channels(&inputs[0].shape()));
        let sums = allocate(x, &[columns.width], x.dtype, Storage::RowMajor);
        if columns.splits == 1 {
            kernels::launch_sums(columns, x, &sums, Storage::ChannelsLast);
        } else {
            let dims = [columns.splits, columns.width];
            let partial = allocate(x, &dims, burn::tensor::DType::F32, Storage::RowMajor);
            kernels::launch_sums(columns, x, &partial, Storage::ChannelsLast);
            add_up(&partial, &sums, Storage::RowMajor);
        }
        vec![sums]
    }
}

#[cfg(feature = "cubecl")]
pub(crate) use kernels::{Matrices, add_up, column_sum, shared_sums};

#[cfg(feature = "cubecl")]
mod kernels {
    use super::{Columns, Storage, THREADS};
    use crate::device::gpu::prelude::*;

    /// [`Columns`] as a kernel sees it, where a column is one vector wide.
    #[derive(CubeLaunch, CubeType)]
    pub struct Matrices {
        pub sets: usize,
        pub rows: usize,
        pub vectors: usize,
        pub splits: usize,
    }

    /// What one thread sums: a column's rows from `first_row` to `end`, in steps of `step`.
    #[derive(CubeType)]
    pub struct Share {
        pub set: usize,
        pub split: usize,
        pub column: usize,
        pub first_row: usize,
        /// It is 0 for a thread beyond the matrices, which still has to reach the barriers.
        pub end: usize,
        pub step: usize,
        /// Whether this thread writes the block's sum.
        pub writes: bool,
        /// Where that sum goes in `[splits, sets, columns]`.
        pub place: usize,
    }

    #[cube]
    impl Matrices {
        pub fn share(&self) -> Share {
            let (lanes, depth) = (CUBE_DIM_X as usize, CUBE_DIM_Y as usize);
            let tiles = self.vectors.div_ceil(lanes);
            let column = CUBE_POS % tiles * lanes + UNIT_POS_X as usize;
            let (set, split) = (CUBE_POS / tiles % self.sets, CUBE_POS / tiles / self.sets);
            let is_inside = column < self.vectors && split < self.splits;
            Share {
                set,
                split,
                column,
                first_row: split * depth + UNIT_POS_Y as usize,
                end: select(is_inside, self.rows, 0),
                step: self.splits * depth,
                writes: is_inside && UNIT_POS_Y == 0,
                place: (split * self.sets + set) * self.vectors + column,
            }
        }

        /// The number of vectors in one quantity's partial sums.
        pub fn partial_sums(&self) -> usize {
            self.splits * self.sets * self.vectors
        }
    }

    impl Columns {
        pub fn grid(&self, views: &Views) -> (CubeCount, CubeDim, MatricesLaunch) {
            let vectors = self.width / views.vector_size;
            (
                views.blocks(self.sets * self.splits * vectors.div_ceil(self.lanes)),
                CubeDim::new_2d(self.lanes as u32, (THREADS / self.lanes) as u32),
                MatricesLaunch::new(self.sets, self.rows, vectors, self.splits),
            )
        }
    }

    #[cube]
    pub fn shared_sums<N: Size>() -> Shared<[Vector<f32, N>]> {
        Shared::<[Vector<f32, N>]>::new_slice(THREADS)
    }

    /// The sum of `value` over the block's threads that have this column. Every thread of the block must call it.
    #[cube]
    pub fn column_sum<N: Size>(
        sums: &mut Shared<[Vector<f32, N>]>,
        value: Vector<f32, N>,
        #[comptime] lanes: usize,
    ) -> Vector<f32, N> {
        let thread = UNIT_POS as usize;
        sums[thread] = value;
        sync_cube();
        #[unroll]
        for level in 0..comptime!((THREADS / lanes).ilog2() as usize) {
            let half = comptime!(THREADS >> (level + 1));
            if thread < half {
                let other = sums[thread + half];
                sums[thread] += other;
            }
            sync_cube();
        }
        let total = sums[UNIT_POS_X as usize];
        sync_cube();
        total
    }

    /// Adds the rows of the matrix `partial` into `total`, whose elements are taken in `order`.
    pub fn add_up(partial: &CubeTensor, total: &CubeTensor, order: Storage) {
        let (rows, width) = (partial.meta.shape()[0], partial.meta.shape()[1]);
        launch_sums(Columns { splits: 1, ..Columns::new(1, rows, width) }, partial, total, order);
    }

    pub(super) fn launch_sums(columns: Columns, x: &CubeTensor, sums: &CubeTensor, order: Storage) {
        let views = Views::new(order, columns.width, [x, sums]);
        let (blocks, threads, matrices) = columns.grid(&views);
        lean_column_sums::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(sums),
            matrices,
            columns.lanes,
            [x, sums].map(element_type),
        );
    }

    #[cube(launch, address_type = "dynamic")]
    fn lean_column_sums<F: Float, S: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        mut sums: LinearViewMut<'_, Vector<S, N>>,
        matrices: Matrices,
        #[comptime] lanes: usize,
        #[define(F, S)] _dtypes: [ElemType; 2],
    ) {
        let share = matrices.share();
        let mut sum = Vector::<f32, N>::zeroed();
        for row in range_stepped(share.first_row, share.end, share.step) {
            sum += Vector::cast_from(x.read(row * matrices.vectors + share.column));
        }
        let total = column_sum(&mut shared_sums::<N>(), sum, lanes);
        if share.writes {
            sums.write(share.place, Vector::cast_from(total));
        }
    }
}
