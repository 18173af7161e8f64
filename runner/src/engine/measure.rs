//! Measures a job in fresh workers.

use super::Engine;
use super::backend::{Backend, Kind};
use super::order::{Round, Work};
use super::process::Deadline;
use super::worker::Worker;
use super::{python, timeout};
use crate::exchange::ExchangeOrder;
use burn_meter::events::{Event, Fold, Pass};
use burn_meter::{RunRow, Status};
use burn_repro_model::{Job, Precision};
use burn_repro_scenarios::Scenario;

/// What a run is for, beyond its figures.
#[derive(Clone, Default)]
pub struct Purpose {
    pub exchange: Option<ExchangeOrder>,
    pub is_traced: bool,
    /// Only the memory is wanted, and a GPU is to run nothing for it.
    pub skips_kernels: bool,
}

impl Engine {
    /// Runs a job in fresh workers and folds their events into `row`.
    pub fn measure(
        &self,
        scenario: &Scenario,
        job: &Job,
        backend: Backend,
        Purpose { exchange, is_traced, skips_kernels }: Purpose,
        row: RunRow,
    ) -> Fold {
        // `verify` checks a net without what PyTorch lacks.
        if let Some(cause) = (backend.is_pytorch() && exchange.is_none())
            .then(|| scenario.model.unlike_pytorch(&job.settings))
            .flatten()
        {
            let mut fold = Fold::new(row);
            fold.apply(&Event::Failed(burn_meter::events::Failure::new(Status::Skipped, cause)));
            return fold;
        }
        let is_by_layer =
            is_traced || exchange.as_ref().is_some_and(|order| !order.watched.is_empty());
        let reference = match backend.is_pytorch() {
            true if is_by_layer => scenario.model.pytorch_reference_by_layer(job),
            true => scenario.model.pytorch_reference(job),
            false => String::new(),
        };
        let by_work = || {
            let step = scenario.model.step_work(&job.settings).unwrap_or_default();
            timeout::for_work(step * f64::from(job.steps), backend.kind())
        };
        let worker = Worker {
            python: self.options.python.as_deref(),
            deadline: Deadline::after(self.options.timeout.unwrap_or_else(by_work)),
            waiting: Some(&*self.waiting).filter(|_| {
                exchange.is_some() && (self.reuses_all_workers || backend == Backend::Pytorch)
            }),
        };
        let precision = match &exchange {
            Some(exchange) if exchange.in_f64 => Precision::F64,
            // Half precision would hide a wrong gradient in its rounding.
            Some(_) => Precision::F32,
            None => scenario.model.precision(&job.settings),
        };
        // One fold for each round that began.
        let execute = |rounds: &[Round]| {
            let work = Work {
                scenario_source: scenario.source.clone(),
                job: job.clone(),
                reference: reference.clone(),
                optimizers: python::optimizers(),
                rounds: rounds.to_vec(),
                exchange: exchange.clone(),
                skips_kernels,
            };
            let (mut folds, mut begun) = (vec![Fold::new(row.clone())], 0);
            let progress = self
                .progress
                .of_run(format!("{} {backend}/{}", scenario.name, job.variant), job.steps);
            worker.run(&self.order(backend, precision, Some(work)), &mut |event| {
                if matches!(event, Event::Started(_)) {
                    progress.begin(rounds.get(begun).map(|round| round.pass));
                    begun += 1;
                    folds.resize(begun, Fold::new(row.clone()));
                }
                progress.show(event);
                folds[begun.max(1) - 1].apply(event);
            });
            folds
        };
        let [both, memory] =
            [Pass::Both, Pass::Memory].map(|pass| Round { pass, is_traced, is_ordered: false });
        let timed = Round { pass: Pass::Time, is_traced: false, is_ordered: false };
        let ordered = |pass| Round { pass, is_traced: true, is_ordered: true };
        let by_layer = ordered(Pass::Time);
        let is_interleaved = is_traced && scenario.model.interleaves_backward_passes(&job.settings);
        match backend.kind() {
            Kind::BurnCpu if is_traced && exchange.is_some() => execute(&[by_layer]).remove(0),
            Kind::BurnCpu => {
                let mut fold = execute(&[both]).remove(0);
                if is_interleaved && fold.status() == Status::Ok {
                    let later = execute(&[ordered(Pass::Both)]).remove(0);
                    if has_finished(&later, &mut fold) {
                        fold.adopt_times(&later, ..);
                        fold.ledger.adopt_times(&later.ledger);
                        fold.ledger.adopt_workspace_and_launches(&later.ledger);
                    }
                }
                fold
            }
            _ if skips_kernels => execute(&[memory]).remove(0),
            _ if exchange.is_some() => {
                execute(&[if is_traced { by_layer } else { timed }]).remove(0)
            }
            Kind::PytorchCpu => {
                // The profiler's memory would count toward the timed process.
                let mut fold = execute(&[memory]).remove(0);
                if fold.status() == Status::Ok {
                    let later = execute(&[timed, by_layer][..1 + usize::from(is_traced)]);
                    fold.adopt_times(&later[0], ..);
                    later.iter().for_each(|later| fold.adopt_outcome(later));
                    later.get(1).inspect(|by_layer| fold.ledger.adopt_times(&by_layer.ledger));
                }
                fold
            }
            Kind::PytorchGpu => {
                let whole = Round { is_traced: false, ..both };
                warm_after_cold(execute(&[whole, whole, both][..2 + usize::from(is_traced)]))
            }
            // Timing layers waits for the device after each, which would distort the steps' times.
            Kind::BurnGpu { .. } => {
                let count = 2 + usize::from(is_traced) + usize::from(is_interleaved);
                timed_after_probed(execute(
                    &[both, timed, by_layer, ordered(Pass::Memory)][..count],
                ))
            }
        }
    }
}

