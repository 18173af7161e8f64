//! Holds the loss against flex, and the gradients against finite differences of flex's loss.

use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::prelude::*;

const MOST_VALUES: usize = 32;
/// A step can cross a kink, so a gradient is wrong only if it misses all of these.
const STEPS: [f32; 3] = [3e-2, 3e-3, 3e-4];

struct Found {
    gradients: GradientsParams,
    path: Vec<String>,
    weights: Vec<(String, ParamId, Vec<f32>)>,
}

impl ModuleVisitor for Found {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let values = self.gradients.get::<D>(param.id).map(|gradient| gradient.try_into_vec_as().expect("its values"));
        self.weights.extend(values.map(|values| (self.path.join("."), param.id, values)));
    }
}

/// Adds to one value of one weight.
struct Nudge(ParamId, usize, f32);

impl ModuleMapper for Nudge {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if param.id != self.0 {
            return param;
        }
        param.map(|weight| {
            let places = Tensor::arange(0..weight.shape().num_elements() as i64, &weight.device());
            let change = places.equal_elem(self.1 as i64).float().reshape(weight.dims()) * self.2;
            weight + change
        })
    }
}

/// Prints what is wrong, and says whether all is right.
pub fn gradients<M: Module>(model: &M, device: &Device, loss: impl Fn(&M, &Device) -> Tensor<1>) -> bool {
    let own = loss(model, device);
    let gradients = GradientsParams::from_grads(own.backward(), model);
    let mut found = Found { gradients, path: Vec::new(), weights: Vec::new() };
    model.visit(&mut found);

    let cpu = Device::flex().autodiff();
    let model = model.clone().fork(&cpu);
    let on_cpu = |model: &M| loss(model, &cpu).into_scalar::<f32>();
    let (own, expected) = (own.into_scalar::<f32>(), on_cpu(&model));
    let mut is_right = (own - expected).abs() <= 1e-3 * expected.abs() + 1e-6;
    if !is_right {
        println!("mismatch: the loss is {own}, and on flex {expected}");
    }
    for (name, id, values) in found.weights {
        let largest = values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let wrong = (0..values.len()).step_by(values.len().div_ceil(MOST_VALUES)).find_map(|at| {
            let moved = |by: f32| on_cpu(&model.clone().map(&mut Nudge(id, at, by)));
            let slopes = STEPS.map(|step| (moved(step) - moved(-step)) / (2.0 * step));
            // The loss's own rounding counts for more in a smaller step.
            let room = |step: f32| 0.01 * largest + 4.0 * f32::EPSILON * expected.abs().max(0.1) / step;
            let holds = STEPS.iter().zip(slopes).any(|(step, slope)| (slope - values[at]).abs() <= room(*step));
            (!holds).then_some((at, slopes[1]))
        });
        if let Some((at, slope)) = wrong {
            println!("mismatch: the gradient of {name}[{at}] is {}, and finite differences give {slope}", values[at]);
            is_right = false;
        }
    }
    is_right
}
