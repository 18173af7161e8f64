//! The GPU kernels of RMS norm. They read their inputs in any layout, and compute in `f32`.

use super::Norm;
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::{DynTensor, Raw, exactly};
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};
#[cfg(feature = "cubecl")]
use {crate::device::gpu::cube, burn_cubecl::tensor::CubeTensor};

/// Threads in a block. It is the most that WebGPU guarantees.
const THREADS: usize = 256;

pub(super) fn forward(norm: &Norm, x: DynTensor) -> Raw {
    let inputs = [x, norm.weights[0].clone()].map(Tensor::into_dispatch);
    let [y] = exactly(Forward { epsilon: norm.epsilon as f32 }.launch(inputs));
    y
}

/// The input's gradient and, if the weight trains, the weight's in `f32`.
pub(super) fn backward(
    norm: &Norm,
    x: DynTensor,
    gradient: DynTensor,
    weight_trains: bool,
) -> Vec<Raw> {
    let inputs = [x, gradient, norm.weights[0].clone()].map(Tensor::into_dispatch);
    let mut gradients = Backward { epsilon: norm.epsilon as f32, weight_trains }.launch(inputs);
    let partial_sums = gradients.split_off(1).into_iter();
    let total = |sums| Tensor::<2>::from_dispatch(sums).sum_dim(0).reshape([-1]).into_dispatch();
    gradients.extend(partial_sums.map(total));
    gradients
}

/// How the rows are spread over threads. A team of neighbouring threads shares each row, so that its reads are
/// coalesced, and a block has as many teams as fit.
struct Teams {
    rows: usize,
    width: usize,
    threads_per_team: usize,
}

impl Teams {
    fn new(shape: &[usize]) -> Self {
        const ELEMENTS_PER_READ: usize = 4;
        let (&width, outer) = shape.split_last().expect("a tensor has an axis");
        let threads_per_team = width.div_ceil(ELEMENTS_PER_READ).next_power_of_two().min(THREADS);
        Self { rows: outer.iter().product(), width, threads_per_team }
    }

    /// In the backward pass each team handles several rows, and keeps a partial sum of the weight's gradient.
    fn count_in_backward(&self) -> usize {
        /// This keeps the partial sums to an eighth of the input.
        const MIN_ROWS_PER_TEAM: usize = 8;
        /// Four blocks for each of an H100's 132 multiprocessors.
        const MAX_BLOCKS: usize = 4 * 132;
        let per_block = THREADS / self.threads_per_team;
        self.rows.div_ceil(per_block * MIN_ROWS_PER_TEAM).min(MAX_BLOCKS) * per_block
    }
}

/// Takes the input and the weight. It reads the input twice, the second time from cache, and writes once.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cubecl"), expect(dead_code, reason = "only `run` reads the settings"))]
struct Forward {
    epsilon: f32,
}

impl GpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Output { overwrites: vec![0], ..Output::new(&inputs[0].shape(), Storage::RowMajor) }.into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, weight] = exactly(inputs);
        let (teams, (y, y_view)) = (Teams::new(&x.shape()), cube::overwrite(&x, 0));
        let (blocks, threads) = kernels::grid(&y.client, teams.rows, teams.threads_per_team);
        let (tensors, dtypes) = ([&x, &weight, &y], [&x, &weight].map(cube::element_type));
        kernels::forward::launch(
            &y.client,
            blocks,
            threads,
            cube::address_type(&tensors),
            cube::vector_size(&tensors),
            x.into_linear_view(),
            weight.into_linear_view(),
            y_view,
            teams.rows,
            teams.width,
            self.epsilon,
            teams.threads_per_team,
            dtypes,
        );
        vec![y]
    }
}

/// Takes the input, the output's gradient and the weight. It gives the input's gradient and, if the weight
/// trains, each team's partial sum of the weight's gradient. It reads both large tensors twice, the second time
/// from cache, and writes one.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cubecl"), expect(dead_code, reason = "only `run` reads the settings"))]
struct Backward {
    epsilon: f32,
    weight_trains: bool,
}

impl Backward {
    /// The kernel takes the partial sums even where it leaves them alone.
    fn partial_sums(&self, teams: &Teams) -> [usize; 2] {
        [if self.weight_trains { teams.count_in_backward() } else { 1 }, teams.width]
    }
}

