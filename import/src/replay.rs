//! Runs a trace's own ops on the CPU, with the weights and inputs that the file was given. That is the original model,
//! as far as its trace shows it.

use crate::draft::Draft;
use burn::backend::Flex;
use burn::backend::flex::FlexDevice;
use burn::tensor::{Device, Distribution, Tensor, TensorData};
use burn_ir::{
    BatchNormOpIr, FloatOperationIr, IrVisitorMut, ModuleOperationIr, OperationIr, TensorId,
    TensorIr, TensorStatus,
};
use burn_meter::captured::{Constant, Run, needed_for};
use burn_router::TensorInterpreter;
use std::collections::{HashMap, HashSet};
use std::io;

/// Where `verify` keeps tensors, under its names for them.
pub trait Tensors {
    fn given(&self, name: &str) -> io::Result<Vec<f32>>;

    fn found(&self, name: &str, dims: &[usize], values: &[f32]) -> io::Result<()>;
}

/// Where the values of a tensor of the trace come from.
enum Given {
    Stored { name: String, is_inverted: bool },
    ClassWeights,
}

pub struct Original<'a> {
    run: &'a Run,
    /// The file's sizes at which this runs.
    pub sizes: Vec<(String, u64)>,
    given: HashMap<TensorId, Given>,
    results: Vec<(String, TensorId)>,
}

impl<'a> Original<'a> {
    pub(crate) fn new(run: &'a Run, draft: &Draft, sizes: Vec<(String, u64)>) -> Self {
        let stored = |name: String| Given::Stored { name, is_inverted: false };
        let (mut given, mut results) =
            (HashMap::new(), vec![("loss.step1.value".to_owned(), run.loss)]);
        results.extend(draft.output.map(|output| ("output.step1.value".to_owned(), output)));
        for (place, layer) in
            draft.layers.iter().filter(|layer| !layer.weights.is_empty()).enumerate()
        {
            for (field, weight) in
                layer.weights.iter().map(|(field, at)| (field, &run.weights[*at]))
            {
                given.insert(weight.id, stored(format!("weight.layers.{place}.{field}")));
                results.extend(
                    weight
                        .gradient
                        .map(|own| (format!("gradient.step1.layers.{place}.{field}"), own)),
                );
            }
        }
        for (at, data) in draft.data.iter().enumerate() {
            let is_float = data.keys.iter().all(|(key, _)| *key == "range");
            let name = match (at, is_float) {
                (0, true) => "input.x".to_owned(),
                (0, false) => "labels.tokens".to_owned(),
                _ => format!("{}.data{at}", if is_float { "input" } else { "labels" }),
            };
            let bound = |id: &TensorId| {
                (*id, Given::Stored { name: name.clone(), is_inverted: data.binding.is_inverted })
            };
            given.extend(data.binding.tensors.iter().map(bound));
        }
        let has_float_targets = draft.top.contains(&("loss", "mse".into()));
        let targets = if has_float_targets { "input.target" } else { "labels.target" };
        given.extend(draft.targets.map(|id| (id, stored(targets.to_owned()))));
        given.extend(draft.class_weights.map(|id| (id, Given::ClassWeights)));
        Self { run, sizes, given, results }
    }

    pub fn has_gradients(&self) -> bool {
        self.run.has_backward
    }

    /// The bytes of all the tensors that a replay makes, which says roughly how long it takes.
    pub fn bytes(&self) -> usize {
        let tensors =
            self.run.ops.iter().flat_map(OperationIr::outputs).map(|own| own.shape.num_elements());
        tensors.chain(self.run.weights.iter().map(|own| own.dims.iter().product())).sum::<usize>()
            * size_of::<f32>()
    }

    /// Stores the output, the loss and the gradients.
    pub fn replay(&self, tensors: &dyn Tensors) -> io::Result<()> {
        let results = HashSet::<_>::from_iter(self.results.iter().map(|(_, id)| *id));
        let ops = needed_for(
            self.run.ops.iter().collect(),
            results.iter().copied(),
            &self.given.keys().copied().collect(),
        );
        let mut last_uses = LastUses::default();
        ops.iter()
            .flat_map(|op| op.inputs())
            .for_each(|input| *last_uses.left.entry(input.id).or_default() += 1);
        results.iter().for_each(|id| *last_uses.left.entry(*id).or_default() += 1);

        let (mut interpreter, mut known) =
            (TensorInterpreter::<Flex>::new(FlexDevice), HashMap::new());
        for op in ops {
            if let Some((tensor, values)) = self.made_from_nothing(op) {
                interpreter.register_tensor_data_id(tensor.id, typed(tensor, values));
                known.insert(tensor.id, tensor.clone());
                continue;
            }
            for input in
                op.inputs().filter(|input| known.insert(input.id, (*input).clone()).is_none())
            {
                interpreter
                    .register_tensor_data_id(input.id, typed(input, self.values(input, tensors)?));
            }
            if let OperationIr::Module(ModuleOperationIr::BatchNorm(norm)) = op {
                self.use_batch_statistics(&mut interpreter, norm)?;
            }
            known.extend(op.outputs().map(|output| (output.id, output.clone())));
            interpreter.register_op(last_uses.marked(op.clone()));
        }
        self.results.iter().try_for_each(|(name, id)| {
            let data = read(&mut interpreter, &known[id])?;
            tensors.found(name, &known[id].shape, &Vec::from_iter(data.iter::<f32>()))
        })
    }

