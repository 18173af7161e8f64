//! Planted leaks, each with its rate, its kind and its line. The counters are process-wide, so each
//! test runs in a process of its own.

use burn::module::{ModuleVisitor, Param};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{Distribution, activation::relu};
use burn_meter::rows::{Diagnosis, Growth, Kept};
use burn_meter::{CountingAllocator, Meter, Phase, Record, layer};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const BATCH: usize = 32;
const WIDTH: usize = 64;
const ACTIVATION: u64 = (4 * BATCH * WIDTH) as u64;

/// Runs `test` in a new process, where no other test allocates.
fn alone(test: impl FnOnce()) {
    if std::env::var_os("ALONE").is_some() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    assert!(
        command
            .args([&name, "--exact", "--nocapture"])
            .env("ALONE", "")
            .status()
            .unwrap()
            .success()
    );
}

fn forward(model: &[Linear], x: Tensor<2>) -> Tensor<2> {
    model.iter().fold(x, |x, linear| relu(linear.forward(x)))
}

/// What a habit is given after a step's backward pass, or between steps.
struct Moment<'a> {
    step: u32,
    model: &'a Vec<Linear>,
    x: Tensor<2>,
    /// Inside a step.
    output: Option<Tensor<2>>,
}

fn train(steps: u32, layers: usize, mut habit: impl FnMut(Moment)) -> Record {
    let device = Device::flex().autodiff();
    let meter = Meter::new(&device);
    let mut model = meter
        .model(Vec::from_iter((0..layers).map(|_| LinearConfig::new(WIDTH, WIDTH).init(&device))));
    let (mut optimizer, x) =
        (AdamWConfig::new().init(), Tensor::random([BATCH, WIDTH], Distribution::Default, &device));
    for step in 1..=steps {
        model = meter.step(|| {
            let output = meter.phase(Phase::Forward, || forward(&model, x.clone()));
            let loss = meter.phase(Phase::Forward, || output.clone().mean());
            let gradients = meter
                .phase(Phase::Backward, || GradientsParams::from_grads(loss.backward(), &model));
            habit(Moment { step, model: &model, x: x.clone(), output: Some(output) });
            meter.phase(Phase::Optimizer, || optimizer.step(1e-4, model, gradients))
        });
        habit(Moment { step, model: &model, x: x.clone(), output: None });
    }
    println!("{}", meter.summary());
    assert!(burn_meter::events::own_bytes() < 16 << 20);
    meter.record("net")
}

fn diagnosis(record: &Record) -> Diagnosis {
    serde_json::from_str(&record.run.diagnosis).unwrap()
}

/// This file's line that ends in the comment `// NAME`.
fn line(name: &str) -> String {
    let at =
        include_str!("leaks.rs").lines().position(|line| line.ends_with(&format!("// {name}")));
    format!("tests/leaks.rs:{}", at.unwrap() + 1)
}

/// The rate must also be what the rows say, which come from the counters alone.
#[track_caller]
fn found(record: &Record, kept: Kept, place: &str, least_rate: u64) -> Growth {
    let growth = diagnosis(record).growth.expect("growth");
    let live = |step| record.phase(step, Phase::Optimizer).unwrap().live_bytes.unwrap();
    let rate = (live(310) - live(110)) / 200;
    assert!(
        rate >= least_rate && growth.bytes_per_step.abs_diff(rate) <= rate / 10,
        "{rate}: {growth:?}"
    );
    assert!(
        growth.kept == Some(kept) && growth.lines[0].places.contains(&place.to_owned()),
        "{place}: {growth:?}"
    );
    growth
}

#[test]
fn a_long_run_without_a_leak_has_no_finding_and_the_peak_of_step_2() {
    alone(|| {
        let record = train(100_000, 1, |_| {});
        let in_step_2 = record
            .phases
            .iter()
            .filter(|row| row.step == 2)
            .filter_map(|row| row.peak_bytes)
            .max()
            .unwrap();
        assert!(
            record.run.peak_bytes.unwrap().abs_diff(in_step_2) <= in_step_2 / 100,
            "{:?}",
            record.run.peak_bytes
        );
        assert_eq!((diagnosis(&record).growth, record.run.steps_done), (None, Some(100_000)));
        assert!(
            record.phases.len() <= 4096
                && [64, 100_000].iter().all(|step| record.phase(*step, Phase::Backward).is_some())
        );
    });
}

