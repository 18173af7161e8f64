//! Tries one net, and shrinks one that shows a fault.

use super::fault::Fault;
use crate::analysis::by_layer::{saved, time, workspace};
use crate::cli::{Machine, ShrinkArgs, Workload};
use crate::condition::Condition;
use crate::engine::process::Deadline;
use crate::engine::{Backend, Choice, Engine, Kind, Purpose};
use crate::jobs;
use crate::shrink::{self, Draft, Judge, Search, parsed};
use crate::verifier::Verifier;
use crate::verify::{Candidate, Check, Verification, layers};
use crate::views::checks;
use anyhow::{Result, bail};
use burn_meter::ledger::{LayerRow, unpack_layers};
use burn_meter::{RunRow, Status};
use burn_repro_model::Variant;
use std::time::Duration;

/// The ratios that are extreme. Burn's CPU backend is often ten times slower than PyTorch, so less would be no news.
const TIME_RATIO: f64 = 50.0;
const PEAK_RATIO: f64 = 10.0;
/// Below these, a ratio tells of fixed costs.
const LEAST_STEP_MS: f64 = 50.0;
const LEAST_PEAK: u64 = 16 << 20;
const RUN_TIMEOUT: Duration = Duration::from_secs(60);
/// A ratio's trials are slow, and its net has only a few layers to begin with.
const SHRINKING_A_RATIO: Duration = Duration::from_secs(5);
const SHRINKING: Duration = Duration::from_secs(60);

pub struct Trials<'a> {
    machine: &'a Machine,
    /// A finding must show in workers of Burn that have run nothing else.
    fresh: Engine,
    reusing: Engine,
    backends: Vec<Backend>,
    deadline: Deadline,
}

fn candidate(backend: Backend, variant: Variant) -> Candidate {
    Candidate { backend, variant: variant.name, is_plain: false }
}

/// Where `f64` agrees and the error is slight, the net only magnifies rounding.
fn is_rounding(check: &Check) -> bool {
    check
        .worst_in_f64
        .as_ref()
        .zip(check.worst.as_ref())
        .is_some_and(|(exact, worst)| exact.holds() && worst.error < 0.01)
}

impl<'a> Trials<'a> {
    pub fn new(
        machine: &'a Machine,
        engine: &Engine,
        backends: Vec<Backend>,
        deadline: Deadline,
    ) -> Self {
        let mut fresh = engine.clone();
        fresh.options.timeout = Some(RUN_TIMEOUT.min(machine.timeout_or_usual()));
        Self { machine, reusing: fresh.clone().reusing_workers(), fresh, backends, deadline }
    }

    /// `lean` on flex comes first: if that differs too, the fault is the reference's and not each backend's.
    fn candidates(&self) -> Vec<Candidate> {
        let others = || self.backends.iter().copied().filter(|backend| *backend != Backend::Flex);
        let stock = others().map(|backend| candidate(backend, Variant::STOCK));
        let lean = others()
            .filter(|backend| backend.is_cubecl() && !backend.is_unfused())
            .map(|backend| candidate(backend, Variant::LEAN));
        [candidate(Backend::Flex, Variant::LEAN)].into_iter().chain(stock).chain(lean).collect()
    }

    /// The error says why the net can show nothing.
    pub fn verify(&self, text: &str) -> Result<Option<Fault>> {
        Self::verify_on(&self.reusing, text, &self.candidates(), false)
    }

