//! AdamW with 8-bit moments, against AdamW.

use crate::common::*;
use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_lean::Optimizer;

/// Without the same first step, the difference after the later ones would say nothing about their rounding.
#[test]
fn the_first_step_is_exact_and_later_ones_stay_near() {
    for_each_case(24, |rng, device| {
        let len = [1, 2, 255, 257, 9001][rng.usize(..5)];
        let scales = (normal([len], device) * 1.5).exp();
        let slopes = [(); 30].map(|()| (normal([len], device) + 0.5) * scales.clone());
        let trained = |mut optimizer: Optimizer, steps: usize| {
            let mut weight = Param::from_tensor(Tensor::<1>::zeros([len], device));
            for slope in &slopes[..steps] {
                let gradients = optimizer.backward((weight.val() * slope.clone()).sum(), &weight);
                weight = optimizer.step(1e-2, weight, gradients);
            }
            values(weight.val())
        };
        let [exact, rounded] = [Optimizer::adamw, Optimizer::adamw_8bit]
            .map(|new| [1, 30].map(|steps| trained(new(0.1), steps)));
        assert_close(&rounded[0], &exact[0], "the first step");
        assert_within(0.25, &rounded[1], &exact[1], "30 steps");
    });
}

#[test]
fn a_small_net_reaches_the_same_loss_and_resumes_from_a_file() {
    for_each_case(2, |rng, device| {
        let (x, teacher) = (normal([256, 24], device), normal([24, 4], device));
        let targets = x.clone().matmul(teacher).sin() + normal([256, 4], device) * 0.3;
        let start = [(24, 64), (64, 4)]
            .map(|(inputs, outputs)| perturbed(LinearConfig::new(inputs, outputs).init(device)));
        let (folder, pause) = (tempfile::tempdir().unwrap(), rng.usize(20..180));
        let last_loss = |new: fn(f64) -> Optimizer| {
            let (mut model, mut optimizer, mut last): ([Linear; 2], _, _) =
                (start.clone(), new(0.01), 0.0);
            for step in 0..200 {
                let loss = (model[1].forward(model[0].forward(x.clone()).tanh()) - targets.clone())
                    .square()
                    .mean();
                last = values(loss.clone())[0];
                let gradients = optimizer.backward(loss, &model);
                model = optimizer.step(1e-3, model, gradients);
                if step == pause {
                    optimizer.save(folder.path().join("state.bpk")).unwrap();
                    optimizer = new(0.01).load(folder.path().join("state.bpk")).unwrap();
                }
            }
            last
        };
        let [exact, rounded] = [Optimizer::adamw, Optimizer::adamw_8bit].map(last_loss);
        assert!((rounded / exact - 1.0).abs() < 0.02, "{rounded} for {exact}");
    });
}
