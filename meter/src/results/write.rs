//! Appends whole rows, under a lock, and never damages what is there.

use super::{Fallible, ResultsError, Row, migrate, newer_schema, unfinished};
use crate::environment::is_cut_id;
use crate::{PhaseRow, Record, RunRow};
use same_file::Handle;
use serde::Serialize;
use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

/// Appends a run to `runs.csv` and `phases.csv` in `folder`, which is created if need be.
///
/// Several processes may append at once. A file of an earlier schema gains the new columns; one
/// with other columns or a newer schema is refused and left as it is. A row that a killed writer
/// left unfinished moves to a `.torn` file.
///
/// ```
/// let folder = tempfile::tempdir()?;
/// let record = burn_meter::Meter::new(&burn::tensor::Device::flex()).record("my-net");
/// burn_meter::append(&folder, &record)?;
/// assert_eq!(burn_meter::read(&folder)?, [record]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn append(folder: impl AsRef<Path>, record: &Record) -> Result<(), ResultsError> {
    let (mut runs, mut phases) = open_both(folder.as_ref())?;
    // Killed runs go in with it, unless a writer that was killed in turn has stored them.
    let orphans = unfinished::orphans(folder.as_ref());
    let killed = || orphans.iter().map(|orphan| &orphan.record);
    let new_to = |table: &Table| {
        Vec::from_iter(killed().filter(|killed| !table.has(&killed.run.run_id)).chain([record]))
    };
    // Phases go first: a run's row then vouches for all of them.
    phases
        .append(&Vec::from_iter(new_to(&phases).iter().flat_map(|record| record.phases.clone())))?;
    runs.append(&Vec::from_iter(new_to(&runs).iter().map(|record| record.run.clone())))?;
    orphans.into_iter().for_each(unfinished::Orphan::remove);
    Ok(())
}

/// Finds out, before a run, whether [`append`] will work after it.
pub fn check_appendable(folder: &Path) -> Result<(), ResultsError> {
    open_both(folder).map(drop)
}

/// The locks are always taken in this order.
fn open_both(folder: &Path) -> Result<(Table, Table), ResultsError> {
    fs::create_dir_all(folder)
        .map_err(|error| ResultsError::new(folder, format!("cannot create the folder: {error}")))?;
    Ok((Table::open::<RunRow>(folder)?, Table::open::<PhaseRow>(folder)?))
}

/// A locked file that has been found fit to append to.
struct Table {
    path: PathBuf,
    file: File,
    content: Vec<u8>,
    /// How much of `content` is whole rows.
    whole: usize,
    is_outdated: bool,
}

impl Table {
    fn open<R: Row>(folder: &Path) -> Result<Self, ResultsError> {
        let path = folder.join(R::FILE);
        let open = || -> Fallible<Self> {
            let (mut file, mut content) = (lock(&path)?, Vec::new());
            file.read_to_end(&mut content)?;
            let mut old_columns = R::columns();
            old_columns.retain(|name| !R::ADDED.contains(&name.as_str()));
            let (whole, is_outdated) = match whole_rows(&content, &R::columns()) {
                Ok(whole) => (whole, false),
                Err(error) => (whole_rows(&content, &old_columns).map_err(|_| error)?, true),
            };
            Ok(Self { path: path.clone(), file, content, whole, is_outdated })
        };
        open().map_err(|error| ResultsError::new(&path, error))
    }

    fn has(&self, run_id: &str) -> bool {
        self.content[..self.whole]
            .windows(run_id.len().max(1))
            .any(|bytes| bytes == run_id.as_bytes())
    }

    fn append<R: Row>(&mut self, rows: &[R]) -> Result<(), ResultsError> {
        self.try_append(rows).map_err(|error| ResultsError::new(&self.path, error))
    }