    /// With `asks_about_fusion` the fault's details say whether fusion is its cause.
    fn verify_on(
        engine: &Engine,
        text: &str,
        candidates: &[Candidate],
        asks_about_fusion: bool,
    ) -> Result<Option<Fault>> {
        let (scenario, settings) = parsed(text)?;
        let verifier = Verifier::new(engine, &scenario, &settings, 0);
        let execute = |candidate, order| verifier.execute(candidate, order);
        let fault = |subject,
                     condition,
                     origin: Option<crate::verify::locate::Origin>,
                     error: String,
                     details: Vec<String>| {
            let (sign, layer) = origin.map(|origin| (origin.sign, origin.layer)).unzip();
            Some(Fault {
                text: text.to_owned(),
                condition,
                subjects: vec![subject],
                layer,
                sign,
                error,
                details,
            })
        };
        let mut verification = match Verification::start(&execute) {
            Ok(verification) => verification,
            Err(cause) if verifier.has_crashed(Candidate::REFERENCE) => {
                let origin = verifier.crash(Candidate::REFERENCE);
                let details = origin.iter().map(checks::origin).collect();
                return Ok(fault(
                    Candidate::REFERENCE,
                    Condition::Crashed,
                    origin,
                    cause.to_string(),
                    details,
                ));
            }
            Err(cause) => return Err(cause.into()),
        };
        for &subject in candidates {
            let check = verification.check_one(subject, None);
            if check.passed || is_rounding(&check) {
                continue;
            }
            let condition = match &check.error {
                None => Condition::Mismatch,
                Some(_) if verifier.has_crashed(subject) => Condition::Crashed,
                Some(error) => bail!("{subject}: {error}"),
            };
            let followed =
                if asks_about_fusion { verifier.follow_up(check) } else { verifier.locate(check) };
            let details = checks::cause(&followed);
            return Ok(fault(
                subject,
                condition,
                followed.origin,
                followed.check.error.unwrap_or_default(),
                details,
            ));
        }
        Ok(None)
    }

    /// A CPU's time says nothing of a GPU's, so each pair is on one kind of device.
    fn pairs(&self) -> Vec<[Candidate; 2]> {
        let is_gpu =
            |backend: Backend| matches!(backend.kind(), Kind::BurnGpu { .. } | Kind::PytorchGpu);
        let mut pairs = Vec::new();
        for &backend in self.backends.iter().filter(|backend| !backend.is_pytorch()) {
            let alike = self
                .backends
                .iter()
                .filter(|other| **other != backend && is_gpu(**other) == is_gpu(backend));
            let mut others = Vec::from_iter(alike.map(|other| candidate(*other, Variant::STOCK)));
            others.extend(others.is_empty().then(|| candidate(backend, Variant::LEAN)));
            pairs.extend(
                others.into_iter().map(|other| [candidate(backend, Variant::STOCK), other]),
            );
        }
        pairs
    }

    pub fn measure(&self, text: &str) -> Result<Option<Fault>> {
        self.measure_pairs(text, &self.pairs())
    }

    fn measure_pairs(&self, text: &str, pairs: &[[Candidate; 2]]) -> Result<Option<Fault>> {
        let (scenario, settings) = parsed(text)?;
        let mut runs = Vec::<(Candidate, RunRow)>::new();
        let mut run = |subject: Candidate| {
            if runs.iter().all(|(known, _)| *known != subject) {
                let job =
                    jobs::of_variant(&scenario, subject.variant, &settings, &Workload::default());
                let purpose =
                    Purpose { is_traced: !subject.backend.is_pytorch(), ..Default::default() };
                runs.push((
                    subject,
                    self.fresh
                        .measure(&scenario, &job, subject.backend, purpose, RunRow::default())
                        .finish()
                        .run,
                ));
            }
            runs.iter()
                .find(|(known, run)| *known == subject && run.status == Status::Ok)
                .map(|(_, run)| run.clone())
        };
        for pair in pairs {
            let figures =
                |run: &RunRow| (run.peak_bytes.unwrap_or(0), run.step_ms_min.unwrap_or(0.0));
            let is_large =
                |run: &RunRow| figures(run).0 >= LEAST_PEAK || figures(run).1 >= LEAST_STEP_MS;
            let Some(above) = run(pair[0]).filter(is_large) else { continue };
            let Some(below) = run(pair[1]) else { continue };
            let ((peak, ms), (other_peak, other_ms)) = (figures(&above), figures(&below));
            let (condition, cost): (_, fn(&LayerRow) -> f64) = match () {
                () if peak >= LEAST_PEAK && peak as f64 > PEAK_RATIO * other_peak as f64 => {
                    (Condition::PeakRatio(PEAK_RATIO), |layer| saved(layer) + workspace(layer))
                }
                () if ms >= LEAST_STEP_MS && other_ms > 0.0 && ms > TIME_RATIO * other_ms => {
                    (Condition::TimeRatio(TIME_RATIO), time)
                }
                () => continue,
            };
            let heaviest =
                unpack_layers(&above.layers).into_iter().max_by(|a, b| cost(a).total_cmp(&cost(b)));
            let layer = layers::of_file(&scenario, &settings)
                .into_iter()
                .flatten()
                .find(|layer| Some(&layer.name) == heaviest.as_ref().map(|row| &row.name));
            let describe = |(subject, (peak, ms)): (Candidate, (u64, f64))| {
                format!(
                    "{subject} peaks at {} and takes {} a step.",
                    burn_repro_model::text::bytes(peak),
                    burn_repro_model::text::milliseconds(ms)
                )
            };
            let details =
                [(pair[0], (peak, ms)), (pair[1], (other_peak, other_ms))].map(describe).into();
            return Ok(Some(Fault {
                text: text.to_owned(),
                condition,
                subjects: pair.into(),
                layer,
                sign: None,
                error: String::new(),
                details,
            }));
        }
        Ok(None)
    }

