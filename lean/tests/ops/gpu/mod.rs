//! The GPU kernels against their portable forms in f64 on the CPU, over seeded shapes, layouts and types.

mod dropout;
mod layers;
mod optimizer;
mod spatial;

use crate::common::{cpu, devices, values};
use burn::prelude::*;
use burn::tensor::DType;
use fastrand::Rng;

pub struct Case {
    pub rng: Rng,
    pub device: Device,
    pub dtype: DType,
}

/// The cases take turns at the types that the device has.
pub fn for_each_gpu_case(cases: u64, check: impl Fn(&mut Case)) {
    let (_guard, devices) = devices();
    for device in devices.iter().filter(|device| burn_lean::has_gpu_kernels(device)) {
        let all = [DType::F32, DType::F16, DType::F32, DType::BF16];
        let dtypes = all.map(|dtype| if device.supports_dtype(dtype) { dtype } else { DType::F32 });
        let first: u64 =
            std::env::var("BURN_TEST_FIRST_SEED").map_or(0, |text| text.parse().unwrap());
        for seed in first..first + cases {
            let dtype = dtypes[seed as usize % 4];
            println!("case {seed} in {dtype:?} on {device:?}");
            device.seed(seed);
            check(&mut Case { rng: Rng::with_seed(seed), device: device.clone(), dtype });
        }
    }
}

/// By relative L2 error. Tensors that are all but zero count as if each element were 0.02.
fn error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let pairs = || {
        found
            .iter()
            .zip(expected)
            .map(|(found, expected)| [found, expected].map(|own| f64::from(*own)))
    };
    let size = pairs().map(|[_, expected]| expected * expected).sum::<f64>();
    let apart = pairs().map(|[found, expected]| (found - expected).powi(2)).sum::<f64>();
    (apart / size.max(4e-4 * expected.len() as f64)).sqrt()
}

/// A few roundings to the type. CUDA's matmuls round f32 to TF32, which has the precision of f16.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F32 if std::env::var("BURN_TEST_BACKEND").as_deref() != Ok("cuda") => 5e-5,
        DType::BF16 => 9e-3,
        _ => 3e-3,
    }
}

#[test]
fn a_mistake_of_one_percent_fails_in_every_type() {
    let expected = [0.03, -0.02, 0.05];
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        assert!(error(&expected.map(|value| value * 1.01), &expected) > tolerance(dtype));
    }
}

/// While it lives, ops have a workspace of 4 KiB, so that small tensors take several blocks.
pub struct SmallWorkspace;

impl SmallWorkspace {
    pub fn begin() -> Self {
        burn_lean::imitate_buffer_limit(16 << 10);
        Self
    }
}

impl Drop for SmallWorkspace {
    fn drop(&mut self) {
        burn_lean::imitate_buffer_limit(u64::MAX);
    }
}

impl Case {
    /// Sizes of 1 and multiples of the vector width come often.
    pub fn size(&mut self, most: usize) -> usize {
        match self.rng.u8(..6) {
            0 => 1,
            1..=3 => 4 * self.rng.usize(1..=most.div_ceil(4)),
            _ => self.rng.usize(2..=most),
        }
    }

    /// Numbers that the case's type holds exactly, on the device and in f64 on the CPU.
    pub fn pair<const D: usize>(&mut self, dims: [usize; D], shift: f32) -> [Tensor<D>; 2] {
        let numbers =
            (0..dims.iter().product()).map(|_: usize| shift + 3.0 * (self.rng.f32() - 0.5));
        let data = TensorData::new(Vec::from_iter(numbers), dims).convert_dtype(self.dtype);
        let exact = data.clone().convert_dtype(DType::F64);
        [
            Tensor::from_data(data, (&self.device, self.dtype)),
            Tensor::from_data(exact, (&cpu().autodiff(), DType::F64)),
        ]
    }

