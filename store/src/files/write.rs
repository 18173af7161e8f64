//! Appends whole rows, under a lock, and never damages what is there.

use super::{migrate, unfinished};
use crate::columns::{Column, Kind, Row};
use crate::error::{Cause, NewerSchema, ResultsError};
use crate::id::is_cut_id;
use crate::record::{PhaseRow, Record, RunRow};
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
        .map_err(|error| ResultsError::new(folder, Cause::NoFolder(error)))?;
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
        let open = || -> Result<Self, Cause> {
            let (mut file, mut content) = (lock(&path)?, Vec::new());
            file.read_to_end(&mut content)?;
            let headers = R::headers();
            let schema = headers.iter().position(|header| has_header(&content, header));
            let whole = whole_rows(&content, &headers[schema.unwrap_or(0)])?;
            let is_outdated = schema > Some(0);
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

    fn try_append<R: Row>(&mut self, rows: &[R]) -> Result<(), Cause> {
        let (whole, torn) = self.content.split_at(self.whole);
        if !torn.is_empty() {
            let aside = self.path.with_extension("csv.torn");
            let mut aside = OpenOptions::new().append(true).create(true).open(aside)?;
            aside.write_all(&[torn, b"\n"].concat())?;
            OpenOptions::new().write(true).open(&self.path)?.set_len(whole.len() as u64)?;
        }
        let widened;
        let whole = if self.is_outdated && !whole.is_empty() {
            widened = migrate::widen(whole, R::COLUMNS)?;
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
            writer.write_record(R::COLUMNS.iter().map(|column| column.name))?;
        }
        for row in rows {
            writer.write_record(cells(row)?.iter().map(crate::spreadsheet::protect))?;
        }
        self.file.write_all(&writer.into_inner().map_err(|error| error.into_error())?)?;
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

fn lock(path: &Path) -> Result<File, Cause> {
    loop {
        let opened = OpenOptions::new().read(true).append(true).create(true).open(path);
        let file = opened.map_err(Cause::NotWritable)?;
        file.lock()?;
        // A migration may have replaced the file while this one waited.
        if Handle::from_file(file.try_clone()?)? == Handle::from_path(path)? {
            return Ok(file);
        }
    }
}

fn has_header(content: &[u8], columns: &[Column]) -> bool {
    let mut reader = csv::Reader::from_reader(content);
    let names = columns.iter().map(|column| column.name.as_bytes());
    reader.byte_headers().is_ok_and(|found| found.iter().eq(names))
}

/// The length of `content` without a torn last row, or why the file is not ours to append to.
fn whole_rows(content: &[u8], columns: &[Column]) -> Result<usize, Cause> {
    let header = Vec::from_iter(columns.iter().map(|column| column.name)).join(",");
    if content.len() < header.len() && header.as_bytes().starts_with(content) {
        return Ok(0);
    }
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(content);
    let found = reader.byte_headers()?.clone();
    // It is found by name, since a newer schema may have moved it.
    let schema_column = columns.iter().find_map(|column| match column.kind {
        Kind::Schema(known) => {
            Some((found.iter().position(|name| name == column.name.as_bytes())?, known))
        }
        _ => None,
    });
    let (mut row, mut last_start, mut last_is_full) = (csv::ByteRecord::new(), 0, true);
    while reader.read_byte_record(&mut row)? {
        if let Some((at, known)) = schema_column
            && let Some(schema) =
                row.get(at).and_then(|cell| str::from_utf8(cell).ok()?.parse().ok())
        {
            NewerSchema::check(schema, known)?;
        }
        last_start = row.position().map_or(0, |position| position.byte() as usize);
        last_is_full = row.len() == columns.len() && {
            let last = String::from_utf8_lossy(&row[row.len() - 1]);
            !(last.is_empty() || columns[row.len() - 1].kind == Kind::Id && is_cut_id(&last))
        };
    }
    if !has_header(content, columns) {
        return Err(foreign_columns(&found, columns));
    }
    let last_row = &content[last_start..];
    let in_quotes = last_row.iter().filter(|byte| **byte == b'"').count() % 2 == 1;
    let is_torn = in_quotes || !(last_is_full || last_row.ends_with(b"\n"));
    // The reader counts the LF of a CRLF as the start of the next row.
    Ok(if is_torn { last_start + usize::from(last_row.starts_with(b"\n")) } else { content.len() })
}

fn foreign_columns(found: &csv::ByteRecord, columns: &[Column]) -> Cause {
    let expected = |at: usize| columns.get(at).map(|column| column.name);
    let at = (0..).find(|at| found.get(*at) != expected(*at).map(str::as_bytes)).unwrap_or(0);
    Cause::ForeignColumns {
        number: at + 1,
        found: String::from_utf8_lossy(found.get(at).unwrap_or(b"missing"))
            .chars()
            .take(40)
            .collect(),
        expected: expected(at).unwrap_or("none"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::columns::row;

    row! {
        /// A format that has gone through three schemas.
        Future in "future.csv" {
            schema: u32 => read_as(Kind::Schema(3)),
            run_id: String => required(),
            second: Option<u64> => since(2),
            ratio: Option<f64> => since(3),
            last: String,
        }
    }

    #[test]
    fn a_third_schema_appends_to_files_of_both_earlier_ones() {
        let old = Future { run_id: "old".into(), last: "x".into(), ..Default::default() };
        let new = Future { schema: 3, run_id: "new".into(), ratio: Some(0.25), ..old.clone() };
        for (text, old) in [
            ("schema,run_id,last\r\n1,old,x\r\n", Future { schema: 1, ..old.clone() }),
            (
                "schema,run_id,second,last\r\n2,old,7,x\r\n",
                Future { schema: 2, second: Some(7), ..old.clone() },
            ),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join(Future::FILE);
            fs::write(&path, text).unwrap();
            Table::open::<Future>(folder.path())
                .unwrap()
                .append(std::slice::from_ref(&new))
                .unwrap();
            let stored = crate::spreadsheet::rows::<Future>(&fs::read_to_string(path).unwrap());
            assert_eq!(stored.unwrap(), [old, new.clone()]);
        }
    }

    /// A column that is added without `since` would lock out every released folder.
    #[test]
    fn the_released_headers_are_known() {
        fn is_known<R: Row>(file: &str) -> bool {
            R::headers().iter().any(|header| has_header(file.as_bytes(), header))
        }
        assert!(is_known::<RunRow>(include_str!("../../tests/schema-1/runs.csv")));
        assert!(is_known::<RunRow>(include_str!("../../tests/schema-2/runs.csv")));
        assert!(is_known::<PhaseRow>(include_str!("../../tests/schema-1/phases.csv")));
        assert!(is_known::<PhaseRow>(include_str!("../../tests/schema-2/phases.csv")));
    }
}
