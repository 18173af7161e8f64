//! The GPU kernels of the element-wise losses. The gradient waits for the backward pass, which knows the loss's scale.

use crate::device::gpu::{BLOCKS_TO_FILL, MAX_VECTOR, THREADS};
#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeDim, prelude::CubeTensor, views};
use crate::device::{GpuKernel, Needs, Output};
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank};
use burn::backend::TensorMetadata;
use burn::tensor::Tensor;

/// The binary cross entropy if `is_logistic`, and else the mean squared error.
pub(super) fn loss(is_logistic: bool, x: DynTensor, targets: Raw) -> Tensor<1> {
    let (x, source) = graph::split(x);
    let (dtype, inputs) = (x.dtype(), [x.into_dispatch(), targets]);
    let saved = source.is_tracked().then(|| inputs.clone());
    let loss = any_rank(Forward { is_logistic }.launch_one(inputs)).sum().cast(dtype);
    graph::attach(vec![source], loss, move |factor| {
        let inputs = saved
            .expect("a tracked op saves its inputs")
            .into_iter()
            .chain([factor.into_dispatch()]);
        vec![Some(Backward { is_logistic }.launch_one(inputs))]
    })
}

fn blocks(len: usize) -> usize {
    len.div_ceil(THREADS * MAX_VECTOR).min(BLOCKS_TO_FILL)
}

/// Takes the values and the targets, reads them once, and gives each block's share of the loss.
#[derive(Clone, Copy, Debug)]
struct Forward {
    is_logistic: bool,
}

impl GpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Output::floats(blocks(inputs[0].shape().num_elements())).into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, targets, len) = (&inputs[0], &inputs[1], inputs[0].meta.num_elements());
        let shares = views::allocate(
            x,
            &[blocks(len)],
            burn::tensor::DType::F32,
            crate::device::Storage::RowMajor,
        );
        let views = views::Views::new(views::order_of(x), len, &inputs);
        kernels::lean_loss::launch(
            &views.client,
            views.blocks(blocks(len)),
            CubeDim::new_1d(THREADS as u32),
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(targets),
            views.of(&shares),
            (len as f32).recip(),
            f32::NAN,
            self.is_logistic,
            [x, targets].map(views::element_type),
        );
        vec![shares]
    }
}

/// Also takes the loss's gradient. It reads both tensors once, and overwrites the values.
#[derive(Clone, Copy, Debug)]
struct Backward {
    is_logistic: bool,
}

impl GpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Needs::rewriting(0, &inputs[0].shape(), &[])
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, targets, factor] = &crate::raw::exactly(inputs);
        let (order, len) = (views::order_of(x), x.meta.num_elements());
        let (of_x, views) =
            (views::Target::over(&[x], 0, order), views::Views::new(order, len, [x, targets]));
        let (blocks, threads) = views.grid(len);
        kernels::lean_loss_backward::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(targets),
            views.of(factor),
            views.of_target(&of_x),
            (len as f32).recip(),
            self.is_logistic,
            [x, targets].map(views::element_type),
        );
        vec![of_x.tensor]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::{THREADS, teams::team_sum};

    /// `not_a_number` is an argument because WGSL has no such literal.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_loss<F: Float, T: Numeric, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        targets: LinearView<'_, Vector<T, N>>,
        mut shares: LinearViewMut<'_, f32>,
        share: f32,
        not_a_number: f32,
        #[comptime] is_logistic: bool,
        #[define(F, T)] _dtypes: [ElemType; 2],
    ) {
        let mut sum = 0.0f32;
        for at in range_stepped(ABSOLUTE_POS, x.shape(), shares.shape() * THREADS) {
            let (values, wanted) = (
                Vector::<f32, N>::cast_from(x.read(at)),
                Vector::<f32, N>::cast_from(targets.read(at)),
            );
            #[unroll]
            for lane in 0..N::value() {
                let (value, target) = (values.extract(lane), wanted.extract(lane));
                if is_logistic {
                    let loss = max(value, 0.0f32) - target * value + (-value.abs()).exp().log1p();
                    sum += select(target == 0.0f32 || target == 1.0f32, loss, not_a_number);
                } else {
                    sum += (value - target) * (value - target);
                }
            }
        }
        let total = team_sum(sum, THREADS);
        if UNIT_POS == 0 && shares.is_in_bounds(CUBE_POS) {
            shares.write(CUBE_POS, total * share);
        }
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_loss_backward<F: Float, T: Numeric, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        targets: LinearView<'_, Vector<T, N>>,
        factor: LinearView<'_, F>,
        mut of_x: LinearViewMut<'_, Vector<F, N>>,
        share: f32,
        #[comptime] is_logistic: bool,
        #[define(F, T)] _dtypes: [ElemType; 2],
    ) {
        if of_x.is_in_bounds(ABSOLUTE_POS) {
            let values = Vector::<f32, N>::cast_from(x.read(ABSOLUTE_POS));
            let wanted = Vector::<f32, N>::cast_from(targets.read(ABSOLUTE_POS));
            let one = Vector::<f32, N>::new(1.0f32);
            let slope = if is_logistic {
                one / (one + (-values).exp()) - wanted
            } else {
                (values - wanted) * Vector::new(2.0f32)
            };
            of_x.write(
                ABSOLUTE_POS,
                Vector::cast_from(slope * Vector::new(share * f32::cast_from(factor.read(0)))),
            );
        }
    }
}