    fn try_append<R: Row>(&mut self, rows: &[R]) -> Fallible<()> {
        let (whole, torn) = self.content.split_at(self.whole);
        if !torn.is_empty() {
            let aside = self.path.with_extension("csv.torn");
            let mut aside = OpenOptions::new().append(true).create(true).open(aside)?;
            aside.write_all(&[torn, b"\n"].concat())?;
            OpenOptions::new().write(true).open(&self.path)?.set_len(whole.len() as u64)?;
        }
        let widened;
        let whole = if self.is_outdated && !whole.is_empty() {
            widened = migrate::widen(whole, &R::columns())?;
            self.file = migrate::replace(&self.path, &widened)?;
            &widened
        } else {
            whole
        };
        let line_end: &[u8] = match whole.last() {
            None | Some(b'\n') => b"",
            Some(b'\r') => b"\n",
            Some(_) => b"\r\n",
        };
        let mut writer = csv::WriterBuilder::new()
            .terminator(csv::Terminator::CRLF)
            .from_writer(line_end.to_vec());
        if whole.is_empty() {
            writer.write_record(R::columns())?;
        }
        for row in rows {
            writer.write_record(cells(row)?.iter().map(burn_repro_files::protect))?;
        }
        self.file.write_all(&writer.into_inner()?)?;
        Ok(self.file.sync_data()?)
    }
}

/// The cells of a row, as the CSV serializer spells them.
fn cells(row: &impl Serialize) -> csv::Result<csv::StringRecord> {
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    writer.serialize(row)?;
    let line = writer.into_inner().map_err(|error| error.into_error())?;
    let mut cells = csv::StringRecord::new();
    csv::ReaderBuilder::new().has_headers(false).from_reader(&*line).read_record(&mut cells)?;
    Ok(cells)
}

fn lock(path: &Path) -> Fallible<File> {
    loop {
        let opened = OpenOptions::new().read(true).append(true).create(true).open(path);
        let file = opened.map_err(|error| format!("cannot write: {error}"))?;
        file.lock()?;
        // A migration may have replaced the file while this one waited.
        if Handle::from_file(file.try_clone()?)? == Handle::from_path(path)? {
            return Ok(file);
        }
    }
}

/// The length of `content` without a torn last row, or why the file is not ours to append to.
fn whole_rows(content: &[u8], columns: &[String]) -> Fallible<usize> {
    let header = columns.join(",");
    if content.len() < header.len() && header.as_bytes().starts_with(content) {
        return Ok(0);
    }
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(content);
    let found = reader.byte_headers()?.clone();
    let schema_at = found.iter().position(|name| name == b"schema");
    let (mut row, mut last_start, mut last_is_full) = (csv::ByteRecord::new(), 0, true);
    while reader.read_byte_record(&mut row)? {
        let schema = schema_at.and_then(|at| str::from_utf8(row.get(at)?).ok()?.parse().ok());
        if let Some(refusal) = schema.and_then(newer_schema) {
            return Err(refusal.into());
        }
        last_start = row.position().map_or(0, |position| position.byte() as usize);
        last_is_full = row.len() == columns.len() && {
            let last = String::from_utf8_lossy(&row[row.len() - 1]);
            !(last.is_empty() || columns[row.len() - 1].ends_with("_id") && is_cut_id(&last))
        };
    }
    if !found.iter().eq(columns.iter().map(String::as_bytes)) {
        return Err(foreign_columns(&found, columns).into());
    }
    let last_row = &content[last_start..];
    let in_quotes = last_row.iter().filter(|byte| **byte == b'"').count() % 2 == 1;
    let is_torn = in_quotes || !(last_is_full || last_row.ends_with(b"\n"));
    // The reader counts the LF of a CRLF as the start of the next row.
    Ok(if is_torn { last_start + usize::from(last_row.starts_with(b"\n")) } else { content.len() })
}

fn foreign_columns(found: &csv::ByteRecord, columns: &[String]) -> String {
    let differs = |at: &usize| found.get(*at) != columns.get(*at).map(String::as_bytes);
    let at = (0..).find(differs).unwrap_or(0);
    let name: String =
        String::from_utf8_lossy(found.get(at).unwrap_or(b"missing")).chars().take(40).collect();
    format!(
        "its columns are not this tool's (column {} is `{name}`, expected `{}`); \
         it was left untouched, so choose another results folder",
        at + 1,
        columns.get(at).map_or("none", String::as_str),
    )
}
