//! The GPU kernels of an LSTM and a GRU. For each token, a pass launches the backend's matmul and one kernel.
//! Their inputs and outputs are those of the CPU kernels.

use super::{GATES, Scan};
use crate::device::gpu::assert_one_type;
#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Views, allocate, element_type};
#[cfg(feature = "cubecl")]
use crate::device::gpu::views::writable;
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;

fn needs(scan: Scan, inputs: &[Raw], sequences: usize) -> Needs {
    assert_one_type(inputs);
    let Scan { batch, tokens, units, .. } = scan;
    let over = |input: usize| Output {
        overwrites: vec![input],
        ..Output::new(&inputs[input].shape(), Storage::RowMajor)
    };
    let sequences = vec![Output::new(&[batch, tokens, units], Storage::RowMajor); sequences];
    Needs {
        scratch: (batch * GATES * units * inputs[0].dtype().size()) as u64,
        outputs: [&[over(0)], &sequences[..], &[over(2), over(3)]].concat(),
        ..Default::default()
    }
}

/// `left · right`, written into `product`.
#[cfg(feature = "cubecl")]
fn multiply(left: &CubeTensor, right: &CubeTensor, product: &CubeTensor) {
    use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
    matmul(
        left.clone(),
        right.clone(),
        Some(product.clone()),
        MatmulStrategy::default(),
        left.dtype,
    )
    .expect("the backend has a matmul for every shape");
}

/// A part of the state that a kernel and a matmul may both write to.
#[cfg(feature = "cubecl")]
fn state(given: CubeTensor) -> CubeTensor {
    writable(burn_cubecl::kernel::into_contiguous(given))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Forward(pub Scan);

impl GpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        needs(self.0, inputs, 2)
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let Scan { batch, tokens, units, is_lstm, .. } = self.0;
        let [gates, weight, hidden, carried] = crate::raw::exactly(inputs);
        let (gates, hidden, carried) = (writable(gates), state(hidden), state(carried));
        let new = |dims: &[usize]| allocate(&gates, dims, gates.dtype, Storage::RowMajor);
        let ([befores, outputs], product) =
            ([(); 2].map(|()| new(&[batch, tokens, units])), new(&[batch, GATES * units]));
        let views = Views::new(Storage::RowMajor, 1, [&gates]);
        for token in self.0.steps() {
            multiply(&hidden, &weight, &product);
            let (blocks, threads) = views.grid(batch * units);
            kernels::lean_recurrent_step::launch(
                &views.client,
                blocks,
                threads,
                views.address_type,
                views.of(&gates),
                views.of(&product),
                views.of(&hidden),
                views.of(&carried),
                views.of(&befores),
                views.of(&outputs),
                token,
                tokens,
                units,
                is_lstm,
                element_type(&gates),
            );
        }
        vec![gates, befores, outputs, hidden, carried]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Backward(pub Scan);

impl GpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        needs(self.0, inputs, 0)
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let Scan { batch, tokens, units, is_lstm, .. } = self.0;
        let [gates, weight, of_hidden, of_carried, befores, of_outputs] =
            crate::raw::exactly(inputs);
        let (gates, of_hidden, of_carried) = (writable(gates), state(of_hidden), state(of_carried));
        let of_sums = allocate(&gates, &[batch, GATES * units], gates.dtype, Storage::RowMajor);
        let (views, transposed) = (
            Views::new(Storage::RowMajor, 1, [&gates]),
            burn_cubecl::ops::permute(weight, &[1, 0]),
        );
        for token in self.0.steps().rev() {
            let (blocks, threads) = views.grid(batch * units);
            kernels::lean_recurrent_step_back::launch(
                &views.client,
                blocks,
                threads,
                views.address_type,
                views.of(&gates),
                views.of(&of_sums),
                views.of(&of_hidden),
                views.of(&of_carried),
                views.of(&befores),
                views.of(&of_outputs),
                token,
                tokens,
                units,
                is_lstm,
                element_type(&gates),
            );
            multiply(&of_sums, &transposed, &of_hidden);
        }
        vec![gates, of_hidden, of_carried]
    }
}

/// A thread has one unit of one sample.
#[cfg(feature = "cubecl")]
mod kernels {
    use super::GATES;
    use crate::device::gpu::prelude::*;

    #[cube]
    fn sigmoid(x: f32) -> f32 {
        let tail = (-x.abs()).exp();
        select(x < 0.0, tail, 1.0f32) / (1.0 + tail)
    }

    /// Some GPUs overflow in the `tanh` of a large number.
    #[cube]
    fn squash(x: f32) -> f32 {
        select(x.abs() > 10.0, select(x < 0.0, -1.0f32, 1.0f32), x.tanh())
    }

