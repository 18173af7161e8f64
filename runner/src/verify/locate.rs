//! Finds the layer where a difference starts.
//!
//! Both sides run again, and also store what each layer gives and what gradient it passes back. Watching a layer can
//! break up a fused kernel and so hide the fault. Then the watched layers are halved until the one that hides it is found.

use super::errors::Errors;
use super::layers::Layer;
use super::{Candidate, Execute, REDRAWS, TOLERANCE, Verification, Worst};
use crate::exchange::ExchangeOrder;
use anyhow::Result;
use burn_repro_model::Watch;
use serde::Serialize;

/// An error that stays within this factor over [`STEADY_DRAWS`] further draws is no flip's.
const STEADY_FACTOR: f64 = 1.25;
const STEADY_DRAWS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sign {
    /// Its inputs agree, and its output or its running statistics do not.
    Output,
    /// The gradient that comes to it agrees, and the one for an input does not.
    InputGradient,
    WeightGradient,
    /// The difference is gone once this layer's output is kept.
    HiddenByWatching,
    /// The run ended in it.
    Crash,
}

#[derive(Clone, Debug, Serialize)]
pub struct Origin {
    #[serde(flatten)]
    pub layer: Layer,
    pub sign: Sign,
    /// The relative L2 error there.
    pub error: Option<f64>,
}

/// A tensor that could differ first.
struct Probe<'a> {
    layer: &'a Layer,
    sign: Sign,
    tensor: String,
}

fn is_watched(tensor: &str) -> bool {
    tensor.split('.').nth(1) == Some("watched")
}

/// In the order in which a step computes them.
fn probes<'a>(layers: &'a [Layer], errors: &Errors) -> Vec<Probe<'a>> {
    let starting = |start: String| {
        errors
            .range(start.clone()..)
            .map(|(name, _)| name)
            .take_while(move |name| name.starts_with(&start))
    };
    let of_weights = |layer: &'a Layer, kind: &'static str| {
        let paths =
            layer.weights.iter().flat_map(|path| [format!("{path}."), format!("step1.{path}.")]);
        paths.flat_map(move |path| starting(format!("{kind}.{path}")))
    };
    let probe = |layer, sign| move |tensor: &String| Probe { layer, sign, tensor: tensor.clone() };
    let mut all = Vec::new();
    for (place, layer) in layers.iter().enumerate() {
        let own = starting(if place + 1 == layers.len() && layer.name == Layer::LOSS {
            "loss.".into()
        } else {
            Watch::outputs_of(place)
        });
        all.extend(own.chain(of_weights(layer, "statistic")).map(probe(layer, Sign::Output)));
    }
    for (place, layer) in layers.iter().enumerate().rev() {
        all.extend(starting(Watch::gradients_of(place)).map(probe(layer, Sign::InputGradient)));
        all.extend(of_weights(layer, "gradient").map(probe(layer, Sign::WeightGradient)));
    }
    // `lean` runs some layers as one, and then only one side has the tensors between them.
    all.retain(|probe| !is_watched(&probe.tensor) || errors[&probe.tensor].is_finite());
    all
}

impl Verification<'_> {
    fn errors_of(&self, candidate: Candidate) -> std::io::Result<Errors> {
        self.reference.errors(&self.run(candidate, &self.given, "candidate", false)?)
    }

    /// The first tensor whose difference is no matter of rounding.
    fn first_difference(
        &mut self,
        candidate: Candidate,
        layers: &[Layer],
        mut errors: Errors,
    ) -> Result<Option<Origin>> {
        let (probes, nudge, mut steady) = (probes(layers, &errors), candidate.nudge(), 0);
        let first_above = |errors: &Errors, limit: &dyn Fn(&str) -> f64| {
            probes.iter().position(|probe| errors[&probe.tensor] > limit(&probe.tensor))
        };
        for draw in 0..REDRAWS {
            let Some(first) =
                first_above(&errors, &|_| TOLERANCE).filter(|_| steady < STEADY_DRAWS)
            else {
                break;
            };
            let (again, tensor) = (self.redraw(candidate, nudge, draw)?, &probes[first].tensor);
            let [before, now] = [&errors, &again].map(|errors| errors[tensor]);
            // TF32's rounding is as steady as a mistake.
            let is_steady =
                before.max(now) <= STEADY_FACTOR * before.min(now) && !candidate.is_tf32();
            steady = if is_steady && self.reference.faintness(tensor) < 1.0 / TOLERANCE {
                steady + 1
            } else {
                0
            };
            errors.iter_mut().for_each(|(name, error)| {
                *error = again.get(name).map_or(*error, |again| error.min(*again))
            });
        }
        let first = if steady == STEADY_DRAWS {
            // A small mistake may pass the limit only some layers after it is made.
            let is_its_source = |at: usize| {
                let [earlier, own] = [at - 1, at].map(|at| errors[&probes[at].tensor]);
                earlier > (own / 4.0).max(TOLERANCE / 10.0)
            };
            first_above(&errors, &|_| TOLERANCE)
                .and_then(|first| (0..=first).rfind(|at| *at == 0 || !is_its_source(*at)))
        } else {
            let limits = self.noise_limits(&errors, nudge)?;
            first_above(&errors, &|tensor| limits[tensor])
        };
        let origin = |Probe { layer, sign, tensor }: &Probe| Origin {
            layer: (*layer).clone(),
            sign: *sign,
            error: Some(errors[tensor]),
        };
        Ok(first.map(|first| origin(&probes[first])))
    }
}

/// `worst` is what the candidate's check has failed on. Without `can_watch`, only the layers' weights tell.
pub fn locate(
    execute: Execute,
    candidate: Candidate,
    worst: &Worst,
    layers: &[Layer],
    can_watch: bool,
) -> Result<Option<Origin>> {
    let watching = |count: usize| {
        let watched = Vec::from_iter(layers[..count].iter().map(|layer| layer.name.clone()));
        move |candidate, order| {
            execute(candidate, ExchangeOrder { watched: watched.clone(), ..order })
        }
    };
    let still_differs = |errors: &Errors| {
        errors.get(&worst.tensor).is_some_and(|error| *error >= (worst.error / 4.0).min(0.01))
    };
    let with_all = watching(if can_watch { layers.len() } else { 0 });
    let mut verification = Verification::start(&with_all)?;
    let errors = verification.errors_of(candidate)?;
    if !can_watch
        && errors.iter().any(|(name, error)| name.starts_with("loss.") && *error > TOLERANCE)
    {
        return Ok(None);
    }
    if still_differs(&errors) {
        return verification.first_difference(candidate, layers, errors);
    }
    // Watching so many of the first layers leaves the fault, and so many hide it.
    let (mut leaves, mut hides) = (0, layers.len());
    while hides - leaves > 1 {
        let (count, with_some) = (leaves.midpoint(hides), watching(leaves.midpoint(hides)));
        *if still_differs(&Verification::start(&with_some)?.errors_of(candidate)?) {
            &mut leaves
        } else {
            &mut hides
        } = count;
    }
    Ok(can_watch.then(|| Origin {
        layer: layers[hides - 1].clone(),
        sign: Sign::HiddenByWatching,
        error: Some(worst.error),
    }))
}
