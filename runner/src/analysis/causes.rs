//! Names the causes of a peak, by rules over the measurements alone.

use burn_meter::ledger::{Breakdown, Kind};
use burn_meter::rows::Kept;
use burn_meter::{Record, events::Failure};
use burn_repro_model::text::{bytes, percent};

/// Less than this is never the problem, whatever its share.
const LEAST_BYTES: u64 = 4 << 20;

pub struct Cause {
    pub name: &'static str,
    pub evidence: String,
    /// What holds for any model. The cures that fit this one are predicted apart.
    pub advice: &'static str,
    /// The lines to change.
    pub code: &'static str,
}

/// The main cause comes first. `record` is the run that was measured, if there was one.
pub fn find(breakdown: &Breakdown, record: Option<&Record>) -> Vec<Cause> {
    let (held, total) = (&breakdown.by_kind, breakdown.by_kind.total());
    let weighs = |bytes: u64, percent: u64| bytes >= LEAST_BYTES && bytes >= total / 100 * percent;
    let share = |part: u64| format!("{}, {} of the peak", bytes(part), percent(part, total));
    let mut causes: Vec<Cause> = record.into_iter().filter_map(buffer_limit).collect();

    // It has no bound, so it goes before whatever is larger now.
    let diagnosis = record.and_then(|record| super::diagnosis(&record.run));
    if let Some(growth) =
        diagnosis.and_then(|diagnosis| diagnosis.growth).filter(|growth| growth.kept.is_some())
    {
        let name = if growth.kept == Some(Kept::Graph) { "graph-retained" } else { "growth" };
        let evidence = format!(
            "Earlier steps have left {}.",
            bytes(growth.to_bytes.saturating_sub(growth.from_bytes))
        );
        causes.push(Cause { name, evidence, advice: "", code: "" });
    } else if weighs(held[Kind::EarlierGraphs], 10) {
        causes.push(Cause {
            name: "graph-retained",
            evidence: format!("Earlier steps still hold {}.", share(held[Kind::EarlierGraphs])),
            advice: "Burn frees a graph only in a backward pass. Build none where no backward pass follows, and keep values in place of tracked tensors.",
            code: "let output = model.valid().forward(input.inner());\nkept.push(loss.inner());",
        });
    }
    let (scratch, weights) =
        (held[Kind::Workspace].saturating_sub(breakdown.pooled_bytes), held[Kind::Parameters]);
    let place = breakdown.at.layer.as_ref().map_or_else(
        || format!("The {} phase", breakdown.at.phase),
        |layer| format!("The layer {layer}"),
    );
    // For a scenario, the cures are predicted.
    let is_own_loop = record.is_some_and(|record| super::is_own_loop(&record.run));
    let mut by_size = vec![
        (
            held[Kind::Activations],
            30,
            Cause {
                name: "activations",
                evidence: format!(
                    "What the forward pass saved for the backward pass takes {}{}.",
                    share(held[Kind::Activations]),
                    heaviest_part(breakdown)
                ),
                advice: if is_own_loop {
                    "`burn_lean::checkpoint` recomputes the part that keeps most, in place of keeping it. Measure that as another variant."
                } else {
                    ""
                },
                code: "",
            },
        ),
        (
            scratch,
            25,
            Cause {
                name: "workspace",
                evidence: format!(
                    "{place} uses {} as workspace, for copies and intermediate results.",
                    share(scratch)
                ),
                advice: "",
                code: "",
            },
        ),
        (
            held[Kind::OptimizerState],
            25,
            Cause {
                name: "optimizer-state",
                evidence: format!(
                    "The optimizer's moments take {}.",
                    share(held[Kind::OptimizerState])
                ),
                advice: "The moments are the price of this optimizer: momentum needs half of Adam's, and plain SGD none.",
                code: "",
            },
        ),
        (
            weights,
            25,
            Cause {
                name: "parameters",
                evidence: format!("The weights take {}.", share(weights)),
                advice: "Only a smaller model or a smaller `dtype` shrinks the weights.",
                code: "",
            },
        ),
    ];
    by_size.sort_by_key(|(bytes, ..)| std::cmp::Reverse(*bytes));
    let cache = record.and_then(allocator_cache);
    causes.extend(cache);
    causes.extend(
        by_size
            .into_iter()
            .filter(|(bytes, least, _)| weighs(*bytes, *least))
            .map(|(.., cause)| cause),
    );
    // Every tuned run has it, and it is no part of the peak.
    causes.extend(record.and_then(autotune));
    if causes.is_empty() && record.is_none_or(|record| super::piling_up(record).is_none()) {
        let evidence = format!(
            "The peak is {}, and no part of it is both large and out of proportion.",
            bytes(total)
        );
        causes.push(Cause { name: "nothing-unusual", evidence, advice: "", code: "" });
    }
    causes
}

