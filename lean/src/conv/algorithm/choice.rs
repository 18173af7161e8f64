//! Chooses each pass's algorithm: by the cost model, or by timing.

use super::{Algorithm, LONG_FILTER, Plan, widened};
use crate::conv::cpu::grid::{Grid, Grids};
use crate::conv::cpu::{self, work::Work};
use crate::conv::geometry::{Axis, Geometry, Pass};
use crate::conv::gpu;
use crate::device::Implementation;
use burn::tensor::{DType, Tensor};
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

impl Plan {
    pub fn by_shape(
        geometry: Geometry,
        bytes: usize,
        dtype: DType,
        implementation: Implementation,
    ) -> Self {
        let (element_size, workspace) = (dtype.size(), bytes / dtype.size());
        let algorithms = [Algorithm::Sliced; 3];
        let plan = Self { geometry, algorithms, workspace, element_size, implementation };
        if implementation == Implementation::Cpu
            && element_size == 2
            && !plan.is_long()
            && widened::pays(&plan.task())
        {
            return plan.with(Algorithm::Widened);
        }
        if !plan.has_kernels() {
            return if plan.is_long() { plan.with(Algorithm::Long) } else { plan };
        }
        let (forward, backward) = ([Grid::forward(&geometry)], Grid::backward(&geometry));
        let cheapest = |pass: Pass| {
            let cost = |algorithm| {
                let work = plan.work(algorithm, &[&forward, &backward, &forward], pass);
                // A long filter's own algorithm is for when no kernel has room to pack it.
                (work.map_or(f64::INFINITY, Work::cost), algorithm)
            };
            let mut ranked = Vec::from_iter(plan.candidates(pass).map(cost));
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            let ranked = || ranked.iter().map(|(_, algorithm)| *algorithm);
            ranked()
                .find(|own| plan.with(*own).fits(pass))
                .or_else(|| ranked().min_by_key(|own| plan.with(*own).scratch(pass)))
                .unwrap_or(Algorithm::Direct)
        };
        Self { algorithms: Pass::ALL.map(cheapest), ..plan }
    }

    /// On a GPU, leaves slicing to the passes that have no kernel or would need more than `limit` bytes.
    pub fn with_gpu_kernels(self, limit: usize) -> Self {
        let choose = |pass: Pass| {
            let is_able =
                self.has_gpu_kernel(pass) && self.with(Algorithm::Gpu).scratch(pass) <= limit;
            if is_able { Algorithm::Gpu } else { self.algorithms[pass as usize] }
        };
        Self { algorithms: Pass::ALL.map(choose), ..self }
    }

    fn has_gpu_kernel(&self, pass: Pass) -> bool {
        self.implementation == Implementation::Gpu
            && !self.is_long()
            && gpu::supports(&self.geometry, pass)
    }

    fn with(self, algorithm: Algorithm) -> Self {
        Self { algorithms: [algorithm; 3], ..self }
    }

    fn is_1d(&self) -> bool {
        self.geometry.first_axis == 2 && self.geometry.groups == 1
    }

    fn is_long(&self) -> bool {
        self.is_1d() && self.geometry.taps() >= LONG_FILTER
    }

    /// Packing a long filter pays where many positions use it. Its dot products cannot skip inputs.
    fn has_kernels(&self) -> bool {
        let Axis { output, dilation, .. } = self.geometry.axes[2];
        self.is_f32_on_cpu()
            && (!self.is_long() || dilation > 1 || self.geometry.batch * output >= 64)
    }

