//! Scenarios: a model, its sizes, and what was reported about it.

mod error;
mod file;
mod registry;
mod sizes;

pub use error::Error;

use burn_repro_model::{Model, Settings, Variant};
use sizes::Sizes;
use std::path::Path;
use std::sync::Arc;

const DEFAULT_STEPS: u32 = 3;

#[derive(Clone)]
pub struct Scenario {
    pub name: String,
    pub title: String,
    /// What the original report says.
    pub reported: String,
    pub model: Arc<dyn Model>,
    /// Equal for scenarios that differ only in their sizes.
    pub family: String,
    /// The TOML that it was read from.
    pub source: String,
    pub is_built_in: bool,
    /// A `KEY=VALUE` at which `run` measures `stock` too, for the verdict to compare with.
    pub against: Option<String>,
    sizes: Sizes,
}

/// A commented file to start from.
pub const STARTER: &str = include_str!("starter.toml");

pub fn built_in_names() -> Vec<&'static str> {
    registry::BUILT_IN.iter().map(|(name, _)| *name).collect()
}

impl Scenario {
    /// A built-in scenario by its name, or else a TOML file by its path.
    pub fn load(name_or_path: &str) -> Result<Self, Error> {
        if let Some((name, source)) =
            registry::BUILT_IN.iter().find(|(name, _)| *name == name_or_path)
        {
            return Ok(Self { is_built_in: true, ..Self::parse(name, source)? });
        }
        let path = Path::new(name_or_path);
        if !path.is_file() && path.extension().is_none() && path.components().count() <= 1 {
            return Err(Error::UnknownScenario {
                name: name_or_path.to_owned(),
                choices: built_in_names(),
            });
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        file::read(path)
            .and_then(|source| Self::parse(&name, &source))
            .map_err(|cause| cause.within(name_or_path))
    }

    pub fn parse(name: &str, source: &str) -> Result<Self, Error> {
        file::parse(name, source)
    }

    /// Every key's value, after `--quick` and then each `KEY=VALUE`.
    pub fn settings(&self, is_quick: bool, assignments: &[String]) -> Result<Settings, Error> {
        let in_file = |cause: Error| cause.within(&self.name);
        let unchanged = self.sizes.resolve(is_quick, &[], &[]).map_err(in_file)?;
        let knobs = self
            .model
            .knobs(&unchanged)
            .into_iter()
            .map(|knob| knob.key)
            .filter(|key| !unchanged.0.contains_key(*key));
        let option_in = |assignment: &String| {
            let (key, value) =
                assignment.split_once('=').map(|(key, value)| (key.trim(), value))?;
            (Settings::is_option(key) && !unchanged.0.contains_key(key))
                .then(|| (key.to_owned(), value.to_owned()))
        };
        let sizes =
            Vec::from_iter(assignments.iter().filter(|one| option_in(one).is_none()).cloned());
        let mut settings = self.sizes.resolve(is_quick, &sizes, &knobs.collect::<Vec<_>>())?;
        for (key, value) in assignments.iter().filter_map(option_in) {
            if !self.model.takes_dtype() {
                return Err(Error::NoOption(self.name.clone(), key));
            }
            settings.set_option(&key, &value).map_err(Error::Refused)?;
        }
        self.sizes.check_limits(&settings).map_err(in_file)?;
        self.model.check(&settings).map_err(Error::Refused).map_err(in_file)?;
        Ok(settings)
    }

    /// The steps of a run: what the sizes decide, or else what was asked for, or else the default.
    pub fn steps(&self, variant: &str, settings: &Settings, asked: Option<u32>) -> u32 {
        let steps = self.model.fixed_steps(variant, settings).or(asked);
        steps.or_else(|| self.model.default_steps(settings)).unwrap_or(DEFAULT_STEPS)
    }

    /// The `settings` cell of a stored run, checked like any input since it may have been edited.
    pub fn stored_settings(&self, cell: &str) -> Result<Settings, Error> {
        self.settings(false, &cell.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
    }

    /// The variants that `names` ask for: by default `stock` and `lean`.
    pub fn variants(&self, names: &[String]) -> Result<Vec<Variant>, Error> {
        let all = self.model.variants();
        let mut chosen: Vec<Variant> = Vec::new();
        let defaults = [Variant::STOCK.name, Variant::LEAN.name].map(str::to_owned);
        for name in if names.is_empty() { &defaults } else { names } {
            let matching = || all.iter().filter(|variant| name == "all" || variant.name == name);
            if matching().next().is_none() {
                let choices: Vec<&str> =
                    all.iter().map(|variant| variant.name).chain(["all"]).collect();
                return Err(Error::unknown("variant", name, &choices).within(&self.name));
            }
            for variant in matching() {
                if chosen.iter().all(|earlier| earlier.name != variant.name) {
                    chosen.push(*variant);
                }
            }
        }
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_resolves_at_both_sizes() {
        for name in built_in_names() {
            let scenario = Scenario::load(name).unwrap();
            assert_ne!(
                scenario.settings(true, &[]).unwrap(),
                scenario.settings(false, &[]).unwrap()
            );
            assert_eq!(scenario.variants(&[]).unwrap().len(), 2);
        }
    }

    #[test]
    fn the_zoo_has_pytorchs_parameters() {
        for (name, params) in [
            ("gpt2", 124_439_808),
            ("llama-135m", 134_515_008),
            ("llama-135m-lora", 460_800),
            ("bert-base", 109_514_298),
            ("vit-b-16", 86_567_656),
            ("resnet50", 25_557_032),
            ("mobilenet-v2", 3_504_872),
            ("lstm-lm", 19_780_400),
        ] {
            let scenario = Scenario::load(name).unwrap();
            assert_eq!(
                scenario.model.param_count(&scenario.settings(false, &[]).unwrap()).unwrap().0,
                params,
                "{name}"
            );
        }
    }

    #[test]
    fn a_key_follows_another_until_it_is_set() {
        let giant = Scenario::load("giant-conv1d").unwrap();
        let kernel = |sets: &[&str]| {
            giant
                .settings(false, &Vec::from_iter(sets.iter().map(|s| s.to_string())))
                .unwrap()
                .get("kernel")
        };
        assert_eq!([kernel(&["length=1e3"]), kernel(&["kernel=10", "length=1_000"])], [1000, 10]);
    }
}