impl GpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let shape = inputs[0].shape();
        let dims @ [count, width] = self.partial_sums(&Teams::new(&shape));
        let mut needs =
            Needs::from(Output { overwrites: vec![1], ..Output::new(&shape, Storage::RowMajor) });
        match self.weight_trains {
            true => needs
                .outputs
                .push(Output { dtype: Some(DType::F32), ..Output::new(&dims, Storage::RowMajor) }),
            false => needs.scratch = (count * width * size_of::<f32>()) as u64,
        }
        needs
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, gradient, weight] = exactly(inputs);
        let (teams, (of_x, of_x_view)) = (Teams::new(&x.shape()), cube::overwrite(&gradient, 1));
        let sums = cube::allocate(&x, &self.partial_sums(&teams), DType::F32);
        let count = teams.count_in_backward();
        let (blocks, threads) = kernels::grid(&x.client, count, teams.threads_per_team);
        let (tensors, dtypes) =
            ([&x, &gradient, &weight, &of_x, &sums], [&x, &weight].map(cube::element_type));
        kernels::backward::launch(
            &of_x.client,
            blocks,
            threads,
            cube::address_type(&tensors),
            cube::vector_size(&tensors),
            x.into_linear_view(),
            gradient.into_linear_view(),
            weight.into_linear_view(),
            of_x_view,
            sums.clone().into_linear_view(),
            teams.rows,
            teams.width,
            count,
            self.epsilon,
            teams.threads_per_team,
            self.weight_trains,
            dtypes,
        );
        [of_x].into_iter().chain(self.weight_trains.then_some(sums)).collect()
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use super::THREADS;
    use cubecl::prelude::*;
    use cubecl::std::tensor::layout::linear::{LinearView, LinearViewMut};

    /// Enough blocks for so many teams. A team is one row of its block's threads.
    pub fn grid(client: &Client, teams: usize, threads_per_team: usize) -> (CubeCount, CubeDim) {
        let threads = CubeDim::new_2d(threads_per_team as u32, (THREADS / threads_per_team) as u32);
        (cubecl::calculate_cube_count_elemwise(client, teams * threads_per_team, threads), threads)
    }

    #[cube]
    fn team_index() -> usize {
        CUBE_POS * CUBE_DIM_Y as usize + UNIT_POS_Y as usize
    }

    /// The sum of `value` over a team. Every thread of the block must call it.
    #[cube]
    fn team_sum<N: Size>(value: Vector<f32, N>, #[comptime] threads_per_team: usize) -> f32 {
        let mut sums = Shared::<[f32]>::new_slice(THREADS);
        let (thread, member) = (UNIT_POS as usize, UNIT_POS_X as usize);
        sums[thread] = Vector::vector_sum(value);
        sync_cube();
        #[unroll]
        for level in 0..comptime!(threads_per_team.ilog2() as usize) {
            let half = comptime!(threads_per_team >> (level + 1));
            if member < half {
                let other = sums[thread + half];
                sums[thread] += other;
            }
            sync_cube();
        }
        let total = sums[thread - member];
        sync_cube();
        total
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn forward<F: Float, W: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        weight: LinearView<'_, Vector<W, N>>,
        mut y: LinearViewMut<'_, Vector<F, N>>,
        rows: usize,
        width: usize,
        epsilon: f32,
        #[comptime] threads_per_team: usize,
        #[define(F, W)] _dtypes: [ElemType; 2],
    ) {
        let (row, vectors) = (team_index(), width / N::value());
        // A team with no row still has to reach the barriers.
        let (start, end) = (row * vectors, select(row < rows, vectors, 0));
        let mut squares = Vector::<f32, N>::zeroed();
        for column in range_stepped(UNIT_POS_X as usize, end, threads_per_team) {
            let value = Vector::<f32, N>::cast_from(x.read(start + column));
            squares += value * value;
        }
        let inverse = 1.0 / (team_sum(squares, threads_per_team) / width as f32 + epsilon).sqrt();
        for column in range_stepped(UNIT_POS_X as usize, end, threads_per_team) {
            let normalised =
                Vector::<f32, N>::cast_from(x.read(start + column)) * Vector::new(inverse);
            y.write(
                start + column,
                Vector::cast_from(normalised * Vector::cast_from(weight.read(column))),
            );
        }
    }

    /// With `n = x / rms` and `s = gradient · weight`, the input's gradient is `(s − n · mean(s · n)) / rms`, and
    /// the weight's is the sum of `gradient · n` over the rows.
    #[cube(launch, address_type = "dynamic")]
    pub fn backward<F: Float, W: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        gradient: LinearView<'_, Vector<F, N>>,
        weight: LinearView<'_, Vector<W, N>>,
        mut of_x: LinearViewMut<'_, Vector<F, N>>,
        mut partial_sums: LinearViewMut<'_, Vector<f32, N>>,
        rows: usize,
        width: usize,
        teams: usize,
        epsilon: f32,
        #[comptime] threads_per_team: usize,
        #[comptime] weight_trains: bool,
        #[define(F, W)] _dtypes: [ElemType; 2],
    ) {
        let (team, vectors) = (team_index(), width / N::value());
        if weight_trains {
            for column in range_stepped(UNIT_POS_X as usize, vectors, threads_per_team) {
                partial_sums.write(team * vectors + column, Vector::zeroed());
            }
        }
        for first_row in range_stepped(0, rows, teams) {
            let row = first_row + team;
            // A team with no row still has to reach the barriers.
            let (start, end) = (row * vectors, select(row < rows, vectors, 0));
            let mut squares = Vector::<f32, N>::zeroed();
            let mut alignment = Vector::<f32, N>::zeroed();
            for column in range_stepped(UNIT_POS_X as usize, end, threads_per_team) {
                let value = Vector::<f32, N>::cast_from(x.read(start + column));
                let incoming = Vector::<f32, N>::cast_from(gradient.read(start + column));
                squares += value * value;
                alignment += value * incoming * Vector::cast_from(weight.read(column));
            }
            let inverse =
                1.0 / (team_sum(squares, threads_per_team) / width as f32 + epsilon).sqrt();
            let slope = team_sum(alignment, threads_per_team) / width as f32 * inverse;
            for column in range_stepped(UNIT_POS_X as usize, end, threads_per_team) {
                let normalised =
                    Vector::<f32, N>::cast_from(x.read(start + column)) * Vector::new(inverse);
                let incoming = Vector::<f32, N>::cast_from(gradient.read(start + column));
                let scaled = incoming * Vector::cast_from(weight.read(column));
                let result = (scaled - normalised * Vector::new(slope)) * Vector::new(inverse);
                of_x.write(start + column, Vector::cast_from(result));
                if weight_trains {
                    let at = team * vectors + column;
                    let total = partial_sums.read(at) + incoming * normalised;
                    partial_sums.write(at, total);
                }
            }
        }
    }
}