/// The top-level part of the model that keeps more than half, if there is one.
fn heaviest_part(breakdown: &Breakdown) -> String {
    let top = |name: &str| name.split('.').next().unwrap_or_default().to_owned();
    let kept = |layers: &[&burn_meter::ledger::LayerRow]| {
        layers.iter().map(|layer| layer.kept_bytes).fold(0, u64::saturating_add)
    };
    let (parts, all) = (
        super::grouped(&breakdown.layers, |layer| top(&layer.name)),
        kept(&Vec::from_iter(&breakdown.layers)),
    );
    let heaviest = parts.iter().find(|part| part.len() > 1 && kept(part) > all / 2);
    heaviest.map_or_else(String::new, |part| {
        format!(
            "; {} of what the layers keep is in {}",
            percent(kept(part), all),
            top(&part[0].name)
        )
    })
}

fn buffer_limit(Record { run, .. }: &Record) -> Option<Cause> {
    Failure::of(run).is_some_and(|failure| failure.is_buffer_limit()).then(|| Cause {
        name: "buffer-limit",
        evidence: format!("The device refused a single buffer, whatever else was free: {}", run.error),
        advice: "Make the largest tensor smaller: lower the batch, or narrow the layer that makes it.",
        code: "",
    })
}

fn autotune(record: &Record) -> Option<Cause> {
    let peak = |is_first: bool| {
        record
            .phases
            .iter()
            .filter(|row| row.step > 0 && (row.step == 1) == is_first)
            .filter_map(|row| row.peak_bytes)
            .max()
    };
    let run = &record.run;
    // Rows of schema 1 have the tuner's bytes in their first step.
    let in_first_step =
        run.schema < 2 && run.features.contains("autotune") && run.reserved_bytes.is_some();
    let (tuning, own) = match in_first_step {
        true => (peak(true)?, peak(false)?),
        false => (run.tuning_bytes?, run.peak_bytes?),
    };
    (tuning > own.saturating_add(own / 2) && tuning - own >= LEAST_BYTES).then(|| Cause {
        name: "autotune",
        evidence: format!("The step needs {}, and tuning took {}: autotune probes the card, and runs its candidates for real.", bytes(own), bytes(tuning)),
        advice: "Build without the `autotune` feature, or give the pages back once the first step has tuned.",
        code: "device.memory_cleanup();",
    })
}

fn allocator_cache(Record { run, .. }: &Record) -> Option<Cause> {
    let (peak, reserved) = (run.peak_bytes?, run.reserved_bytes?);
    let needed = peak.max(run.tuning_bytes.unwrap_or(0));
    (reserved > needed.saturating_mul(2) && reserved - needed > 64 << 20).then(|| Cause {
        name: "allocator-cache",
        evidence: format!("The allocator holds {} for a peak of {}.", bytes(reserved), bytes(peak)),
        advice: "Every page is as large as the largest buffer, and one live tensor keeps a whole page. Pad inputs to a few shapes, start with the largest, or release the cache when the shape changes. On CUDA, `burn_lean::allocator` gives each tensor its exact size, as `lean` does.",
        code: "device.memory_cleanup();",
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn_meter::Status;

    /// The main cause of a GPU run whose steps peak at these MiB.
    fn main_cause(features: &str, peaks: [u64; 2], reserved: u64, error: &str) -> &'static str {
        let mut record = Record::default();
        for (step, peak) in (1..).zip(peaks) {
            let mut row = burn_meter::PhaseRow::default();
            (row.step, row.peak_bytes) = (step, Some(peak << 20));
            record.phases.push(row);
        }
        let run = &mut record.run;
        (run.features, run.peak_bytes, run.reserved_bytes) =
            (features.into(), Some(peaks[0] << 20), Some(reserved << 20));
        (run.status, run.error) =
            (if error.is_empty() { Status::Ok } else { Status::Oom }, error.into());
        find(&Breakdown::default(), Some(&record))[0].name
    }

    #[test]
    fn causes_that_only_a_gpu_has() {
        assert_eq!(main_cause("wgpu autotune", [284, 28], 300, ""), "autotune");
        assert_eq!(main_cause("wgpu", [284, 28], 300, ""), "nothing-unusual");
        assert_eq!(main_cause("cuda", [2000, 2000], 9900, ""), "allocator-cache");
        assert_eq!(
            main_cause("wgpu", [10, 10], 20, "can't allocate buffer of size 1 GB"),
            "buffer-limit"
        );
        let full = "out of device memory (failure #3, still claiming 3 buffer(s))";
        assert_eq!(main_cause("cuda", [10, 10], 20, full), "nothing-unusual");
    }
}
