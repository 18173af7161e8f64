//! The CPU kernels of an LSTM and a GRU. Each thread takes some samples through the whole sequence.

use super::{GATES, Scan};
use crate::activation::Activation::{Sigmoid, Tanh};
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::Flat;
use crate::cpu::matmul::Onto;
use crate::cpu::matrix::{Matrix, packed_len};
use crate::cpu::tasks;
use crate::cpu::vector::{load, store, vectorized};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use pulp::Simd;

impl Scan {
    fn work(self) -> usize {
        self.batch * self.tokens * self.units * GATES * (self.units / 8 + 4)
    }

    fn samples_per_task(self) -> usize {
        self.batch.div_ceil(tasks::workers(self.work()))
    }

    /// Both passes overwrite the gates and the two parts of the state, which are the inputs 0, 2 and 3.
    fn needs(self, inputs: usize, packed: [usize; 2], sequences: usize) -> Needs {
        let Self { batch, tokens, units, .. } = self;
        let over = |input, dims: &[usize]| Output {
            overwrites: vec![input],
            ..Output::new(dims, Storage::RowMajor)
        };
        let sequences = vec![Output::new(&[batch, tokens, units], Storage::RowMajor); sequences];
        let state = [2, 3].map(|input| over(input, &[batch, units]));
        Needs {
            access: vec![Access::RowMajor; inputs],
            scratch: (packed_len(packed) * size_of::<f32>()) as u64,
            outputs: [&[over(0, &[batch * tokens, GATES * units])], &sequences[..], &state]
                .concat(),
            ..Default::default()
        }
    }
}

/// One token of one sample. The forward pass replaces the gates' sums by their activations, and the backward pass
/// replaces those by the sums' gradients.
struct Step<'a> {
    gates: &'a mut [f32],
    /// The hidden state and the carried value or, in the backward pass, their gradients.
    hidden: &'a mut [f32],
    carried: &'a mut [f32],
}

impl Step<'_> {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, unit: usize) -> [S::f32s; GATES] {
        let (units, mut gates) = (self.hidden.len(), [simd.splat_f32s(0.0); GATES]);
        for (gate, own) in gates.iter_mut().enumerate() {
            *own = load(simd, &self.gates[gate * units + unit..(gate + 1) * units]);
        }
        gates
    }

    #[inline(always)]
    fn store<S: Simd>(
        &mut self,
        simd: S,
        unit: usize,
        gates: [S::f32s; GATES],
        [hidden, carried]: [S::f32s; 2],
    ) {
        let units = self.hidden.len();
        for (gate, own) in gates.into_iter().enumerate() {
            store(simd, &mut self.gates[gate * units + unit..(gate + 1) * units], own);
        }
        store(simd, &mut self.hidden[unit..], hidden);
        store(simd, &mut self.carried[unit..], carried);
    }
}

vectorized! {
    fn advance<'a, S>(simd, is_lstm: bool, step: Step<'a>) {
        let mut step = step;
        for unit in (0..step.hidden.len()).step_by(S::F32_LANES) {
            let (sums, before) = (step.load(simd, unit), load(simd, &step.carried[unit..]));
            let (first, second) = (Sigmoid.value(simd, sums[0]), Sigmoid.value(simd, sums[1]));
            if is_lstm {
                let (input, forget) = (first, second);
                let (output, candidate) = (Sigmoid.value(simd, sums[2]), Tanh.value(simd, sums[3]));
                let cell = simd.mul_add_e_f32s(forget, before, simd.mul_f32s(input, candidate));
                let hidden = simd.mul_f32s(output, Tanh.value(simd, cell));
                step.store(simd, unit, [input, forget, output, candidate], [hidden, cell]);
            } else {
                let (update, reset) = (first, second);
                let candidate = Tanh.value(simd, simd.mul_add_e_f32s(reset, sums[3], sums[2]));
                let hidden = simd.mul_add_e_f32s(update, simd.sub_f32s(before, candidate), candidate);
                step.store(simd, unit, [update, reset, candidate, sums[3]], [hidden, hidden]);
            }
        }
    }
}

vectorized! {
    /// `before` is what was carried into the step, and `of_output` is the gradient of its output.
    fn go_back<'a, S>(simd, is_lstm: bool, step: Step<'a>, before: &'a [f32], of_output: &'a [f32]) {
        let mut step = step;
        for unit in (0..step.hidden.len()).step_by(S::F32_LANES) {
            let (gates, before) = (step.load(simd, unit), load(simd, &before[unit..]));
            let of_hidden = simd.add_f32s(load(simd, &step.hidden[unit..]), load(simd, &of_output[unit..]));
            let of_carried = load(simd, &step.carried[unit..]);
            if is_lstm {
                let [input, forget, output, candidate] = gates;
                let cell = simd.mul_add_e_f32s(forget, before, simd.mul_f32s(input, candidate));
                let squashed = Tanh.value(simd, cell);
                let through_output = Tanh.passed_by_saved(simd, squashed, simd.mul_f32s(of_hidden, output));
                let of_cell = simd.add_f32s(of_carried, through_output);
                let of_sums = [
                    Sigmoid.passed_by_saved(simd, input, simd.mul_f32s(of_cell, candidate)),
                    Sigmoid.passed_by_saved(simd, forget, simd.mul_f32s(of_cell, before)),
                    Sigmoid.passed_by_saved(simd, output, simd.mul_f32s(of_hidden, squashed)),
                    Tanh.passed_by_saved(simd, candidate, simd.mul_f32s(of_cell, input)),
                ];
                step.store(simd, unit, of_sums, [of_hidden, simd.mul_f32s(of_cell, forget)]);
            } else {
                let [update, reset, candidate, from_hidden] = gates;
                let of_hidden = simd.add_f32s(of_hidden, of_carried);
                let kept = simd.mul_f32s(of_hidden, update);
                let of_candidate = Tanh.passed_by_saved(simd, candidate, simd.sub_f32s(of_hidden, kept));
                let of_update = simd.mul_f32s(of_hidden, simd.sub_f32s(before, candidate));
                let of_sums = [
                    Sigmoid.passed_by_saved(simd, update, of_update),
                    Sigmoid.passed_by_saved(simd, reset, simd.mul_f32s(of_candidate, from_hidden)),
                    of_candidate,
                    simd.mul_f32s(of_candidate, reset),
                ];
                step.store(simd, unit, of_sums, [of_hidden, kept]);
            }
        }
    }
}

