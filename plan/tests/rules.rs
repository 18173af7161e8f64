//! Each of flex's rules alone against the real op, under the counting allocator.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::ops::{
    ConvOptions, ConvTransposeOptions, InterpolateMode, InterpolateOptions, PadMode,
};
use burn::tensor::{DType, Distribution, activation, module};
use burn_meter::ledger::Breakdown;
use burn_meter::{Meter, Phase};
use burn_repro_model::{Evidence, Job, Model, Session, Variant, Verdict, testing::exclusive};
use burn_repro_plan::{Target, predict};
use fastrand::Rng;

#[global_allocator]
static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

type Dims = [usize; 4];
/// A name, the second operand's shape from the first's, and the op.
type Op = (&'static str, fn(Dims) -> Dims, fn(Tensor<4>, Tensor<4>) -> Tensor<4>);

const SAME: fn(Dims) -> Dims = |dims| dims;
const NONE: fn(Dims) -> Dims = |_| [1; 4];

const OPS: &[Op] = &[
    ("add", SAME, |a, b| a + b),
    ("mul", SAME, |a, b| a * b),
    ("div", SAME, |a, b| a / b),
    ("sub of a channel", |[_, channels, ..]| [1, channels, 1, 1], |a, b| a - b),
    ("mul by a row", |[.., width]| [1, 1, 1, width], |a, b| a * b),
    ("scalar", NONE, |a, _| a * 3.0),
    ("neg", NONE, |a, _| -a),
    ("exp", NONE, |a, _| a.exp()),
    ("sqrt", NONE, |a, _| a.sqrt()),
    ("tanh", NONE, |a, _| a.tanh()),
    ("square", NONE, |a, _| a.square()),
    ("relu", NONE, |a, _| activation::relu(a)),
    ("gelu", NONE, |a, _| activation::gelu(a)),
    ("sigmoid", NONE, |a, _| activation::sigmoid(a)),
    ("log_sigmoid", NONE, |a, _| activation::log_sigmoid(a)),
    ("softmax", NONE, |a, _| activation::softmax(a, 3)),
    ("log_softmax", NONE, |a, _| activation::log_softmax(a, 1)),
    ("sum_dim", NONE, |a, _| a.sum_dim(0)),
    ("mean_dim", NONE, |a, _| a.mean_dim(1)),
    ("mean", NONE, |a, _| a.mean().unsqueeze()),
    ("mask_fill", NONE, |a, _| a.clone().mask_fill(a.lower_elem(0.5), 0.0)),
    ("cat", SAME, |a, b| Tensor::cat(vec![a, b], 1)),
    ("slice", NONE, |a, _| a.narrow(2, 1, 9)),
    ("reshape", NONE, |a, _| a.reshape([1, 1, 1, -1])),
    ("matmul", |[.., width]| [1, 1, width, 24], |a, b| a.matmul(b)),
    ("linear", |[.., width]| [1, 1, width, 24], |a, b| module::linear(a, b.flatten(0, 2), None)),
    (
        "conv2d",
        |[_, channels, ..]| [6, channels, 3, 3],
        |a, b| module::conv2d(a, b, None, ConvOptions::new([1; 2], [1; 2], [1; 2], 1)),
    ),
    (
        "strided conv2d",
        |[_, channels, ..]| [6, channels, 1, 1],
        |a, b| module::conv2d(a, b, None, ConvOptions::new([2; 2], [0; 2], [1; 2], 1)),
    ),
    (
        "depthwise conv2d",
        |[_, channels, ..]| [channels, 1, 3, 3],
        |a, b| {
            let groups = a.dims()[1];
            module::conv2d(a, b, None, ConvOptions::new([1; 2], [1; 2], [1; 2], groups))
        },
    ),
    (
        "conv_transpose2d",
        |[_, channels, ..]| [channels, 3, 2, 2],
        |a, b| {
            module::conv_transpose2d(
                a,
                b,
                None,
                ConvTransposeOptions::new([2; 2], [0; 2], [0; 2], [1; 2], 1),
            )
        },
    ),
    ("max_pool2d", NONE, |a, _| burn::nn::pool::MaxPool2dConfig::new([2; 2]).init().forward(a)),
    ("avg_pool2d", NONE, |a, _| burn::nn::pool::AvgPool2dConfig::new([2; 2]).init().forward(a)),
    ("interpolate", NONE, |a, _| {
        module::interpolate(
            a,
            InterpolateOptions::new(InterpolateMode::Nearest).with_output_size([90, 110]),
        )
    }),
    ("pad", NONE, |a, _| a.pad([(0, 0), (0, 0), (2, 1), (0, 3)], PadMode::Constant(0.0))),
    ("reflecting pad", NONE, |a, _| a.pad([(0, 0), (0, 0), (2, 1), (0, 3)], PadMode::Reflect)),
    ("attention", SAME, |a, b| module::attention(a, b.clone(), b, None, None, Default::default())),
    ("cumsum of rows", NONE, |a, _| a.cumsum(3)),
    ("cumsum of planes", NONE, |a, _| a.cumsum(1)),
];

#[derive(Clone, Copy, Debug)]
enum Holder {
    Nobody,
    Another,
    /// And a backward pass follows.
    Graph,
}

#[derive(Debug)]
struct Case {
    op: Op,
    dims: Dims,
    dtype: DType,
    /// The axes that the first operand has swapped in memory.
    swapped: [usize; 2],
    holder: Holder,
}

impl Case {
    fn new(op: Op, rng: &mut Rng) -> Self {
        let (batch, channels, height) =
            (rng.usize(1..5), [1, 3, 8, 20][rng.usize(..4)], rng.usize(10..200));
        Self {
            op,
            dims: [batch, channels, height, (400_000 / (batch * channels * height)).max(4)],
            dtype: [DType::F32, DType::F32, DType::F16, DType::BF16][rng.usize(..4)],
            swapped: [[0, 0], [0, 0], [2, 3], [1, 3]][rng.usize(..4)],
            holder: [Holder::Nobody, Holder::Another, Holder::Graph][rng.usize(..3)],
        }
    }
}

impl Model for Case {
    fn train(&self, session: &Session) {
        let ((_, second, op), [one, other]) = (self.op, self.swapped);
        let draw = |dims: Dims| {
            Tensor::<4>::random(
                dims,
                Distribution::Uniform(0.25, 1.0),
                (&session.device, self.dtype),
            )
        };
        let mut stored = self.dims;
        stored.swap(one, other);
        let run = |a: Tensor<4>, b| op(if one == other { a } else { a.swap_dims(one, other) }, b);
        let operands = || (draw(stored), draw(second(self.dims)));
        if matches!(self.holder, Holder::Nobody) {
            let output = session.step(|| {
                session.phase(Phase::Forward, || {
                    let (a, b) = operands();
                    run(a, b)
                })
            });
            return session.finish(None, output);
        }
        let (a, b) = session.phase(Phase::Setup, operands);
        if matches!(self.holder, Holder::Another) {
            let output =
                session.step(|| session.phase(Phase::Forward, || run(a.clone(), b.clone())));
            return session.finish(None, (a, b, output));
        }
        let model = session.adopt((Param::from_tensor(a), Param::from_tensor(b)));
        let model = session.step(|| {
            let loss = session.phase(Phase::Forward, || run(model.0.val(), model.1.val()).sum());
            let gradients = session.backward(loss, &model);
            session.update(None, model, gradients)
        });
        session.finish(None, model);
    }

    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK]
    }

    fn check(&self, _: &burn_repro_model::Settings) -> Result<(), String> {
        Ok(())
    }

    fn verdict(&self, _: &Evidence) -> Verdict {
        Verdict::default()
    }

    fn twin(&self) -> &'static str {
        ""
    }
}

