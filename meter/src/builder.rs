//! Starts a meter for a loop of the user's own.

use crate::ResultsError;
use crate::environment::describe;
use crate::gauge::heap;
use crate::meter::{Meter, NO_ALLOCATOR, is_cpu};
use crate::options::Options;
use crate::own::Identity;
use burn::tensor::Device;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

/// Why a meter could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The device is the CPU, and the program has not installed [`CountingAllocator`](crate::CountingAllocator).
    #[error("{NO_ALLOCATOR}")]
    NoAllocator,
    /// A name, a variant, a setting or a limit that a row could not hold.
    #[error("{0}")]
    Invalid(String),
    /// The results folder cannot be appended to.
    #[error(transparent)]
    Results(#[from] ResultsError),
}

/// Says what a run is, and where it is stored. [`Meter::builder`] makes one.
#[derive(Debug)]
#[must_use = "call `start`"]
pub struct Builder {
    device: Device,
    identity: Identity,
    settings: BTreeMap<String, String>,
    results: Option<PathBuf>,
}

impl Meter {
    /// A meter like [`Meter::new`]'s, for a run that has a name and is stored however it ends.
    ///
    /// ```
    /// use burn_meter::{CountingAllocator, Meter};
    ///
    /// #[global_allocator]
    /// static ALLOCATOR: CountingAllocator = CountingAllocator;
    ///
    /// let (device, results) = (burn::tensor::Device::flex().autodiff(), tempfile::tempdir()?);
    /// let meter = Meter::builder(&device)
    ///     .name("gpt").variant("checkpointed").setting("batch", 8)
    ///     .results(results.path())
    ///     .memory_limit(8 << 30)
    ///     .start()?;
    /// meter.step(|| ());
    /// drop(meter);
    /// assert_eq!(burn_meter::read(&results)?[0].run.settings, "batch=8");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn builder(device: &Device) -> Builder {
        let program = std::env::current_exe()
            .ok()
            .and_then(|path| Some(path.file_stem()?.to_string_lossy().into_owned()));
        let identity = Identity {
            name: program.unwrap_or_else(|| "training".to_owned()),
            variant: "stock".to_owned(),
            ..Default::default()
        };
        Builder { device: device.clone(), identity, settings: BTreeMap::new(), results: None }
    }
}

impl Builder {
    /// What is trained; by default, the program's name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.identity.name = name.into();
        self
    }

    /// Which way of training it; by default `stock`. Variants of one name are compared side by side.
    pub fn variant(mut self, variant: impl Into<String>) -> Self {
        self.identity.variant = variant.into();
        self
    }

    /// Anything that tells this run from others. A key that is set twice keeps its last value.
    pub fn setting(mut self, key: impl Into<String>, value: impl Display) -> Self {
        self.settings.insert(key.into(), value.to_string());
        self
    }

    /// Appends the run to the CSV files in `folder` when the meter is dropped, memory runs out or the
    /// loop panics. If the process is killed, [`read`](crate::read) finds the run there all the same.
    ///
    /// This adds a panic hook, which calls the one before it, and on Unix handlers for Ctrl-C and
    /// SIGTERM where the program has none. They still end the process.
    pub fn results(mut self, folder: impl Into<PathBuf>) -> Self {
        self.results = Some(folder.into());
        self
    }

    /// Imitates a machine or a card with this many bytes: beyond them, the process aborts. On a GPU
    /// they include the driver's context.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.identity.memory_limit = Some(bytes);
        self
    }

    /// Call it before building the model, since what exists by then is not counted.
    pub fn start(mut self) -> Result<Meter, StartError> {
        self.check()?;
        if is_cpu(&self.device) && !heap::is_installed() {
            return Err(StartError::NoAllocator);
        }
        let pair = |(key, value): (&String, &String)| match value.is_empty()
            || value.contains(char::is_whitespace)
        {
            true => format!("{key}={value:?}"),
            false => format!("{key}={value}"),
        };
        self.identity.settings = Vec::from_iter(self.settings.iter().map(pair)).join(" ");
        let limit = self.identity.memory_limit;
        let options = Options {
            imitated_card: limit
                .and_then(|limit| Some(describe(&self.device).card?.at_most(limit))),
            heap_limit: limit.filter(|_| is_cpu(&self.device)),
            ..Options::for_own_loop(&self.device)
        };
        let meter = Meter::start(&self.device, options, &self.identity);
        self.results.as_deref().map_or(Ok(()), |folder| meter.keep_in(folder))?;
        if self.results.is_some() || limit.is_some() {
            meter.watch_for_crashes();
        }
        Ok(meter)
    }

    fn check(&self) -> Result<(), StartError> {
        let is_bad =
            |key: &&String| key.is_empty() || key.contains(|c: char| c.is_whitespace() || c == '=');
        if let Some(key) = self.settings.keys().find(is_bad) {
            return Err(StartError::Invalid(format!(
                "the setting's key `{key}` must be one word, without `=`"
            )));
        }
        if self.identity.name.trim().is_empty() || self.identity.variant.trim().is_empty() {
            return Err(StartError::Invalid(
                "a run's name and variant may not be empty".to_owned(),
            ));
        }
        match self.identity.memory_limit {
            Some(limit) if limit < 1 << 20 => Err(StartError::Invalid(format!(
                "a memory limit of {limit} is under 1 MiB; give it in bytes"
            ))),
            _ => Ok(()),
        }
    }
}