    /// `product` is the hidden state's share of the gates' sums.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_recurrent_step<F: Float>(
        mut gates: LinearViewMut<'_, F>,
        product: LinearView<'_, F>,
        mut hidden: LinearViewMut<'_, F>,
        mut carried: LinearViewMut<'_, F>,
        mut befores: LinearViewMut<'_, F>,
        mut outputs: LinearViewMut<'_, F>,
        token: usize,
        tokens: usize,
        units: usize,
        #[comptime] is_lstm: bool,
        #[define(F)] _dtype: ElemType,
    ) {
        if hidden.is_in_bounds(ABSOLUTE_POS) {
            let (sample, unit) = (ABSOLUTE_POS / units, ABSOLUTE_POS % units);
            let row = sample * tokens + token;
            let mut own = Array::<f32>::new(GATES);
            #[unroll]
            for gate in 0..GATES {
                own[gate] = f32::cast_from(gates.read((row * GATES + gate) * units + unit))
                    + f32::cast_from(product.read((sample * GATES + gate) * units + unit));
            }
            befores.write(row * units + unit, carried.read(ABSOLUTE_POS));
            let mut value = f32::cast_from(carried.read(ABSOLUTE_POS));
            own[0] = sigmoid(own[0]);
            own[1] = sigmoid(own[1]);
            let output = if is_lstm {
                own[2] = sigmoid(own[2]);
                own[3] = squash(own[3]);
                value = own[1] * value + own[0] * own[3];
                own[2] * squash(value)
            } else {
                own[2] = squash(own[2] + own[1] * own[3]);
                value = own[2] + own[0] * (value - own[2]);
                value + 0.0
            };
            #[unroll]
            for gate in 0..GATES {
                gates.write((row * GATES + gate) * units + unit, F::cast_from(own[gate]));
            }
            carried.write(ABSOLUTE_POS, F::cast_from(value));
            hidden.write(ABSOLUTE_POS, F::cast_from(output));
            outputs.write(row * units + unit, F::cast_from(output));
        }
    }

    /// It writes the sums' gradients twice: over the gates, and into `of_sums` for this token's matmul.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_recurrent_step_back<F: Float>(
        mut gates: LinearViewMut<'_, F>,
        mut of_sums: LinearViewMut<'_, F>,
        of_hidden: LinearView<'_, F>,
        mut of_carried: LinearViewMut<'_, F>,
        befores: LinearView<'_, F>,
        of_outputs: LinearView<'_, F>,
        token: usize,
        tokens: usize,
        units: usize,
        #[comptime] is_lstm: bool,
        #[define(F)] _dtype: ElemType,
    ) {
        if of_hidden.is_in_bounds(ABSOLUTE_POS) {
            let (sample, unit) = (ABSOLUTE_POS / units, ABSOLUTE_POS % units);
            let row = sample * tokens + token;
            let mut own = Array::<f32>::new(GATES);
            #[unroll]
            for gate in 0..GATES {
                own[gate] = f32::cast_from(gates.read((row * GATES + gate) * units + unit));
            }
            let before = f32::cast_from(befores.read(row * units + unit));
            let of_output = f32::cast_from(of_hidden.read(ABSOLUTE_POS))
                + f32::cast_from(of_outputs.read(row * units + unit));
            let of_value = f32::cast_from(of_carried.read(ABSOLUTE_POS));
            let mut found = Array::<f32>::new(GATES);
            let of_before = if is_lstm {
                let (input, forget, output, candidate) = (own[0], own[1], own[2], own[3]);
                let squashed = squash(forget * before + input * candidate);
                let of_cell = of_value + of_output * output * (1.0 - squashed * squashed);
                found[0] = of_cell * candidate * input * (1.0 - input);
                found[1] = of_cell * before * forget * (1.0 - forget);
                found[2] = of_output * squashed * output * (1.0 - output);
                found[3] = of_cell * input * (1.0 - candidate * candidate);
                of_cell * forget
            } else {
                let (update, reset, candidate, from_hidden) = (own[0], own[1], own[2], own[3]);
                let of_state = of_output + of_value;
                let of_candidate = of_state * (1.0 - update) * (1.0 - candidate * candidate);
                found[0] = of_state * (before - candidate) * update * (1.0 - update);
                found[1] = of_candidate * from_hidden * reset * (1.0 - reset);
                found[2] = of_candidate;
                found[3] = of_candidate * reset;
                of_state * update
            };
            #[unroll]
            for gate in 0..GATES {
                gates.write((row * GATES + gate) * units + unit, F::cast_from(found[gate]));
                of_sums.write((sample * GATES + gate) * units + unit, F::cast_from(found[gate]));
            }
            of_carried.write(ABSOLUTE_POS, F::cast_from(of_before));
        }
    }
}
