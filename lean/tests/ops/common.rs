use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::prelude::*;
use burn::tensor::{Distribution, FloatDType, Gradients};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

fn chosen(name: &str) -> String {
    std::env::var(format!("BURN_TEST_{name}")).unwrap_or_default()
}

/// The type, and the relative error that its rounding explains.
pub fn precision() -> (FloatDType, f64) {
    match chosen("DTYPE").as_str() {
        // Tuned CUDA kernels round their factors to TF32.
        "" | "f32" if chosen("BACKEND") == "cuda" => (FloatDType::F32, 3e-3),
        "" | "f32" => (FloatDType::F32, 1e-4),
        "f16" => (FloatDType::F16, 3e-2),
        "bf16" => (FloatDType::BF16, 2e-1),
        other => panic!("BURN_TEST_DTYPE cannot be {other}"),
    }
}

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let mut devices = match chosen("BACKEND").as_str() {
        #[cfg(feature = "wgpu")]
        "" => vec![Device::flex(), Device::wgpu(Default::default())],
        #[cfg(feature = "wgpu")]
        "wgpu" => vec![Device::wgpu(Default::default())],
        #[cfg(feature = "cuda")]
        "cuda" => vec![Device::cuda(0)],
        name if ["", "flex"].contains(&name) => vec![Device::flex()],
        other => panic!("this build has no backend {other}"),
    };
    devices.iter_mut().for_each(|device| device.configure(precision().0).unwrap());
    devices.into_iter().map(Device::autodiff).collect()
});

/// The guard keeps tests off each other's random numbers.
pub fn devices() -> (MutexGuard<'static, ()>, &'static [Device]) {
    static GENERATOR: Mutex<()> = Mutex::new(());
    (GENERATOR.lock().unwrap_or_else(PoisonError::into_inner), &DEVICES)
}

pub fn for_each_case(cases: u64, check: impl Fn(&mut fastrand::Rng, &Device)) {
    let (_guard, devices) = devices();
    let cases = match chosen("CASES").as_str() {
        "" => cases,
        most => cases.min(most.parse().expect("BURN_TEST_CASES is a count")),
    };
    for device in devices {
        // A GPU compiles kernels for every new case. `half_precision` has the CPU's cases in half precision.
        let is_tuned = *device == Device::flex().autodiff() && precision().0 == FloatDType::F32;
        for seed in 0..if is_tuned { cases } else { cases.div_ceil(40) } {
            println!("case {seed} on {device:?}");
            device.seed(seed);
            check(&mut fastrand::Rng::with_seed(seed), device);
        }
    }
}

pub fn normal<const D: usize>(dims: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::random(dims, Distribution::Normal(0.0, 1.0), device)
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// By relative L2 error. Tensors that are all but zero count as if each element were 0.1.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], what: &str) {
    assert_within(precision().1, found, expected, what);
}

#[track_caller]
pub fn assert_within(share: f64, found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|v| f64::from(v).powi(2)).sum::<f64>().sqrt()
    };
    let error = norm(&mut found.iter().zip(expected).map(|(a, b)| a - b));
    let size = norm(&mut expected.iter().copied()).max(0.1 * (expected.len() as f64).sqrt());
    assert!(error <= share * size, "{what}: off by {:e}", error / size);
}

/// A loss that gives each element its own gradient.
pub fn weighted_sum<const D: usize>(y: Tensor<D>) -> Tensor<1> {
    let weights: Vec<f32> =
        (0..y.shape().num_elements()).map(|at| (at as f32 * 0.37).cos()).collect();
    let weights = Tensor::from_data(TensorData::new(weights, y.dims()), &y.device());
    (y * weights).sum()
}

pub fn leaf<const D: usize>(dims: [usize; D], device: &Device) -> Tensor<D> {
    normal(dims, device).require_grad()
}

/// A weight that is this very leaf.
pub fn param<const D: usize>(leaf: &Tensor<D>) -> Param<Tensor<D>> {
    Param::initialized(ParamId::new(), leaf.clone())
}

/// A function that gives a leaf's gradient, whatever its rank.
pub type Leaf = Box<dyn Fn(&Gradients) -> Vec<f32>>;

pub fn flat<const D: usize>(leaf: &Tensor<D>) -> Leaf {
    let leaf = leaf.clone();
    Box::new(move |gradients| values(leaf.grad(gradients).expect("a gradient")))
}

/// Both give the same values, and the same gradients for the leaves.
#[track_caller]
pub fn assert_same<const D: usize>(
    leaves: &[Leaf],
    own: impl FnOnce() -> Tensor<D>,
    stock: impl FnOnce() -> Tensor<D>,
) {
    let all = |y: Tensor<D>| {
        let (output, gradients) = (values(y.clone()), weighted_sum(y).backward());
        Vec::from_iter([output].into_iter().chain(leaves.iter().map(|leaf| leaf(&gradients))))
    };
    for (at, (found, expected)) in all(own()).iter().zip(all(stock())).enumerate() {
        assert_close(found, &expected, &format!("tensor {at}"));
    }
}

/// Flex, once the devices are configured: that fails after any use.
pub fn cpu() -> Device {
    LazyLock::force(&DEVICES);
    Device::flex()
}

/// Those that the CPU kernels take.
pub fn for_each_cpu_kernel_case(cases: u64, check: impl Fn(&mut fastrand::Rng, &Device)) {
    for_each_case(cases, |rng, device| {
        if precision().0 == FloatDType::F32 && device.clone().inner() == cpu() {
            check(rng, device);
        }
    });
}

pub fn cast<const D: usize, const E: usize>(x: Tensor<D>) -> Tensor<E> {
    Tensor::from_dispatch(x.into_dispatch())
}

#[track_caller]
pub fn assert_refused<T>(cause: &str, call: impl FnOnce() -> T) {
    let panic = catch_unwind(AssertUnwindSafe(call)).err().expect("it was accepted");
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let message = text.or(panic.downcast_ref::<&str>().copied()).expect("it has no message");
    assert!(message.contains(cause), "{message}");
}

/// Moves every weight that trains off its first value, which for a norm or an adapter would hide mistakes.
pub fn perturbed<M: Module>(module: M) -> M {
    struct Noise;
    impl ModuleMapper for Noise {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|weight| match weight.is_require_grad() {
                true => {
                    (normal(weight.dims(), &weight.device()) * 0.1 + weight).detach().require_grad()
                }
                false => weight,
            })
        }
    }
    module.map(&mut Noise)
}

/// The weights of a module that train.
pub fn weights(module: &impl Module) -> Vec<Leaf> {
    struct Trained(Vec<Leaf>);
    impl ModuleVisitor for Trained {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(
                Some(param.base()).filter(Tensor::is_require_grad).map(|weight| flat(&weight)),
            );
        }
    }
    let mut found = Trained(Vec::new());
    module.visit(&mut found);
    found.0
}

/// [`assert_same`] for the inputs and all the module's weights that train.
#[track_caller]
pub fn assert_same_module<const D: usize>(
    module: &impl Module,
    inputs: impl IntoIterator<Item = Leaf>,
    own: impl FnOnce() -> Tensor<D>,
    stock: impl FnOnce() -> Tensor<D>,
) {
    assert_same(&Vec::from_iter(inputs.into_iter().chain(weights(module))), own, stock);
}

pub fn labels<const D: usize>(dims: [usize; D], classes: usize, device: &Device) -> Tensor<D, Int> {
    Tensor::random(dims, Distribution::Uniform(0.0, classes as f64), device)
}
