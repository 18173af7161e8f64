//! How memory and time grow along a sweep.

use super::summary::label;
use super::{first_and_later_launches, grouped};
use burn_meter::{Record, Status};
use burn_repro_model::Settings;
use burn_repro_model::text::{bytes, count, milliseconds};
use burn_repro_plan::work::{self, Work};
use burn_repro_scenarios::Scenario;

/// A jump is a cliff when it is this many times what the work explains.
const CLIFF: f64 = 2.5;

pub struct Point<'a> {
    pub value: u64,
    pub record: &'a Record,
    work: Option<Work>,
}

/// One variant's runs along one key, with the other keys fixed.
pub struct Series<'a> {
    pub key: String,
    pub name: String,
    pub points: Vec<Point<'a>>,
}

pub struct Metric {
    pub name: &'static str,
    pub of: fn(&Record) -> Option<f64>,
    pub show: fn(f64) -> String,
    explained_by: fn(Work) -> f64,
    /// A smaller rise is noise, whatever its ratio.
    least_rise: f64,
}

pub const METRICS: [Metric; 3] = [
    Metric {
        name: "peak",
        of: |record| record.run.peak_bytes.map(|bytes| bytes as f64),
        show: |value| bytes(value as u64),
        explained_by: |work| work.elements,
        least_rise: (1 << 20) as f64,
    },
    Metric {
        name: "first step",
        of: |record| record.run.first_step_ms.filter(|_| !record.run.was_busy()),
        show: milliseconds,
        explained_by: |work| work.operations,
        least_rise: 100.0,
    },
    Metric {
        name: "later steps",
        of: |record| record.run.step_ms.filter(|_| !record.run.was_busy()),
        show: milliseconds,
        explained_by: |work| work.operations,
        least_rise: 20.0,
    },
];

fn swept_keys(command: &str) -> Vec<String> {
    let words = shlex::split(command).unwrap_or_default();
    let after_flag =
        words.windows(2).filter(|pair| pair[0] == "--over").map(|pair| pair[1].as_str());
    let overs = after_flag.chain(words.iter().filter_map(|word| word.strip_prefix("--over=")));
    overs.filter_map(|over| Some(over.split_once('=')?.0.trim().to_owned())).collect()
}

/// The series among runs of one scenario; none unless they come from a sweep.
pub fn series<'a>(records: &'a [Record], scenario: Option<&Scenario>) -> Vec<Series<'a>> {
    let mut all = Vec::new();
    for sweep in grouped(records, |record| record.run.invocation_id.clone()) {
        let keys = swept_keys(&sweep[0].run.command);
        for key in &keys {
            let name = |record: &&Record| {
                let mut fixed = Settings::parse(&record.run.settings);
                fixed.0.retain(|other, _| other != key && keys.contains(other));
                format!("{} {fixed}", label(&record.run)).trim_end().to_owned()
            };
            let point = |record: &'a Record| {
                let settings = Settings::parse(&record.run.settings);
                Some(Point {
                    value: *settings.0.get(key)?,
                    record,
                    work: scenario.and_then(|s| {
                        work::of(&*s.model, s.stored_settings(&settings.to_string()).ok()?)
                    }),
                })
            };
            for runs in grouped(sweep.iter().copied(), name) {
                let (name, mut points) =
                    (name(&runs[0]), runs.into_iter().filter_map(point).collect::<Vec<_>>());
                points.sort_by_key(|point| point.value);
                all.extend((!points.is_empty()).then(|| Series { key: key.clone(), name, points }));
            }
        }
    }
    all
}