fn job() -> Job {
    Job::new("stock", Default::default(), 1, 0)
}

/// Without the threads' packing buffers: here the caller is its own worker, and shares one.
fn tensors(breakdown: &Breakdown) -> f64 {
    (breakdown.by_kind.total() - breakdown.pooled_bytes) as f64
}

fn measured_and_predicted(case: &Case) -> [Breakdown; 2] {
    let prediction = predict(case, &job(), Target::Flex).unwrap();
    assert_eq!(prediction.warnings(), [""; 0], "{case:?}");
    let meter = Meter::new(&Device::flex());
    case.train(&Session::new(&job(), Device::flex(), &meter, None));
    [serde_json::from_str(&meter.record("").run.breakdown).unwrap(), prediction.breakdown]
}

#[test]
fn each_rule_gives_the_real_peak() {
    let (_guard, mut rng, mut misses) = (exclusive(), Rng::with_seed(0), Vec::new());
    for case in OPS.iter().flat_map(|op| [*op; 12]).map(|op| Case::new(op, &mut rng)) {
        // A new thread has no buffers yet, and a single one no races.
        let mut threads = Vec::new();
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).spawn_handler(|thread| {
            threads.push(std::thread::spawn(|| thread.run()));
            Ok(())
        });
        let both = pool.build().unwrap().install(|| measured_and_predicted(&case));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let [measured, predicted] = both.each_ref().map(tensors);
        // A quarter of the smallest operand, so that a missed copy shows.
        if (measured - predicted).abs() > 200_000.0 {
            misses.push(format!(
                "{measured} against {predicted}, {:?}: {case:?}",
                both.map(|found| (found.at.phase, found.by_kind))
            ));
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn an_op_without_a_rule_is_named() {
    let _guard = exclusive();
    let case = Case::new(("cumprod", NONE, |a, _| a.cumprod(3)), &mut Rng::with_seed(0));
    assert!(
        predict(&case, &job(), Target::Flex).unwrap().warnings()[0].contains("no rule for CumProd")
    );
}
