//! The CSV files under concurrency, kills, foreign files and spreadsheets.

use burn::tensor::Device;
use burn_meter::{Meter, Phase, Record, append, read};
use std::{fs, path::Path};
use tempfile::tempdir;

fn record(note: &str) -> Record {
    let meter = Meter::new(&Device::flex());
    meter.step(|| meter.phase(Phase::Forward, || ()));
    let mut record = meter.record("net");
    record.run.note = note.to_owned();
    record.run.peak_bytes = Some(13_999_538_176);
    record.run.step_ms = Some(1.234);
    record.run.loss = Some(-0.25);
    record
}

fn stored(records: &[Record]) -> (tempfile::TempDir, String) {
    let folder = tempdir().unwrap();
    records.iter().for_each(|record| append(&folder, record).unwrap());
    let text = fs::read_to_string(folder.path().join("runs.csv")).unwrap();
    (folder, text)
}

#[test]
fn notes_stay_text_and_read_back_as_typed() {
    let notes = ["=1+1", "'=quoted", "a \"b\", c\r\nd\ne", " @x ", "-rf", "-1", "größer"];
    let records = notes.map(record);
    let (folder, text) = stored(&records);
    assert!(text.contains(",'=1+1,") && text.contains(",-0.25,"));
    assert_eq!(read(&folder).unwrap(), records);
}

#[test]
fn concurrent_appends_are_whole() {
    let folder = tempdir().unwrap();
    let record = record(&"long\n".repeat(5000));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..5).for_each(|_| append(&folder, &record).unwrap()));
        }
    });
    let runs: Vec<_> = read(&folder).unwrap().into_iter().map(|record| record.run).collect();
    assert_eq!(runs, vec![record.run; 40]);
}

#[test]
fn a_kill_at_any_byte_spoils_no_other_row() {
    let [first, torn, later] = ["first", "größer \"two\"\nlines", "later"].map(record);
    let (folder, text) = stored(&[first.clone(), torn]);
    let first_ends = stored(std::slice::from_ref(&first)).1.len();
    for cut in 0..text.len() {
        fs::write(folder.path().join("runs.csv"), &text.as_bytes()[..cut]).unwrap();
        fs::write(folder.path().join("phases.csv"), "").unwrap();
        if cut >= first_ends {
            let found = read(&folder).unwrap();
            assert_eq!(found[0].run, first.run, "cut at {cut}");
            assert!(found.iter().all(|found| found.run.invocation_id == found.run.run_id));
        }
        append(&folder, &later).unwrap();
        let records = read(&folder).unwrap();
        assert_eq!(records.last(), Some(&later), "cut at {cut}");
        let is_whole = |Record { run, .. }: &Record| run.invocation_id == run.run_id;
        assert!(records.iter().all(is_whole), "cut at {cut}");
        assert!(cut < first_ends || records[0].run == first.run, "cut at {cut}");
        assert!(records.iter().all(|record| record.run.peak_bytes == first.run.peak_bytes));
    }
}

#[test]
fn foreign_and_newer_files_are_refused_untouched() {
    let (folder, ours) = stored(&[record("")]);
    let path = folder.path().join("runs.csv");
    let phases = fs::read(folder.path().join("phases.csv")).unwrap();
    for (text, cause) in [("name,age\nx,3", "`name`"), (&ours.replace("\n3,", "\n4,"), "schema 4")]
    {
        fs::write(&path, text).unwrap();
        let error = append(&folder, &record("")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert!(read(&folder).is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
        assert_eq!(fs::read(folder.path().join("phases.csv")).unwrap(), phases);
    }
}

/// Saves as a German spreadsheet would, after its user reversed the columns and added one.
fn resave(text: &str, path: &Path, edit: impl Fn(&str) -> String) {
    let mut writer = csv::WriterBuilder::new().delimiter(b';').from_writer(Vec::new());
    for row in csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes()).records() {
        let cell = |cell: &str| match cell {
            _ if cell.parse::<f64>().is_ok() => edit(&cell.replace('.', ",")),
            _ if cell.ends_with('Z') => "01.02.2026 10:00".to_owned(),
            _ => cell.to_owned(),
        };
        let cells: Vec<String> = row.unwrap().iter().rev().map(cell).collect();
        writer.write_record(cells.iter().map(String::as_str).chain(["mine"])).unwrap();
    }
    let rows = String::from_utf8(writer.into_inner().unwrap()).unwrap();
    fs::write(path, format!("\u{feff}My runs\r\n{};;;\r\n\r\n", rows.replace('\n', "\r\n")))
        .unwrap();
}

#[test]
fn a_spreadsheet_round_trip_reads_the_same_or_names_the_row() {
    let original = record("=a;b");
    let (folder, text) = stored(std::slice::from_ref(&original));
    let path = folder.path().join("saved.csv");
    resave(&text, &path, str::to_owned);
    assert_eq!(read(&path).unwrap()[0].run, original.run);

    resave(&text, &path, |cell| cell.replace("13999538176", "1,4E+10"));
    let error = read(&path).unwrap_err().to_string();
    assert!(error.contains("row 3, peak_bytes: `1,4E+10` was rounded"), "{error}");
}

#[test]
fn a_missing_allocator_is_named() {
    let device = burn::tensor::Device::flex();
    let refusal = burn_meter::Meter::builder(&device).start().err().unwrap();
    assert!(refusal.to_string().contains("#[global_allocator]"));
    assert!(
        burn_meter::Meter::new(&device).record("net").run.warnings.contains("#[global_allocator]")
    );
}
