//! The GPU kernels of the activations. Each reads its inputs once and writes its outputs once, over an input if it can.

use super::Activation;
use crate::device::gpu::assert_one_type;
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;
#[cfg(feature = "cubecl")]
use {crate::device::gpu::prelude::*, crate::device::gpu::views::order_of, crate::raw::exactly};

fn over(inputs: &[Raw], places: &[usize]) -> Output {
    assert_one_type(inputs);
    Output { overwrites: places.to_vec(), ..Output::new(&inputs[0].shape(), Storage::AsFirst) }
}

/// Takes the input, and perhaps values to multiply the result by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Forward(pub Activation);

impl GpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        over(inputs, &[0]).into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, len) = (&inputs[0], inputs[0].meta.num_elements());
        let (y, views) =
            (Target::over(&[x], 0, order_of(x)), Views::new(order_of(x), len, &inputs));
        let (blocks, threads) = views.grid(len);
        kernels::lean_activation::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of_all(&inputs[1..]),
            views.of_target(&y),
            self.0,
            element_type(x),
        );
        vec![y.tensor]
    }
}

/// Takes the saved tensor and the output's gradient.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backward(pub Activation);

impl GpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        over(inputs, &[0, 1]).into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [saved, gradient] = &exactly(inputs);
        let (order, len) = (order_of(saved), saved.meta.num_elements());
        let (of_x, views) =
            (Target::over(&[saved, gradient], 0, order), Views::new(order, len, [saved, gradient]));
        let (blocks, threads) = views.grid(len);
        kernels::lean_activation_backward::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(saved),
            views.of(gradient),
            views.of_target(&of_x),
            self.0,
            element_type(saved),
        );
        vec![of_x.tensor]
    }
}

/// Takes the gate, the values and the output's gradient, and gives the gradients of the first two.
#[derive(Clone, Copy, Debug)]
pub(super) struct GateBackward(pub Activation);

impl GpuKernel for GateBackward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Needs { outputs: vec![over(inputs, &[0]), over(inputs, &[1, 2])], ..Default::default() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [gate, values, gradient] = &exactly(inputs);
        let (order, len) = (order_of(gate), gate.meta.num_elements());
        let (of_gate, of_values) =
            (Target::over(&[gate], 0, order), Target::over(&[values, gradient], 1, order));
        let views = Views::new(order, len, [gate, values, gradient]);
        let (blocks, threads) = views.grid(len);
        kernels::lean_gate_backward::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(gate),
            views.of(values),
            views.of(gradient),
            views.of_target(&of_gate),
            views.of_target(&of_values),
            self.0,
            element_type(gate),
        );
        vec![of_gate.tensor, of_values.tensor]
    }
}

#[cfg(feature = "cubecl")]
pub(crate) use kernels::{activated, slope_at_input};

#[cfg(feature = "cubecl")]
mod kernels {
    use super::Activation;
    use crate::device::gpu::prelude::*;
    use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

    const ROOT_OF_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const GELU_CUBIC: f32 = 0.044715;

    #[cube]
    fn sigmoid(x: f32) -> f32 {
        1.0f32 / (1.0f32 + (-x).exp())
    }

    /// Unlike `min` and `max`, it lets a NaN through, so that a diverged training shows.
    #[cube]
    fn within(x: f32, least: f32, most: f32) -> f32 {
        select(x < least, least, select(x > most, most, x))
    }

    /// `(1 + tanh(y)) / 2` is `sigmoid(2y)`.
    #[cube]
    fn gelu_tanh_gate(x: f32) -> f32 {
        sigmoid((x + x * x * x * GELU_CUBIC) * comptime!(2.0 * ROOT_OF_2_OVER_PI))
    }

    #[cube]
    fn normal_cdf(x: f32) -> f32 {
        (Erf::erf(x * FRAC_1_SQRT_2) + 1.0f32) * 0.5f32
    }

    #[cube]
    fn value(x: f32, #[comptime] activation: Activation) -> f32 {
        match comptime!(activation) {
            Activation::Relu => select(x < 0.0f32, 0.0f32, x),
            Activation::Relu6 => within(x, 0.0f32, 6.0f32),
            Activation::Gelu => x * normal_cdf(x),
            Activation::GeluTanh => x * gelu_tanh_gate(x),
            Activation::Silu => x * sigmoid(x),
            Activation::Sigmoid => sigmoid(x),
            // Some drivers' `tanh` overflows to NaN, well after it has reached 1.
            Activation::Tanh => within(x, -20.0f32, 20.0f32).tanh(),
            Activation::HardSwish => x * within(x / 6.0f32 + 0.5f32, 0.0f32, 1.0f32),
        }
    }