    /// The algorithms that can compute a pass.
    fn candidates(&self, pass: Pass) -> impl Iterator<Item = Algorithm> + use<> {
        let (geometry, Axis { input, output, stride, .. }) =
            (&self.geometry, self.geometry.axes[2]);
        // The kernels give every input all taps, though at few positions most meet only padding.
        let is_mostly_padding =
            pass == Pass::InputGradient && self.is_long() && input / 16 > output * stride;
        let has_kernels = self.has_kernels() && !is_mostly_padding;
        // Burn's own GPU kernel is wrong for some of these, and is no faster.
        let is_3d_gradient = pass == Pass::InputGradient && geometry.first_axis == 0;
        let needs_own_kernel = is_3d_gradient && self.algorithms[pass as usize] == Algorithm::Gpu;
        let able = [
            (Algorithm::Direct, has_kernels),
            (Algorithm::Planar, has_kernels && cpu::planar::supports(geometry, pass)),
            (Algorithm::Depthwise, has_kernels && cpu::depthwise::supports(geometry)),
            (Algorithm::Winograd, has_kernels && cpu::winograd::supports(geometry)),
            (Algorithm::Long, self.is_long() || self.is_1d() && !self.is_f32_on_cpu()),
            (Algorithm::Sliced, !self.is_f32_on_cpu() && !self.is_long() && !needs_own_kernel),
        ];
        able.into_iter().filter_map(|(algorithm, is_able)| is_able.then_some(algorithm))
    }

    fn work(&self, algorithm: Algorithm, grids: &Grids, pass: Pass) -> Option<Work> {
        Some(match algorithm {
            Algorithm::Direct => cpu::direct::work(&self.geometry, grids, pass),
            Algorithm::Planar => cpu::planar::work(&self.geometry, grids, pass),
            Algorithm::Depthwise => cpu::depthwise::work(&self.geometry, grids, pass),
            Algorithm::Winograd => cpu::winograd::work(&self.geometry, self.workspace, pass),
            Algorithm::Long | Algorithm::Sliced | Algorithm::Widened | Algorithm::Gpu => {
                return None;
            }
        })
    }

    fn fits(&self, pass: Pass) -> bool {
        self.scratch(pass) <= self.workspace * self.element_size
    }

    /// For each pass, this plan's algorithm and then the others that fit.
    fn rivals(&self) -> [Vec<Algorithm>; 3] {
        Pass::ALL.map(|pass| {
            let is_rival = |other: &Algorithm| {
                !self.is_widened()
                    && *other != self.algorithms[pass as usize]
                    && self.with(*other).fits(pass)
            };
            [self.algorithms[pass as usize]]
                .into_iter()
                .chain(self.candidates(pass).filter(is_rival))
                .collect()
        })
    }

    /// The times of the [rivals](Self::rivals).
    pub fn trials<const D: usize>(
        &self,
        x: &Tensor<D>,
        weight: &Tensor<D>,
    ) -> [Vec<(Algorithm, Duration)>; 3] {
        let (gradient, rivals) = (self.prepare(self.forward(x, weight, None)), self.rivals());
        let once = |plan: Self, pass: Pass| {
            // A device that has failed reports it at the caller's next read.
            let _ = x.device().sync();
            let started = Instant::now();
            let _result = match pass {
                Pass::Forward => plan.forward(x, weight, None),
                Pass::InputGradient => plan.input_gradient(weight, &gradient),
                Pass::WeightGradient => plan.weight_gradient(x, &gradient),
            };
            let _ = x.device().sync();
            started.elapsed()
        };
        // The first run may compile kernels.
        let time = |plan: Self, pass: Pass| once(plan, pass).min(once(plan, pass));
        Pass::ALL.map(|pass| {
            rivals[pass as usize].iter().map(|own| (*own, time(self.with(*own), pass))).collect()
        })
    }

