//! Reads a scenario's TOML.

use crate::sizes::{Limit, Size, SizeTable, Sizes};
use crate::{Error, Scenario, registry};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A scenario that names a model crate.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CrateFile {
    model: String,
    #[serde(default)]
    title: String,
    #[serde(default)]
    reported: String,
    #[serde(default)]
    sizes: SizeTable,
    #[serde(default)]
    quick: SizeTable,
}

pub fn read(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path)?;
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::FileTooLarge(MAX_FILE_BYTES));
    }
    Ok(burn_repro_results::decode(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

fn from_toml<T: serde::de::DeserializeOwned>(source: &str) -> Result<T, Error> {
    toml::from_str(source).map_err(|error| Error::Net(error.into()))
}

/// What a scenario that describes its own net says around it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct DescribedFile {
    model: Option<toml::Value>,
    title: String,
    reported: String,
    problem: Option<described::Problem>,
    against: Option<String>,
    limits: BTreeMap<String, Limit>,
    sizes: SizeTable,
    quick: SizeTable,
}

pub fn parse(name: &str, source: &str) -> Result<Scenario, Error> {
    let file: DescribedFile = from_toml(source)?;
    if file.model.is_some() {
        return parse_crate_file(name, source);
    }
    let model = described::Described::parse(source, file.problem)?;
    let mut sizes = Sizes { full: file.sizes, quick: file.quick, limits: file.limits };
    if let Some(batch) = model.batch() {
        sizes.full.entry("batch".into()).or_insert(Size::Number(batch));
        if sizes.quick.is_empty() {
            sizes.quick.insert("batch".into(), Size::Number(batch.min(2)));
        }
    }
    let is_plain = |key: &&String| {
        !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if let Some(key) = sizes.full.keys().find(|key| !is_plain(key)) {
        return Err(Error::SizeName(key.clone()));
    }
    sizes
        .quick
        .keys()
        .try_for_each(|key| sizes.check_key(key, &[]))
        .map_err(|cause| cause.within("in [quick]"))?;
    sizes
        .limits
        .keys()
        .try_for_each(|key| sizes.check_key(key, &[]))
        .map_err(|cause| cause.within("in [limits]"))?;
    Ok(Scenario {
        name: name.to_owned(),
        title: file.title,
        reported: file.reported,
        model: std::sync::Arc::new(model),
        family: source.to_owned(),
        source: source.to_owned(),
        is_built_in: false,
        against: file.against,
        sizes,
    })
}

fn parse_crate_file(name: &str, source: &str) -> Result<Scenario, Error> {
    let file: CrateFile = from_toml(source)?;
    let names: Vec<&str> = registry::MODELS.iter().map(|(name, _)| *name).collect();
    let (_, model) = registry::MODELS
        .iter()
        .find(|(name, _)| *name == file.model)
        .ok_or_else(|| Error::unknown("model", &file.model, &names))?;

    // The model's first built-in scenario says which keys there are.
    let built_in = registry::BUILT_IN
        .iter()
        .filter_map(|(_, source)| from_toml::<CrateFile>(source).ok())
        .find(|other| other.model == file.model);
    let mut sizes = built_in
        .map(|other| Sizes { full: other.sizes, quick: other.quick, ..Default::default() })
        .unwrap_or_default();
    file.sizes.keys().chain(file.quick.keys()).try_for_each(|key| sizes.check_key(key, &[]))?;
    sizes.full.extend(file.sizes);
    sizes.quick.extend(file.quick);
    Ok(Scenario {
        name: name.to_owned(),
        title: file.title,
        reported: file.reported,
        model: model(),
        family: file.model,
        against: None,
        source: source.to_owned(),
        is_built_in: false,
        sizes,
    })
}