    /// The same values: shared with the caller, or the op's own in one of several layouts.
    pub fn laid_out<const D: usize>(&mut self, x: Tensor<D>) -> Tensor<D> {
        let stored = |x: Tensor<D>, order: [usize; D], padding: usize| {
            let mut back: [usize; D] = std::array::from_fn(|axis| axis);
            back.sort_by_key(|axis| order[*axis]);
            let permuted = x.permute(order);
            let mut dims = permuted.dims();
            let (width, options) = (dims[D - 1], (&permuted.device(), permuted.dtype()));
            let ranges = dims.map(|len| 0..len);
            dims[D - 1] += padding;
            let wide =
                Tensor::<1>::full([dims.iter().product::<usize>()], 77.0, options).reshape(dims);
            wide.slice_assign(ranges, permuted).narrow(D - 1, 0, width).permute(back)
        };
        let row_major = std::array::from_fn(|axis| axis);
        let channels_last =
            std::array::from_fn(|axis| if axis == 0 { 0 } else { axis % (D - 1).max(1) + 1 });
        // A slice shares its buffer only if it leaves out a multiple of 32 bytes on wgpu, and of 512 on CUDA.
        match self.rng.u8(..6) {
            0 => x,
            1 => stored(x, row_major, 0),
            2 => stored(x, row_major, 256),
            3 => stored(x, channels_last, 0),
            4 => stored(x, channels_last, 256),
            _ => stored(x, std::array::from_fn(|axis| D - 1 - axis), 0),
        }
    }

    #[track_caller]
    pub fn assert_close<const D: usize>(&self, found: Tensor<D>, expected: Tensor<D>, what: &str) {
        assert_eq!((found.dims(), found.dtype()), (expected.dims(), self.dtype), "{what}");
        let (dims, error) = (found.dims(), error(&values(found), &values(expected)));
        assert!(error <= tolerance(self.dtype), "{what} {dims:?} is off by {error:e}");
    }

    /// Compares the output and all gradients. `op` gets random inputs and vectors of these shapes.
    #[track_caller]
    pub fn check<const D: usize, const E: usize>(
        &mut self,
        inputs: &[[usize; D]],
        vectors: &[usize],
        op: impl Fn(Vec<Tensor<D>>, Vec<Tensor<1>>) -> Tensor<E>,
    ) {
        println!("  inputs {inputs:?}, vectors {vectors:?}");
        let inputs = Vec::from_iter(
            inputs.iter().map(|dims| self.pair(*dims, 0.25).map(Tensor::require_grad)),
        );
        let vectors = Vec::from_iter(
            vectors.iter().map(|len| self.pair([*len], 0.5).map(Tensor::require_grad)),
        );
        let weights = |side: usize| Vec::from_iter(vectors.iter().map(|pair| pair[side].clone()));
        let expected = op(inputs.iter().map(|pair| pair[1].clone()).collect(), weights(1));

        // With no graph, a forward kernel may overwrite its input.
        let untracked = inputs
            .iter()
            .map(|pair| self.laid_out(pair[0].clone().detach().set_require_grad(false)))
            .collect();
        let frozen =
            weights(0).into_iter().map(|own| own.detach().set_require_grad(false)).collect();
        self.assert_close(op(untracked, frozen), expected.clone(), "the output with no graph");

        let found =
            op(inputs.iter().map(|pair| self.laid_out(pair[0].clone())).collect(), weights(0));
        self.assert_close(found.clone(), expected.clone(), "the output");
        let [of_found, of_expected] = match self.rng.u8(..6) {
            // The gradient of a sum is broadcast.
            0 if self.dtype == DType::F32 => {
                let [found, expected] = [found, expected].map(|y| y.sum_dim(E - 1));
                let [own, exact] = self.pair(found.dims(), 0.0);
                [(found * own).sum(), (expected * exact).sum()]
            }
            _ => {
                let [own, exact] = self.pair(found.dims(), 0.0);
                [(found * self.laid_out(own)).sum(), (expected * exact).sum()]
            }
        }
        .map(|loss| loss.backward());
        for (at, [own, exact]) in inputs.into_iter().enumerate() {
            self.assert_close(
                own.grad(&of_found).unwrap(),
                exact.grad(&of_expected).unwrap(),
                &format!("input {at}'s gradient"),
            );
            assert_eq!(values(own), values(exact), "input {at} was overwritten");
        }
        for (at, [own, exact]) in vectors.into_iter().enumerate() {
            self.assert_close(
                own.grad(&of_found).unwrap(),
                exact.grad(&of_expected).unwrap(),
                &format!("vector {at}'s gradient"),
            );
        }
    }
}

pub const ACTIVATIONS: [burn_lean::Activation; 8] = {
    use burn_lean::Activation::*;
    [Relu, Relu6, Gelu, GeluTanh, Silu, Sigmoid, Tanh, HardSwish]
};
