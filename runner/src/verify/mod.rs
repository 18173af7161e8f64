//! Proves that variants and backends compute the same thing.
//!
//! Every tensor is first held to [`TOLERANCE`] in `f32`. Correct code can miss that, because rounding
//! flips ReLU and max-pool decisions. A flip goes away when the weights and inputs are nudged and a
//! mistake does not, so both sides run again on nudged copies, and each tensor's least error counts.
//! Where flips are too many for that, the limit is a multiple of the noise floor that those runs
//! measure, and a backend that has `f64` is held to [`F64_TOLERANCE`] there as well.

mod errors;
pub mod layers;
pub mod locate;
#[cfg(test)]
mod tests;

use crate::engine::Backend;
use crate::exchange::{ExchangeOrder, Store};
use burn_meter::rows::median;
use burn_meter::{Status, events::Failure};
use errors::{Errors, Reference};
use serde::Serialize;
use std::collections::HashMap;
use std::io;
use std::path::Path;

pub const TOLERANCE: f64 = 1e-4;
/// Results are stored as `f32`, so this is about as tight as it can be.
pub const F64_TOLERANCE: f64 = 1e-6;
pub const FLOOR_MULTIPLE: f64 = 2.0;

/// The relative nudge to weights and inputs that measures the floor. It is well above the
/// rounding, so it flips more decisions than rounding does.
const NUDGE: f32 = 1.0 / (1 << 17) as f32;
/// Tuned CUDA kernels round their factors to TF32.
const TF32_NUDGE: f32 = 1.0 / (1 << 10) as f32;
/// A sum that cancels leaves only rounding, which another order of adding makes this much larger.
const CANCELLED_MULTIPLE: f64 = 30.0;
/// A tensor that `f64` moves by this much of itself is little but rounding.
const NOISE_SHARE: f64 = 0.01;
const REDRAWS: u64 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub backend: Backend,
    pub variant: &'static str,
    /// As in a [`Job`](burn_repro_model::Job).
    pub is_plain: bool,
}

impl Candidate {
    pub const REFERENCE: Self = Self { backend: Backend::Flex, variant: "stock", is_plain: false };

    fn is_tf32(self) -> bool {
        self.backend.base() == Backend::Cuda
    }

    fn nudge(self) -> f32 {
        if self.is_tf32() { TF32_NUDGE } else { NUDGE }
    }
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.backend, self.variant)
    }
}

/// The tensor that comes nearest to its limit, or goes furthest past it.
#[derive(Clone, Debug, Serialize)]
pub struct Worst {
    pub tensor: String,
    pub error: f64,
    pub limit: f64,
}

impl Worst {
    fn of<'a>(
        errors: impl IntoIterator<Item = (&'a String, &'a f64)>,
        limit: impl Fn(&str) -> f64,
    ) -> Option<Self> {
        let all = errors.into_iter().map(|(tensor, &error)| Self {
            tensor: tensor.clone(),
            error,
            limit: limit(tensor),
        });
        all.max_by(|a, b| (a.error / a.limit).total_cmp(&(b.error / b.limit)))
    }

    pub fn holds(&self) -> bool {
        self.error <= self.limit
    }
}

/// What decided a check. Each is tried only if the one before leaves doubt.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    F32,
    Redrawn,
    NoiseFloor,
    #[serde(rename = "noise-floor+f64")]
    NoiseFloorAndF64,
}

impl std::fmt::Display for Method {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub backend: Backend,
    pub variant: &'static str,
    /// Whether these figures are of `lean` on Burn's own layers.
    pub is_plain: bool,
    pub passed: bool,
    pub method: Method,
    pub tensors: usize,
    pub worst: Option<Worst>,
    pub worst_in_f64: Option<Worst>,
    pub optimizer: Option<Worst>,
    /// Why a run gave no tensors.
    pub error: Option<String>,
}

impl Check {
    pub fn candidate(&self) -> Candidate {
        Candidate { backend: self.backend, variant: self.variant, is_plain: self.is_plain }
    }
}