/// The backward pass has consumed the graph, so each output is all that stays.
#[test]
fn tracked_outputs_kept() {
    alone(|| {
        let mut outputs = Vec::new();
        let record = train(400, 6, |moment| outputs.extend(moment.output));
        let place =
            include_str!("leaks.rs").lines().position(|line| line.contains("relu(linear")).unwrap()
                + 1;
        assert_eq!(
            found(&record, Kept::Tensors, &format!("tests/leaks.rs:{place}"), ACTIVATION)
                .is_between_steps,
            Some(false)
        );
    });
}

#[test]
fn a_tracked_validation_pass_whose_loss_is_kept() {
    alone(|| {
        let mut losses = Vec::new();
        let record = train(400, 6, |moment| {
            if moment.output.is_none() && moment.step % 50 == 0 {
                losses.push(forward(moment.model, moment.x).mean()); // validation
            }
        });
        let growth = found(&record, Kept::Graph, &line("validation"), 6 * ACTIVATION / 50);
        assert_eq!(
            (growth.period, growth.since_step, growth.is_between_steps),
            (Some(50), 51, Some(true))
        );
    });
}

/// The next backward pass frees it.
#[test]
fn a_tracked_validation_pass_that_is_dropped_does_not_leak() {
    alone(|| {
        let record = train(400, 6, |moment| {
            if moment.output.is_none() && moment.step % 50 == 0 {
                drop(forward(moment.model, moment.x).mean());
            }
        });
        assert_eq!(diagnosis(&record).growth, None);
    });
}

#[test]
fn a_moving_average_of_tracked_weights() {
    alone(|| {
        let mut averages: Vec<Tensor<2>> = Vec::new();
        let record = train(400, 6, |Moment { model, output, .. }| {
            for (at, linear) in model.iter().enumerate().filter(|_| output.is_none()) {
                averages.extend((averages.len() == at).then(|| linear.weight.val()));
                averages[at] = averages[at].clone() * 0.99 + linear.weight.val() * 0.01; // average
            }
        });
        assert_eq!(found(&record, Kept::Graph, &line("average"), 1000).period, None);
    });
}

#[test]
fn plain_tensors_in_a_replay_buffer() {
    alone(|| {
        for is_on_autodiff in [false, true] {
            let mut buffer = Vec::new();
            let record = train(400, 6, |moment| {
                let device = if is_on_autodiff { moment.x.device() } else { Device::flex() };
                if moment.output.is_some() {
                    buffer.push(Tensor::<1>::ones([768], &device) * 2.0); // replay
                }
            });
            found(&record, Kept::Tensors, &line("replay"), 3 << 10);
        }
    });
}

#[test]
fn parameter_statistics_read_each_step() {
    struct Norms(f32);
    impl ModuleVisitor for Norms {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0 += param.val().square().sum().into_scalar::<f32>(); // statistics
        }
    }
    alone(|| {
        // After the update, the next backward pass shares their graph and frees it.
        let record = train(400, 6, |moment| {
            if moment.output.is_none() {
                moment.model.visit(&mut Norms(0.0))
            }
        });
        assert_eq!(diagnosis(&record).growth, None);
        let record = train(400, 6, |moment| {
            moment.output.map_or((), |_| moment.model.visit(&mut Norms(0.0)))
        });
        assert_eq!(diagnosis(&record).growth, None);
    });
}

#[test]
fn memory_that_is_not_tensors_and_a_pool_for_each_thread() {
    alone(|| {
        let mut log = Vec::new();
        let record = train(400, 1, |moment| {
            log.push(moment.step.to_string().chars().cycle().take(2000).collect::<String>()); // log
        });
        found(&record, Kept::NotTensors, &line("log"), 4000);

        let record = train(400, 1, |moment| {
            if moment.output.is_none() && moment.step % 20 == 0 {
                let (done, waiting) = std::sync::mpsc::channel();
                let square = moment.x.inner().repeat_dim(0, 2);
                std::thread::spawn(move || {
                    done.send(square.clone().matmul(square).dims()).unwrap(); // thread
                    std::thread::park();
                });
                waiting.recv().unwrap();
            }
        });
        found(&record, Kept::ThreadPools, &line("thread"), 1000);
    });
}