    fn values(&self, tensor: &TensorIr, tensors: &dyn Tensors) -> io::Result<Vec<f64>> {
        let len = tensor.shape.num_elements();
        Ok(match self.given.get(&tensor.id) {
            Some(Given::Stored { name, is_inverted }) => {
                let converted =
                    |value: f32| f64::from(if *is_inverted { 1.0 - value } else { value });
                tensors.given(name)?.into_iter().map(converted).collect()
            }
            Some(Given::ClassWeights) => {
                (0..len).map(|class| 0.5 + class as f64 / len as f64).collect()
            }
            None => vec![0.0; len],
        })
    }

    /// A constant, or a random tensor with the fixed value that `verify` gives dropout's masks and other noise.
    fn made_from_nothing<'o>(&self, op: &'o OperationIr) -> Option<(&'o TensorIr, Vec<f64>)> {
        let (tensor, first, step) = match op {
            OperationIr::Init(init) => {
                match self.run.constants.iter().find(|(id, _)| *id == init.out.id) {
                    Some((_, Constant::Filled(value))) => (&init.out, *value, 0.0),
                    Some((_, Constant::CountingFrom(first))) => (&init.out, *first as f64, 1.0),
                    None => (&init.out, 0.0, 0.0),
                }
            }
            OperationIr::Float(_, FloatOperationIr::Random(random)) => match random.distribution {
                Distribution::Bernoulli(value) | Distribution::Uniform(_, value) => {
                    (&random.out, value, 0.0)
                }
                Distribution::Normal(mean, deviation) => (&random.out, mean + deviation, 0.0),
                Distribution::Default => (&random.out, 1.0, 0.0),
            },
            _ => return None,
        };
        Some((
            tensor,
            (0..tensor.shape.num_elements()).map(|at| first + step * at as f64).collect(),
        ))
    }

    /// Outside autodiff, a norm that is in training mode was recorded with its running statistics.
    fn use_batch_statistics(
        &self,
        interpreter: &mut TensorInterpreter<Flex>,
        norm: &BatchNormOpIr,
    ) -> io::Result<()> {
        if self
            .run
            .weights
            .iter()
            .any(|weight| weight.id == norm.mean.id && weight.is_norm_training == Some(true))
        {
            let (values, dims) = (read(interpreter, &norm.x)?, &norm.x.shape);
            let values = TensorData::new(
                Vec::from_iter(values.iter::<f32>()),
                [dims[0], dims[1], dims[2..].iter().product()],
            );
            let by_channel =
                Tensor::<3>::from_data(values, &Device::flex()).swap_dims(0, 1).flatten::<2>(1, 2);
            let (variance, mean) = by_channel.var_mean_bias(1);
            for (tensor, found) in [(&norm.mean, mean), (&norm.variance, variance)] {
                interpreter.register_tensor_data_id(
                    tensor.id,
                    typed(tensor, found.into_data().iter().collect()),
                );
            }
        }
        Ok(())
    }
}

fn typed(tensor: &TensorIr, values: Vec<f64>) -> TensorData {
    TensorData::new(values, tensor.shape.clone()).convert_dtype(tensor.dtype)
}

fn read(interpreter: &mut TensorInterpreter<Flex>, tensor: &TensorIr) -> io::Result<TensorData> {
    let kept = TensorIr { status: TensorStatus::ReadOnly, ..tensor.clone() };
    burn_std::future::block_on(interpreter.read_tensor_async(kept)).map_err(io::Error::other)
}

/// Lets the interpreter free each tensor after its last use here, which is not always the trace's last.
#[derive(Default)]
struct LastUses {
    left: HashMap<TensorId, usize>,
    /// What the present op may consume.
    ending: HashSet<TensorId>,
}

impl LastUses {
    fn marked(&mut self, mut op: OperationIr) -> OperationIr {
        // A tensor that the op reads twice is not consumed by it.
        self.ending = op.inputs().map(|input| input.id).filter(|id| self.left[id] == 1).collect();
        op.inputs().for_each(|input| *self.left.entry(input.id).or_default() -= 1);
        op.visit_mut(self);
        op
    }
}

impl IrVisitorMut for LastUses {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        if tensor.status != TensorStatus::NotInit {
            tensor.status = if self.ending.contains(&tensor.id) {
                TensorStatus::ReadWrite
            } else {
                TensorStatus::ReadOnly
            };
        }
    }
}
