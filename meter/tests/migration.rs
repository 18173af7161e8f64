//! Appending to a folder that the first release wrote.

use burn::tensor::Device;
use burn_meter::{Meter, Phase, Record, append, read};
use std::fs;
use tempfile::{TempDir, tempdir};

const RUNS: &str = include_str!("../../store/tests/schema-1/runs.csv");
const PHASES: &str = include_str!("../../store/tests/schema-1/phases.csv");

fn folder(runs: &str, phases: &str) -> TempDir {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("runs.csv"), runs).unwrap();
    fs::write(folder.path().join("phases.csv"), phases).unwrap();
    folder
}

fn new_record() -> Record {
    let meter = Meter::new(&Device::flex());
    meter.step(|| meter.phase(Phase::Forward, || ()));
    let mut record = meter.record("net");
    (record.run.tuning_bytes, record.phases[0].compiles) = (Some(7), Some(3));
    record
}

fn old_records() -> Vec<Record> {
    let records = read(folder(RUNS, PHASES)).unwrap();
    assert!(records.len() > 2 && records.iter().all(|r| r.run.schema == 1 && !r.phases.is_empty()));
    records
}

#[test]
fn every_old_row_stays_as_it_was() {
    let (folder, new) = (folder(RUNS, PHASES), new_record());
    append(&folder, &new).unwrap();
    assert_eq!(read(&folder).unwrap(), [old_records(), vec![new]].concat());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn a_kill_at_any_stage_loses_no_row() {
    let done = folder(RUNS, PHASES);
    append(&done, &new_record()).unwrap();
    let [runs, phases] =
        ["runs.csv", "phases.csv"].map(|name| fs::read_to_string(done.path().join(name)).unwrap());
    // The phases are migrated first, and each file by way of a draft.
    for (stored_phases, draft, text) in
        [(PHASES, "phases.csv.new", &phases), (&phases, "runs.csv.new", &runs)]
    {
        for cut in [0, 10, text.len() / 2, text.len()] {
            let (folder, new) = (folder(RUNS, stored_phases), new_record());
            fs::write(folder.path().join(draft), &text.as_bytes()[..cut]).unwrap();
            assert_eq!(read(&folder).unwrap(), old_records());
            append(&folder, &new).unwrap();
            assert_eq!(read(&folder).unwrap(), [old_records(), vec![new]].concat());
        }
    }
}

#[test]
fn a_torn_old_row_is_set_aside() {
    let (folder, new) = (folder(&format!("{RUNS}1,2026,\"half"), PHASES), new_record());
    append(&folder, &new).unwrap();
    assert_eq!(read(&folder).unwrap(), [old_records(), vec![new]].concat());
    assert_eq!(fs::read_to_string(folder.path().join("runs.csv.torn")).unwrap(), "1,2026,\"half\n");
}

#[test]
fn writers_that_wait_for_a_migration_lose_nothing() {
    for _ in 0..10 {
        let (folder, records) = (folder(RUNS, PHASES), [(); 8].map(|()| new_record()));
        std::thread::scope(|scope| {
            for record in &records {
                scope.spawn(|| append(&folder, record).unwrap());
            }
        });
        let stored = read(&folder).unwrap();
        assert!(old_records().iter().chain(&records).all(|record| stored.contains(record)));
    }
}

#[cfg(unix)]
#[test]
fn a_linked_file_stays_linked() {
    let (shared, own) = (folder(RUNS, PHASES), tempdir().unwrap());
    for name in ["runs.csv", "phases.csv"] {
        std::os::unix::fs::symlink(shared.path().join(name), own.path().join(name)).unwrap();
    }
    append(&own, &new_record()).unwrap();
    assert_eq!(read(&shared).unwrap().len(), old_records().len() + 1);
}