    /// The derivative, from the output or the input as [`Activation::keeps_output`] says.
    #[cube]
    fn slope(saved: f32, #[comptime] activation: Activation) -> f32 {
        match comptime!(activation) {
            Activation::Relu => select(saved <= 0.0f32, 0.0f32, 1.0f32),
            Activation::Relu6 => select(saved <= 0.0f32 || saved >= 6.0f32, 0.0f32, 1.0f32),
            Activation::Gelu => {
                let density = (saved * saved * -0.5f32).exp() * comptime!(0.5 * ROOT_OF_2_OVER_PI);
                normal_cdf(saved) + saved * density
            }
            Activation::GeluTanh => {
                let gate = gelu_tanh_gate(saved);
                let inner = (saved * saved * comptime!(3.0 * GELU_CUBIC) + 1.0f32)
                    * comptime!(2.0 * ROOT_OF_2_OVER_PI);
                gate + saved * gate * (1.0f32 - gate) * inner
            }
            Activation::Silu => {
                let gate = sigmoid(saved);
                gate + saved * gate * (1.0f32 - gate)
            }
            Activation::Sigmoid => saved * (1.0f32 - saved),
            Activation::Tanh => 1.0f32 - saved * saved,
            Activation::HardSwish => select(
                saved <= -3.0f32,
                0.0f32,
                select(saved >= 3.0f32, 1.0f32, saved / 3.0f32 + 0.5f32),
            ),
        }
    }

    #[cube]
    pub fn activated<N: Size>(
        x: Vector<f32, N>,
        #[comptime] activation: Activation,
    ) -> Vector<f32, N> {
        let mut y = x;
        #[unroll]
        for lane in 0..N::value() {
            y.insert(lane, value(x.extract(lane), activation));
        }
        y
    }

    #[cube]
    fn slopes<N: Size>(
        saved: Vector<f32, N>,
        #[comptime] activation: Activation,
    ) -> Vector<f32, N> {
        let mut all = saved;
        #[unroll]
        for lane in 0..N::value() {
            all.insert(lane, slope(saved.extract(lane), activation));
        }
        all
    }

    #[cube]
    pub fn slope_at_input<N: Size>(
        x: Vector<f32, N>,
        #[comptime] activation: Activation,
    ) -> Vector<f32, N> {
        let saved = if comptime!(activation.keeps_output()) { activated(x, activation) } else { x };
        slopes(saved, activation)
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_activation<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        factors: Sequence<LinearView<'_, Vector<F, N>>>,
        mut y: LinearViewMut<'_, Vector<F, N>>,
        #[comptime] activation: Activation,
        #[define(F)] _dtype: ElemType,
    ) {
        if y.is_in_bounds(ABSOLUTE_POS) {
            let mut result =
                activated(Vector::<f32, N>::cast_from(x.read(ABSOLUTE_POS)), activation);
            if comptime!(factors.len() > 0) {
                result *= Vector::cast_from(factors[0].read(ABSOLUTE_POS));
            }
            y.write(ABSOLUTE_POS, Vector::cast_from(result));
        }
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_activation_backward<F: Float, N: Size>(
        saved: LinearView<'_, Vector<F, N>>,
        gradient: LinearView<'_, Vector<F, N>>,
        mut of_x: LinearViewMut<'_, Vector<F, N>>,
        #[comptime] activation: Activation,
        #[define(F)] _dtype: ElemType,
    ) {
        if of_x.is_in_bounds(ABSOLUTE_POS) {
            let slope = slopes(Vector::<f32, N>::cast_from(saved.read(ABSOLUTE_POS)), activation);
            of_x.write(
                ABSOLUTE_POS,
                Vector::cast_from(slope * Vector::cast_from(gradient.read(ABSOLUTE_POS))),
            );
        }
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_gate_backward<F: Float, N: Size>(
        gate: LinearView<'_, Vector<F, N>>,
        values: LinearView<'_, Vector<F, N>>,
        gradient: LinearView<'_, Vector<F, N>>,
        mut of_gate: LinearViewMut<'_, Vector<F, N>>,
        mut of_values: LinearViewMut<'_, Vector<F, N>>,
        #[comptime] activation: Activation,
        #[define(F)] _dtype: ElemType,
    ) {
        if of_gate.is_in_bounds(ABSOLUTE_POS) {
            let x = Vector::<f32, N>::cast_from(gate.read(ABSOLUTE_POS));
            let value = Vector::<f32, N>::cast_from(values.read(ABSOLUTE_POS));
            let incoming = Vector::<f32, N>::cast_from(gradient.read(ABSOLUTE_POS));
            of_gate.write(
                ABSOLUTE_POS,
                Vector::cast_from(incoming * value * slope_at_input(x, activation)),
            );
            of_values.write(ABSOLUTE_POS, Vector::cast_from(incoming * activated(x, activation)));
        }
    }
}