/// Runs a candidate for one step, or says why that failed.
pub type Execute<'a> = &'a dyn Fn(Candidate, ExchangeOrder) -> Result<(), Failure>;

#[derive(Debug, thiserror::Error)]
#[error("stock on flex: {0}")]
pub struct NoReference(io::Error);

impl NoReference {
    pub fn is_all_zero(&self) -> bool {
        self.0.get_ref().is_some_and(|cause| cause.is::<errors::AllZero>())
    }
}

pub struct Verification<'a> {
    execute: Execute<'a>,
    folder: tempfile::TempDir,
    given: Store,
    reference: Reference,
    /// The reference on nudged copies, and how far each moved it, by the nudge's bits and the draw.
    redrawn: HashMap<(u32, u64), (Reference, Errors)>,
    reference_in_f64: Option<Reference>,
}

fn fresh_store(folder: &Path, name: &str) -> io::Result<Store> {
    let path = folder.join(name);
    if path.exists() {
        std::fs::remove_dir_all(&path)?;
    }
    std::fs::create_dir(&path).map(|()| Store(path))
}

fn run(
    execute: Execute,
    candidate: Candidate,
    given: &Store,
    found: Store,
    in_f64: bool,
) -> io::Result<Store> {
    let order = ExchangeOrder {
        given: given.0.clone(),
        found: found.0.clone(),
        in_f64,
        watched: Vec::new(),
    };
    execute(candidate, order).map(|()| found).map_err(io::Error::other)
}

impl<'a> Verification<'a> {
    /// Runs the reference, which also draws the weights and inputs.
    pub fn start(execute: Execute<'a>) -> Result<Self, NoReference> {
        let start = || {
            let folder = tempfile::tempdir()?;
            let given = fresh_store(folder.path(), "given")?;
            let found = run(
                execute,
                Candidate::REFERENCE,
                &given,
                fresh_store(folder.path(), "reference")?,
                false,
            )?;
            let reference = Reference::new(found)?;
            io::Result::Ok(Self {
                execute,
                folder,
                given,
                reference,
                redrawn: HashMap::new(),
                reference_in_f64: None,
            })
        };
        start().map_err(NoReference)
    }

    /// The candidate's largest error in one draw, which may be a flip's.
    pub fn first_error(&self, candidate: Candidate) -> io::Result<f64> {
        let errors =
            self.reference.errors(&self.run(candidate, &self.given, "candidate", false)?)?;
        let telling =
            errors.iter().filter(|(name, _)| self.reference.faintness(name) < 1.0 / TOLERANCE);
        Ok(telling.map(|(_, error)| *error).fold(0.0, f64::max))
    }

    pub fn check_one(&mut self, candidate: Candidate, dump: Option<&Path>) -> Check {
        let Candidate { backend, variant, is_plain } = candidate;
        let mut check = Check {
            backend,
            variant,
            is_plain,
            passed: false,
            method: Method::F32,
            tensors: 0,
            worst: None,
            worst_in_f64: None,
            optimizer: None,
            error: None,
        };
        if let Err(error) = self.check(candidate, dump, &mut check) {
            (check.passed, check.error) = (false, Some(error.to_string()));
        }
        check
    }

    pub fn check_all(
        mut self,
        candidates: &[Candidate],
        dump: Option<&Path>,
    ) -> anyhow::Result<Vec<Check>> {
        if let Some(folder) = dump {
            let dumped = self.given.dump(&folder.join("given.safetensors"));
            let dumped = dumped
                .and_then(|()| self.reference.store().dump(&folder.join("flex-stock.safetensors")));
            anyhow::Context::context(dumped, "--dump")?;
        }
        let mut checks: Vec<Check> =
            candidates.iter().map(|candidate| self.check_one(*candidate, dump)).collect();
        // A variant's forms make one check: the first that failed, or else the last.
        checks.dedup_by(|later, kept| {
            let is_same = (later.backend, later.variant) == (kept.backend, kept.variant);
            if is_same && kept.passed {
                std::mem::swap(later, kept);
            }
            is_same
        });
        Ok(checks)
    }

