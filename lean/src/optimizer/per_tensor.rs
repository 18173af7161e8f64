//! The update of one weight, which is also one of Burn's optimizers.

use super::rules::{Adam, Rule, Step};
use super::{KERNELS, cpu, eight_bit, gpu, portable, split};
use crate::cpu::half::Zeros;
use crate::deferral::Factored;
use crate::device::{self, CpuKernel, Implementation, Storage, select};
use crate::raw::{any_rank, flat};
use burn::optim::{RecordState, StateSink, StateSource};
use burn::tensor::{DType, Device, Tensor};

/// An [`Optimizer`](crate::Optimizer)'s arithmetic as one of Burn's per-tensor optimizers, for a
/// parameter group. [`Optimizer::per_tensor`](crate::Optimizer::per_tensor) has an example.
#[derive(Clone, Copy, Debug)]
pub struct InPlace(pub(super) Rule);

/// What is kept for one weight. Public in a private module, as Burn's trait needs it to be.
#[derive(Clone, Debug, Default)]
pub struct State {
    steps: i32,
    /// Flat: none, the velocity, Adam's two moments, or both of those in 8 bits as one tensor.
    pub(super) moments: Vec<Tensor<1>>,
}

impl Drop for State {
    fn drop(&mut self) {
        self.moments.drain(..).for_each(|moment| device::release(moment.into_dispatch()));
    }
}

impl RecordState for State {
    fn state_flatten(&self, prefix: &str, out: &mut StateSink) {
        out.push_scalar(prefix, "steps", self.steps.into());
        for (at, moment) in self.moments.iter().enumerate() {
            out.push_tensor(prefix, &format!("moment_{at}"), moment.to_data());
        }
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        let steps = source.take_scalar(prefix, "steps")?.try_into().ok()?;
        let stored = (0..).map_while(|at| source.take_tensor(prefix, &format!("moment_{at}")));
        let moment = |data: burn::tensor::TensorData| {
            let dtype = data.dtype();
            Tensor::from_data(data, (device, dtype))
        };
        Some(Self { steps, moments: stored.map(moment).collect() })
    }
}

/// A weight's gradient: `whole`, of any rank, and `deferred` together. With neither, it is in the moments already.
pub(super) struct Parts<'a> {
    pub whole: Option<Tensor<1>>,
    pub deferred: Option<&'a dyn Factored>,
}

impl State {
    /// The number of the step that comes next.
    pub(super) fn next_step(&self) -> i32 {
        self.steps.saturating_add(1)
    }

    /// Counts a step of a flat weight whose real shape is `dims`, and makes the moments before the first.
    pub(super) fn begin_step(
        &mut self,
        rule: Rule,
        rate: f64,
        weight: &Tensor<1>,
        dims: &[usize],
    ) -> Step {
        self.steps = self.next_step();
        self.moments.resize_with(rule.formula().moments(), || zeros_like(weight));
        let fits = |moment: &Tensor<1>| moment.dims() == weight.dims();
        assert!(self.moments.iter().all(fits), "a weight has changed its size, to {dims:?}");
        Step { number: self.steps, learning_rate: rate }
    }

    pub(super) fn step<const D: usize>(
        &mut self,
        rule: Rule,
        rate: f64,
        weight: Tensor<D>,
        Parts { whole, deferred }: Parts,
    ) -> Tensor<D> {
        let dims = weight.dims();
        let weight: Tensor<1> = weight.reshape([-1]);
        if let Some(adam) = rule.with_8bit_state().filter(|_| eight_bit::has_kernel(&weight)) {
            let deferred = deferred.map(|factors| any_rank(factors.whole()));
            let gradient = whole.into_iter().chain(deferred).map(flat).reduce(Tensor::add);
            return self
                .step_in_8_bits(adam, rate, weight, gradient.expect("a step has a gradient"))
                .reshape(dims);
        }
        let step = self.begin_step(rule, rate, &weight, &dims);
        let whole = if deferred.is_some() { whole.map(flat) } else { whole };
        if whole.is_none() && deferred.is_none() {
            return split::finish(rule, step, weight, &self.moments).reshape(dims);
        }

        let mut tensors = vec![weight];
        tensors.append(&mut self.moments);
        let mut offset = 0;
        for mut block in deferred.iter().flat_map(|factors| factors.blocks()) {
            let len = block.shape().num_elements();
            if let Some(whole) = &whole {
                block = flat(block) + whole.clone().narrow(0, offset, len);
            }
            tensors = update(rule, step, tensors, offset, block);
            offset += len;
        }
        if let Some(whole) = whole.filter(|_| deferred.is_none()) {
            tensors = update(rule, step, tensors, 0, whole);
        }
        self.moments = tensors.split_off(1);
        tensors.remove(0).reshape(dims)
    }