/// Whether a round that took the layers one at a time has run to its end. Its order has a peak of
/// its own, so if it runs out of memory, the run that it adds to has not failed.
fn has_finished(ordered: &Fold, run: &mut Fold) -> bool {
    match ordered.status() {
        Status::Ok => return true,
        Status::Oom => run.apply(&Event::Warning {
            text: "the pass that takes the layers one at a time ran out of memory, so a layer's \
                   backward figures may be missing, or count toward a layer in a parallel branch"
                .to_owned(),
        }),
        _ => run.adopt_outcome(ordered),
    }
    false
}

/// The probe slows every launch, so steady times come from the round after it. The first step's
/// time stays the probed round's, since only that one compiles and tunes. Any further rounds have
/// the layers' times, and then their workspace and launches.
fn timed_after_probed(mut folds: Vec<Fold>) -> Fold {
    let mut fold = folds.remove(0);
    let no_times = Fold::new(RunRow::default());
    fold.adopt_times(folds.first().unwrap_or(&no_times), 2..);
    folds.first().inspect(|timed| fold.adopt_outcome(timed));
    let [by_time, by_memory] =
        [1, 2].map(|at| folds.get(at).filter(|ordered| has_finished(ordered, &mut fold)));
    fold.ledger.adopt_times(&by_time.unwrap_or(&no_times).ledger);
    by_memory.inspect(|ordered| fold.ledger.adopt_workspace_and_launches(&ordered.ledger));
    fold
}

/// cuDNN tries its algorithms in the first round, so the second has the model's own memory. A third is by layer.
fn warm_after_cold(mut folds: Vec<Fold>) -> Fold {
    let cold = folds.remove(0);
    let by_layer = folds.split_off(folds.len().min(1)).pop();
    let Some(mut warm) = folds.pop() else { return cold };
    warm.ledger = by_layer.map(|fold| fold.ledger).unwrap_or_default();
    warm.adopt_times(&cold, ..2);
    warm.adopt_tuning(&cold);
    warm
}