impl Series<'_> {
    pub fn measured(&self, metric: &Metric) -> Vec<(&Point<'_>, f64)> {
        let finished = self.points.iter().filter(|point| point.record.run.status == Status::Ok);
        finished
            .filter_map(|point| {
                Some((point, (metric.of)(point.record).filter(|value| *value > 0.0)?))
            })
            .collect()
    }

    /// The slope of the least-squares line through the logarithms.
    pub fn exponent(&self, metric: &Metric) -> Option<f64> {
        let measured = self.measured(metric);
        if measured.first()?.0.value == measured.last()?.0.value {
            return None;
        }
        let logs = || measured.iter().map(|(point, value)| ((point.value as f64).ln(), value.ln()));
        let mean = logs().map(|(x, _)| x).sum::<f64>() / measured.len() as f64;
        Some(
            logs().map(|(x, y)| (x - mean) * y).sum::<f64>()
                / logs().map(|(x, _)| (x - mean).powi(2)).sum::<f64>(),
        )
    }

    pub fn cliffs(&self) -> Vec<String> {
        let mut cliffs = Vec::new();
        for metric in &METRICS {
            for pair in self.measured(metric).windows(2) {
                let [(from, before), (to, after)] = [pair[0], pair[1]];
                let work = match from.work.zip(to.work) {
                    Some((from, to)) => (metric.explained_by)(to) / (metric.explained_by)(from),
                    None => to.value as f64 / from.value as f64,
                };
                if after / before > CLIFF * work.max(1.0) && after - before > metric.least_rise {
                    cliffs.push(format!(
                        "cliff: in {}, from {}={} to {} the {} went from {} to {}, {:.1} times, for {work:.2} times the work.",
                        self.name, self.key, from.value, to.value, metric.name, (metric.show)(before), (metric.show)(after), after / before
                    ));
                }
            }
        }
        cliffs
    }

    pub fn findings(&self) -> Vec<String> {
        let growth = |metric: &Metric| {
            let (measured, exponent) = (self.measured(metric), self.exponent(metric)?);
            let [first, last] =
                [measured.first()?, measured.last()?].map(|(_, value)| (metric.show)(*value));
            Some(format!("{} {first} → {last} (∝ {}^{exponent:.2})", metric.name, self.key))
        };
        let growths: Vec<String> = METRICS.iter().filter_map(growth).collect();
        let (mut findings, cliffs) = (Vec::new(), self.cliffs());
        if !growths.is_empty() {
            let calm =
                if cliffs.is_empty() { " No jump is out of line with the work." } else { "" };
            findings.push(format!("{}: {}.{calm}", self.name, growths.join("; ")));
        }
        findings.extend(cliffs);
        findings.extend(self.launch_storm());
        findings
    }

    /// A first step whose launches grow with the key, while a later step's do not.
    fn launch_storm(&self) -> Option<String> {
        let counted = |point: &Point| {
            let (first, later) = first_and_later_launches(point.record);
            Some((point.value, first?, later?))
        };
        let mut counted = self.points.iter().filter_map(counted);
        let ((small, first_small, later_small), (large, first_large, later_large)) =
            (counted.next()?, counted.next_back()?);
        let is_storm = large > small
            && first_large / 2 > first_small
            && first_large / 10 > later_large
            && later_large / 2 <= later_small;
        is_storm.then(|| {
            format!(
                "In {}, the first step's kernel launches grow from {} to {}, about {:.0} for each unit of `{}`, while a later step's go from {} to {}.",
                self.name,
                count(first_small),
                count(first_large),
                (first_large - first_small) as f64 / (large - small) as f64,
                self.key,
                count(later_small),
                count(later_large)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sweep(key: &str, peaks: [(u64, u64); 3]) -> (Option<f64>, Vec<String>) {
        let scenario = Scenario::load("c3d-512").unwrap();
        let records = peaks.map(|(value, mebibytes)| {
            let mut record = Record::default();
            record.run.command = format!("burn-repro sweep c3d-512 --over {key}=1");
            record.run.settings =
                scenario.settings(false, &[format!("{key}={value}")]).unwrap().to_string();
            record.run.peak_bytes = Some(mebibytes << 20);
            record
        });
        let series = series(&records, Some(&scenario)).remove(0);
        (series.exponent(&METRICS[0]), series.cliffs())
    }

    #[test]
    fn growth_in_line_with_the_work_is_no_cliff() {
        let (exponent, cliffs) = sweep("side", [(64, 100), (256, 1600), (1024, 25_600)]);
        assert!((exponent.unwrap() - 2.0).abs() < 1e-9 && cliffs.is_empty(), "{cliffs:?}");
    }

    #[test]
    fn the_threads_jump_is_one() {
        let (_, cliffs) = sweep("width", [(128, 1000), (256, 1035), (512, 10_013)]);
        assert!(matches!(&cliffs[..], [cliff] if cliff.contains("width=256 to 512")), "{cliffs:?}");
    }
}