    fn step_in_8_bits(
        &mut self,
        adam: Adam,
        rate: f64,
        weight: Tensor<1>,
        gradient: Tensor<1>,
    ) -> Tensor<1> {
        let (device, words) = (weight.device(), eight_bit::words(weight.dims()[0]));
        let new = || {
            crate::allocator::with_exact_sizes(&device, || {
                Tensor::zeros([words], (&device, DType::F32))
            })
        };
        let state = self.moments.pop().unwrap_or_else(new);
        assert!(
            state.dims() == [words] && self.moments.is_empty(),
            "a weight has changed its size, or its state is not in 8 bits"
        );
        self.steps = self.next_step();
        let [weight, state] = eight_bit::update(
            adam,
            Step { number: self.steps, learning_rate: rate },
            weight,
            state,
            gradient,
        );
        self.moments.push(state);
        weight
    }

    pub(super) fn move_to(&mut self, device: &Device) {
        if self.moments.first().is_some_and(|moment| moment.device() != *device) {
            self.moments = self.moments.drain(..).map(|moment| moment.to_device(device)).collect();
        }
    }
}

impl burn::optim::Optimizer for InPlace {
    type State<const D: usize> = State;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<State>,
    ) -> (Tensor<D>, Option<State>) {
        assert_eq!(gradient.dims(), weight.dims(), "a gradient must have the shape of its weight");
        let (mut state, parts) = (
            state.unwrap_or_default(),
            Parts { whole: Some(any_rank(gradient.into_dispatch())), deferred: None },
        );
        (state.step(self.0, rate, weight, parts), Some(state))
    }

    fn to_device<const D: usize>(mut state: State, device: &Device) -> State {
        state.move_to(device);
        state
    }
}

fn zeros_like(weight: &Tensor<1>) -> Tensor<1> {
    match select(&KERNELS, weight) {
        Implementation::Cpu => {
            let zeros = Zeros { dims: weight.dims().to_vec(), storage: Storage::RowMajor };
            Tensor::from_dispatch(zeros.launch_one([weight.clone().into_dispatch()]))
        }
        // A moment lives as long as the training, and would pin any page that it lay in.
        _ => crate::allocator::with_exact_sizes(&weight.device(), || weight.zeros_like()),
    }
}

/// Updates the weight and its moments, in that order in `tensors`, from `offset` on.
fn update(
    rule: Rule,
    step: Step,
    mut tensors: Vec<Tensor<1>>,
    offset: usize,
    gradient: Tensor<1>,
) -> Vec<Tensor<1>> {
    let is_empty = gradient.shape().num_elements() == 0;
    if let Some(factors) = gpu::factors(&KERNELS, rule, step, &gradient.device(), gradient.dtype())
        .filter(|_| !is_empty)
    {
        let part = gpu::Part {
            moments: tensors.split_off(1),
            weight: tensors.pop(),
            gradient: Some(gradient),
        };
        return gpu::update(factors, offset, vec![part]);
    }
    let gradient = flat(gradient);
    match select(&KERNELS, &gradient) {
        Implementation::Cpu => {
            let inputs = tensors.into_iter().chain([gradient]).map(Tensor::into_dispatch);
            cpu::Update { rule, step, offset }
                .launch(inputs)
                .into_iter()
                .map(Tensor::from_dispatch)
                .collect()
        }
        _ => portable::update(rule, step, tensors, offset, gradient),
    }
}