    fn run(
        &self,
        candidate: Candidate,
        given: &Store,
        name: &str,
        in_f64: bool,
    ) -> io::Result<Store> {
        run(self.execute, candidate, given, fresh_store(self.folder.path(), name)?, in_f64)
    }

    fn check(
        &mut self,
        candidate: Candidate,
        dump: Option<&Path>,
        check: &mut Check,
    ) -> io::Result<()> {
        let found = self.run(candidate, &self.given, "candidate", false)?;
        if let Some(folder) = dump {
            found.dump(&folder.join(format!(
                "{}-{}.safetensors",
                candidate.backend.name().replace(':', "-"),
                candidate.variant
            )))?;
        }
        let (updates, mut errors) = split_updates(self.reference.errors(&found)?);
        check.tensors = errors.len();
        check.optimizer = Worst::of(&updates, |_| TOLERANCE);

        let is_in_doubt = |errors: &Errors| {
            Worst::of(errors, |_| TOLERANCE)
                .is_some_and(|worst| !worst.holds() && worst.error.is_finite())
        };
        let is_tf32 = candidate.is_tf32();
        let nudge = candidate.nudge();
        for draw in 0..REDRAWS {
            // TF32 misses the tolerance on every draw, and each run on CUDA compiles and tunes afresh.
            if !is_in_doubt(&errors)
                || is_tf32 && self.against_noise(&errors, nudge)?.is_some_and(|worst| worst.holds())
            {
                break;
            }
            check.method = Method::Redrawn;
            let again = self.redraw(candidate, nudge, draw)?;
            errors.iter_mut().for_each(|(name, error)| {
                *error = again.get(name).map_or(*error, |again| error.min(*again))
            });
        }
        check.worst = Worst::of(&errors, |_| TOLERANCE);
        if is_in_doubt(&errors) {
            (check.method, check.worst) = (Method::NoiseFloor, self.against_noise(&errors, nudge)?);
            if let Some(errors) = self.in_f64(candidate)? {
                check.method = Method::NoiseFloorAndF64;
                check.worst_in_f64 = Worst::of(&split_updates(errors).1, |_| F64_TOLERANCE);
            }
        }
        check.passed = [&check.worst, &check.worst_in_f64, &check.optimizer]
            .into_iter()
            .flatten()
            .all(Worst::holds);
        Ok(())
    }

    /// Holds the errors against how far rounding alone moves the reference.
    fn against_noise(&mut self, errors: &Errors, nudge: f32) -> io::Result<Option<Worst>> {
        let limits = self.noise_limits(errors, nudge)?;
        Ok(Worst::of(errors, |name| limits[name]))
    }

    /// For each of these tensors, the most that rounding explains.
    fn noise_limits(&mut self, errors: &Errors, nudge: f32) -> io::Result<Errors> {
        let rounding = self.own_rounding()?;
        let noises = (0..REDRAWS).map(|draw| Ok(self.redrawn_reference(nudge, draw)?.1.clone()));
        let noises = noises.collect::<io::Result<Vec<Errors>>>()?;
        let is_all_rounding = self.reference.has_only_rounding(&rounding);
        let limit = |name: &str| {
            let moves = noises.iter().filter_map(|noise| noise.get(name).copied());
            let moves = Vec::from_iter(moves.filter(|moved| moved.is_finite()));
            let cancelled = CANCELLED_MULTIPLE * moves.iter().copied().fold(0.0, f64::max);
            let is_noise = errors::in_layer(&rounding, name).any(|share| share > NOISE_SHARE);
            let cancelled = if is_noise { f64::INFINITY } else { cancelled };
            let is_gradient = errors::is_gradient(name);
            let most = if is_all_rounding && is_gradient { CANCELLED_MULTIPLE } else { TOLERANCE };
            let cancelled = cancelled.min(most * self.reference.faintness(name));
            // Another formula rounds differently where a sum cancels, and nudges do not show that.
            let last_digit = f64::from(f32::EPSILON) * self.reference.faintness(name);
            let floor = FLOOR_MULTIPLE * median(moves).unwrap_or(0.0);
            TOLERANCE.max(floor).max(cancelled).max(last_digit)
        };
        Ok(errors.keys().map(|name| (name.clone(), limit(name))).collect())
    }