    fn smallest_text(&self, fault: &Fault) -> Result<String> {
        let distinct = |names: Vec<String>| {
            Vec::from_iter(
                crate::analysis::grouped(names, String::clone)
                    .into_iter()
                    .map(|mut same| same.remove(0)),
            )
        };
        let backends =
            distinct(fault.subjects.iter().map(|subject| subject.backend.to_string()).collect());
        let limit = if fault.subjects.len() > 1 { SHRINKING_A_RATIO } else { SHRINKING };
        let args = ShrinkArgs {
            scenario: String::new(),
            condition: fault.condition,
            output: Default::default(),
            backends: backends
                .iter()
                .map(|name| name.parse::<Choice>())
                .collect::<Result<_, _>>()?,
            workload: Workload {
                variants: distinct(
                    fault.subjects.iter().map(|subject| subject.variant.to_owned()).collect(),
                ),
                ..Default::default()
            },
            machine: Machine {
                timeout: Some(limit.min(self.deadline.time_left())),
                ..self.machine.clone()
            },
            json: false,
        };
        let (scenario, settings) = parsed(&fault.text)?;
        let is_mismatch = fault.condition == Condition::Mismatch;
        let start = Draft::new(&scenario, &settings)?.with_net(|net| {
            net.top.extend(is_mismatch.then(|| ("problem".into(), "mismatch".into())))
        });
        let mut judge = Judge::new(&args, &self.reusing, &scenario)?;
        judge.holds(&scenario, &settings)??;
        let mut search = Search::new(judge, start, None)?;
        search.kept_op = fault
            .layer
            .as_ref()
            .filter(|layer| layer.keys.contains_key("op"))
            .map(|layer| layer.op.clone());
        // When its time is over, the best so far stands.
        let _ = shrink::run(&mut search);
        Ok(search.best.text())
    }

    /// The fault in as small a net as was found. `None` if it does not show again.
    pub fn shrunk(&self, fault: &Fault) -> Option<Fault> {
        let again = |text: String| match fault.subjects[..] {
            [above, below] => self.measure_pairs(&text, &[[above, below]]).ok()?,
            [Candidate::REFERENCE] => Self::verify_on(&self.fresh, &text, &[], true).ok()?,
            _ => Self::verify_on(&self.fresh, &text, &fault.subjects, true).ok()?,
        };
        // Shrinking can slip to another fault, and then the first would be lost.
        let is_the_same = |smaller: &Fault| fault.layer.is_none() || smaller.op() == fault.op();
        self.smallest_text(fault)
            .ok()
            .and_then(again)
            .filter(is_the_same)
            .or_else(|| again(fault.text.clone()))
    }
}