    pub fn fastest<const D: usize>(self, x: &Tensor<D>, weight: &Tensor<D>) -> Self {
        static WINNERS: LazyLock<Mutex<HashMap<Plan, Plan>>> = LazyLock::new(Mutex::default);
        let mut winners = WINNERS.lock().unwrap_or_else(PoisonError::into_inner);
        *winners.entry(self).or_insert_with(|| {
            if self.rivals().iter().all(|rivals| rivals.len() == 1) {
                return self;
            }
            let algorithms = self.trials(x, weight).map(|mut trials| {
                trials.sort_by_key(|(_, time)| *time);
                trials[0].0
            });
            Self { algorithms, ..self }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn::tensor::{Device, Distribution, ops::ConvOptions};
    use std::collections::HashSet;

    fn plan(input: [usize; 4], weight: [usize; 4], options: &ConvOptions<2>, bytes: usize) -> Plan {
        Plan::by_shape(
            Geometry::new(&input, &weight, options),
            bytes,
            DType::F32,
            Implementation::Cpu,
        )
    }

    #[test]
    fn the_choice_follows_the_channels() {
        use Algorithm::*;
        let chosen = |from: usize, to: usize, groups: usize, kernel: usize| {
            let options = ConvOptions::new([1; 2], [kernel / 2; 2], [1; 2], groups);
            plan([8, from, 64, 64], [to, from / groups, kernel, kernel], &options, 16 << 20)
                .algorithms
        };
        assert_eq!(chosen(128, 128, 1, 3), [Winograd; 3]);
        assert_eq!(chosen(128, 128, 1, 1), [Direct; 3]);
        assert_eq!(chosen(128, 128, 128, 3), [Depthwise; 3]);
        assert_eq!(chosen(2, 2, 2, 5), [Planar; 3]);
        assert_eq!(chosen(1, 64, 1, 7), [Direct, Planar, Direct]);
    }

    #[test]
    fn a_halo_that_fills_a_tile_is_not_copied_for_every_position() {
        let options = ConvOptions::new([1; 3], [3; 3], [2; 3], 21);
        let geometry = Geometry::new(&[31, 21, 14, 14, 14], &[42, 1, 7, 7, 7], &options);
        let plan = Plan::by_shape(geometry, 16 << 20, DType::F32, Implementation::Cpu);
        assert_eq!(plan.algorithms, [Algorithm::Direct; 3]);
    }

    #[test]
    fn a_long_filter_at_few_positions_does_not_visit_every_input_with_every_tap() {
        let options = ConvOptions::new([1], [0], [2], 1);
        let geometry = Geometry::new(&[2, 3, 60_012], &[3, 3, 30_000], &options);
        let plan = Plan::by_shape(geometry, 16 << 20, DType::F32, Implementation::Cpu);
        assert_eq!(plan.algorithms[Pass::InputGradient as usize], Algorithm::Long);
    }

    /// The choice hides an algorithm from the tests against Burn wherever another is cheaper.
    #[test]
    fn all_candidates_agree_on_seeded_shapes() {
        let (device, mut seen) = (Device::flex(), HashSet::new());
        for seed in 0..150 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let [groups, from, to] =
                [4, 45, 45].map(|end| if rng.bool() { 1 } else { rng.usize(1..end) });
            let [mut kernel, mut stride, mut dilation, padding] =
                [1..5, 1..4, 1..3, 0..4].map(|range| [(); 2].map(|()| rng.usize(range.clone())));
            if rng.u8(..4) == 0 {
                (kernel, stride, dilation) = ([3; 2], [1; 2], [1; 2]);
            }
            let input = [rng.usize(1..4), groups * from, rng.usize(7..30), rng.usize(7..70)];
            let weight = [groups * to, from, kernel[0], kernel[1]];
            let options = ConvOptions::new(stride, padding, dilation, groups);
            let plan = plan(input, weight, &options, 1 << rng.usize(14..24));
            let random =
                |dims| Tensor::<4>::random(dims, Distribution::Uniform(-1.0, 1.0), &device);
            let (x, weight, bias) = (random(input), random(weight), random([groups * to, 1, 1, 1]));
            let (x, bias) = (if rng.bool() { plan.prepare(x) } else { x }, bias.reshape([-1]));
            let gradient = plan.prepare(random(plan.forward(&x, &weight, None).dims()));
            for pass in Pass::ALL {
                let run = |algorithm| match pass {
                    Pass::Forward => plan.with(algorithm).forward(&x, &weight, Some(&bias)),
                    Pass::InputGradient => plan.with(algorithm).input_gradient(&weight, &gradient),
                    Pass::WeightGradient => plan.with(algorithm).weight_gradient(&x, &gradient),
                };
                let expected = run(Algorithm::Direct);
                for algorithm in plan.candidates(pass).skip(1) {
                    let [error, size] = [run(algorithm) - expected.clone(), expected.clone()]
                        .map(|values| values.square().sum().into_scalar::<f32>().sqrt());
                    assert!(error <= 1e-4 * size, "{algorithm:?} in {pass:?} of {plan:?}");
                    seen.insert((algorithm, pass));
                }
            }
        }
        assert_eq!(seen.len(), 9);
    }
}