    /// The candidate's errors on a nudged copy of the weights and inputs.
    fn redraw(&mut self, candidate: Candidate, nudge: f32, draw: u64) -> io::Result<Errors> {
        let found = self.run(candidate, &self.nudged(nudge, draw)?, "candidate", false)?;
        self.redrawn_reference(nudge, draw)?.0.errors(&found)
    }

    fn nudged(&self, nudge: f32, draw: u64) -> io::Result<Store> {
        let (nudged, mut rng) =
            (fresh_store(self.folder.path(), "nudged")?, fastrand::Rng::with_seed(draw));
        for name in self.given.names()? {
            let mut values = self.given.read(&name)?;
            // An imported model computes what its file has as data, so that must stay as it is.
            if name.starts_with("weight.") || name.starts_with("input.") && !name.contains(".data")
            {
                values
                    .iter_mut()
                    .for_each(|value| *value *= if rng.bool() { 1.0 + nudge } else { 1.0 - nudge });
            }
            nudged.write(&name, &self.given.dims(&name)?, &values)?;
        }
        Ok(nudged)
    }

    /// The reference on a nudged copy, and how far the nudge moved it from itself.
    fn redrawn_reference(&mut self, nudge: f32, draw: u64) -> io::Result<&(Reference, Errors)> {
        let key = (nudge.to_bits(), draw);
        if !self.redrawn.contains_key(&key) {
            let name = format!("reference-{}-{draw}", key.0);
            let found = self.run(Candidate::REFERENCE, &self.nudged(nudge, draw)?, &name, false)?;
            let noise = self.reference.errors(&found)?;
            self.redrawn.insert(key, (Reference::beside(found, &self.reference), noise));
        }
        Ok(&self.redrawn[&key])
    }

    /// How far the reference is from itself in `f64`. Empty where that does not fit in memory.
    fn own_rounding(&mut self) -> io::Result<Errors> {
        if self.reference_in_f64.is_none()
            && let Some(found) = unless_too_large(self.run(
                Candidate::REFERENCE,
                &self.given,
                "reference-f64",
                true,
            ))?
        {
            self.reference_in_f64 = Some(Reference::beside(found, &self.reference));
        }
        self.reference_in_f64
            .as_ref()
            .map_or_else(|| Ok(Errors::new()), |exact| self.reference.errors(exact.store()))
    }

    /// `None` where the backend lacks `f64`, or the model does not fit in memory at twice the size.
    fn in_f64(&self, candidate: Candidate) -> io::Result<Option<Errors>> {
        // CUDA has it, and needs it most: TF32 makes its noise floor high enough to hide a mistake.
        let Some(reference) =
            self.reference_in_f64.as_ref().filter(|_| candidate.backend.has_f64())
        else {
            return Ok(None);
        };
        unless_too_large(self.run(candidate, &self.given, "candidate", true))?
            .map(|found| reference.errors(&found))
            .transpose()
    }
}

fn unless_too_large(outcome: io::Result<Store>) -> io::Result<Option<Store>> {
    outcome.map(Some).or_else(|error| {
        let failure = error.get_ref().and_then(|cause| cause.downcast_ref::<Failure>());
        if failure.is_some_and(|failure| failure.status == Status::Oom) {
            Ok(None)
        } else {
            Err(error)
        }
    })
}

/// Optimizers are checked on identical gradients, so no noise excuses them.
fn split_updates(errors: Errors) -> (Errors, Errors) {
    errors.into_iter().partition(|(name, _)| name.starts_with("update."))
}