/// The samples of one task.
struct Samples<'a> {
    scan: Scan,
    gates: &'a mut [f32],
    hidden: &'a mut [f32],
    carried: &'a mut [f32],
}

impl<'a> Samples<'a> {
    fn of_each_task(
        scan: Scan,
        [gates, hidden, carried]: &'a mut [Flat; 3],
    ) -> impl Iterator<Item = Self> + Send {
        let len = scan.samples_per_task() * scan.units;
        let states = hidden.values_mut().chunks_mut(len).zip(carried.values_mut().chunks_mut(len));
        let all = gates.values_mut().chunks_mut(len * GATES * scan.tokens).zip(states);
        all.map(move |(gates, (hidden, carried))| Self { scan, gates, hidden, carried })
    }

    fn count(&self) -> usize {
        self.hidden.len() / self.scan.units
    }

    fn step(&mut self, sample: usize, token: usize) -> Step<'_> {
        let Scan { tokens, units, .. } = self.scan;
        Step {
            gates: &mut self.gates[(sample * tokens + token) * GATES * units..][..GATES * units],
            hidden: &mut self.hidden[sample * units..][..units],
            carried: &mut self.carried[sample * units..][..units],
        }
    }
}

/// Takes the input's share of the gates' sums, the hidden state's matrix, and the first state's two parts.
/// It gives the gates, what was carried into each step, the outputs, and the last state's two parts.
pub(super) struct Forward(pub Scan);

impl CpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        self.0.needs(inputs.len(), [self.0.units, GATES * self.0.units], 2)
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let scan @ Scan { batch, tokens, units, is_lstm, .. } = self.0;
        let [gates, weight, hidden, carried] = exactly(inputs).map(Flat::row_major);
        let (width, mut rewritten) = (GATES * units, [gates, hidden, carried]);
        let mut workspace = Buffer::scratch(packed_len([units, width]));
        let weight_packed = Matrix::dense(weight.values(), [units, width]).packed(&mut workspace);
        let [mut befores, mut outputs] = [(); 2].map(|()| Buffer::scratch(batch * tokens * units));
        let len = scan.samples_per_task() * tokens * units;
        let sequences = befores.chunks_mut(len).zip(outputs.chunks_mut(len));
        let all = Samples::of_each_task(scan, &mut rewritten).zip(sequences);
        tasks::each(scan.work(), all, |(mut samples, (befores, outputs))| {
            for token in scan.steps() {
                let hidden = Matrix::dense(samples.hidden, [samples.count(), units]);
                weight_packed.write(
                    hidden,
                    width,
                    Onto::Output,
                    &mut samples.gates[token * width..],
                    tokens * width,
                );
                for sample in 0..samples.count() {
                    let (at, state) =
                        ((sample * tokens + token) * units, sample * units..(sample + 1) * units);
                    befores[at..][..units].copy_from_slice(&samples.carried[state.clone()]);
                    advance(is_lstm, samples.step(sample, token));
                    outputs[at..][..units].copy_from_slice(&samples.hidden[state]);
                }
            }
        });
        let [gates, hidden, carried] = rewritten.map(Flat::into_raw);
        let [befores, outputs] =
            [befores, outputs].map(|own| own.into_raw(&[batch, tokens, units], Storage::RowMajor));
        vec![gates, befores, outputs, hidden, carried]
    }
}

/// Takes the gates, the hidden state's matrix, the gradients of the last state's two parts, what was carried into each
/// step, and the outputs' gradient. It gives the gradients of the gates' sums and of the first state's two parts.
pub(super) struct Backward(pub Scan);

impl CpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        self.0.needs(inputs.len(), [GATES * self.0.units, self.0.units], 0)
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let scan @ Scan { tokens, units, is_lstm, .. } = self.0;
        let [gates, weight, of_hidden, of_carried, befores, of_outputs] =
            exactly(inputs).map(Flat::row_major);
        let (width, mut rewritten) = (GATES * units, [gates, of_hidden, of_carried]);
        let mut workspace = Buffer::scratch(packed_len([width, units]));
        let weight_packed =
            Matrix::dense(weight.values(), [units, width]).transposed().packed(&mut workspace);
        let len = scan.samples_per_task() * tokens * units;
        let sequences = befores.values().chunks(len).zip(of_outputs.values().chunks(len));
        let all = Samples::of_each_task(scan, &mut rewritten).zip(sequences);
        tasks::each(scan.work(), all, |(mut samples, (befores, of_outputs))| {
            for token in scan.steps().rev() {
                for sample in 0..samples.count() {
                    let at = (sample * tokens + token) * units;
                    go_back(
                        is_lstm,
                        samples.step(sample, token),
                        &befores[at..][..units],
                        &of_outputs[at..][..units],
                    );
                }
                let of_sums = Matrix::new(
                    &samples.gates[token * width..],
                    [samples.count(), width],
                    tokens * width,
                );
                weight_packed.write(of_sums, units, Onto::Zero, samples.hidden, units);
            }
        });
        rewritten.map(Flat::into_raw).into()
    }
}
