//! Runs a model in this process, for its crate's tests.

use crate::{Job, Model, Session, Settings};
use burn::tensor::Device;
use burn_meter::{Meter, RunRow};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Keeps tests off each other's random numbers.
pub fn exclusive() -> MutexGuard<'static, ()> {
    static GENERATOR: Mutex<()> = Mutex::new(());
    GENERATOR.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn train(model: &dyn Model, variant: &str, settings: &str, steps: u32) -> RunRow {
    let _guard = exclusive();
    let job = Job::new(variant, Settings::parse(settings), steps, 1);
    let meter = Meter::new(&Device::flex());
    model.train(&Session::new(&job, Device::flex(), &meter, None));
    meter.record("test").run
}

/// Every variant must bring the loss on its fixed batch below `share` of where it starts.
pub fn assert_loss_falls(model: &dyn Model, settings: &str, steps: u32, share: f64) {
    for variant in model.variants() {
        let [first, last] =
            [1, steps].map(|steps| train(model, variant.name, settings, steps).loss);
        assert!(
            first.zip(last).is_some_and(|(first, last)| last < share * first),
            "{}: {first:?} to {last:?}",
            variant.name
        );
    }
}