#[test]
fn the_peak_has_lines_without_any_layer_and_a_composite_layer_its_parameters() {
    #[derive(Module, Debug)]
    struct Encoder {
        layers: Vec<(Linear, Linear)>,
    }
    alone(|| {
        let device = Device::flex().autodiff();
        let (meter, linear) = (Meter::new(&device), || LinearConfig::new(4, 4).init(&device));
        let _model = meter.model(Encoder { layers: vec![(linear(), linear())] });
        meter.step(|| {
            let large = Tensor::<1>::random([6 << 20], Distribution::Default, &device); // large
            let mask =
                Tensor::<1>::random([1 << 20], Distribution::Default, &device).lower_elem(0.5);
            meter.phase(Phase::Forward, || layer("layers.0", (large, mask), |both| both))
        });
        let record = meter.record("net");
        let heaviest = &diagnosis(&record).lines[0];
        assert!(heaviest.places[0] == line("large") && heaviest.bytes >> 20 == 24, "{heaviest:?}");
        assert!(record.run.breakdown.contains(r#""params":40"#), "{}", record.run.breakdown);
    });
}

#[test]
fn the_summary_accounts_for_the_peak_and_does_not_blame_a_derive() {
    #[derive(Module, Debug)] // derive
    struct Wide {
        layer: Linear,
    }
    alone(|| {
        let device = Device::flex().autodiff();
        let meter = Meter::new(&device);
        let mut model = meter.model(Wide { layer: LinearConfig::new(1024, 1024).init(&device) });
        let mut optimizer = AdamWConfig::new().init();
        // The last batch is the largest, so the peak comes after the earlier ones have come and gone.
        for rows in [64, 2048, 300, 300, 300, 4096] {
            model = meter.step(|| {
                let x = Tensor::<2>::ones([rows, 1024], &device);
                let loss =
                    meter.phase(Phase::Forward, || model.layer.forward(x).tanh().square().mean());
                let gradients = meter.phase(Phase::Backward, || {
                    GradientsParams::from_grads(loss.backward(), &model)
                });
                meter.phase(Phase::Optimizer, || optimizer.step(1e-3, model, gradients))
            });
        }
        let summary = meter.summary();
        println!("{summary}");
        let kinds = summary.lines().skip(1).take_while(|row| row.starts_with(' '));
        let mib = |row: &str| {
            row.split_once(" MiB").map_or(0.0, |(size, _)| size.trim().parse::<f64>().unwrap())
        };
        let peak = meter.record("net").run.peak_bytes.unwrap() as f64 / f64::from(1 << 20);
        assert!((kinds.map(mib).sum::<f64>() - peak).abs() < 1.0);
        assert!(
            summary.contains("4.0 MiB  parameters") && summary.contains("8.0 MiB  optimizer state")
        );
        assert!(!summary.contains(&line("derive")));
    });
}

#[test]
fn a_collection_that_has_stopped_growing_needs_no_bound() {
    alone(|| {
        let device = Device::flex();
        let (meter, mut buffer) = (Meter::new(&device), Vec::new());
        for step in 1..=300 {
            meter.step(|| {
                buffer.push(Tensor::<2>::random([BATCH, WIDTH], Distribution::Default, &device));
                buffer.truncate(100);
            });
            if step == 90 || step == 300 {
                assert_eq!(meter.summary().contains("Bound"), step == 90, "{}", meter.summary());
            }
        }
    });
}

#[test]
fn layers_have_times_unless_they_lie_side_by_side() {
    let are_timed = |is_branched: bool| {
        let device = Device::flex().autodiff();
        let meter = Meter::new(&device);
        let model = meter.model([(); 2].map(|()| LinearConfig::new(4, 4).init(&device)));
        let x = Tensor::<2>::ones([2, 4], &device);
        for _ in 0..2 {
            meter.step(|| {
                let y = layer("block", x.clone(), |x| {
                    let first = layer("first", x.clone(), |x| model[0].forward(x));
                    let input = if is_branched { x } else { relu(first.clone()) };
                    first + layer("second", input, |x| model[1].forward(x))
                });
                layer("loss", y, Tensor::mean).backward();
            });
        }
        let layers = burn_meter::ledger::unpack_layers(&meter.record("net").run.layers);
        Vec::from_iter(layers.iter().map(|row| row.backward_ms.is_some()))
    };
    alone(|| assert_eq!([false, true].map(are_timed), [[true; 4], [false; 4]]));
}
