//! Reads results, as they were written or as a spreadsheet saved them.

use super::{ResultsError, Row, cells, newer_schema};
use crate::environment::time_of_id;
use crate::{PhaseRow, Record, RunRow};
use csv::StringRecord;
use std::collections::HashMap;
use std::fmt::Write;
use std::path::Path;

/// How far down a title may push the header.
const HEADER_SEARCH_LINES: usize = 20;

/// Reads the runs in a results folder, or in a `runs.csv` under any name.
///
/// Phases come from the file beside it whose name has `phases` in place of `runs`, if there is one.
/// Encoding, separators, column order and number formats may be a spreadsheet's. A last row that
/// a killed writer left unfinished is skipped. [`crate::append`] has an example.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Record>, ResultsError> {
    let path = path.as_ref();
    let path = if path.is_dir() { path.join(RunRow::FILE) } else { path.to_owned() };
    let runs: Vec<RunRow> = read_rows(&path)?;

    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let phases_path = path.with_file_name(name.replace("runs", "phases"));
    let mut phases: HashMap<String, Vec<PhaseRow>> = HashMap::new();
    if phases_path != path && phases_path.is_file() {
        for row in read_rows::<PhaseRow>(&phases_path)? {
            phases.entry(row.run_id.clone()).or_default().push(row);
        }
    }
    let record = |mut run: RunRow| {
        // Spreadsheets respell dates, often ambiguously; the id holds the same moment.
        if !run.started_at.ends_with('Z')
            && let Some(time) = time_of_id(&run.run_id)
        {
            run.started_at = time;
        }
        let mut phases = phases.remove(&run.run_id).unwrap_or_default();
        phases.sort_by_key(|row| (row.step, row.phase as u8));
        Record { run, phases }
    };
    Ok(runs.into_iter().map(record).collect())
}

fn read_rows<R: Row>(path: &Path) -> Result<Vec<R>, ResultsError> {
    let bytes = std::fs::read(path).map_err(|error| ResultsError::new(path, error))?;
    parse(&decode(&bytes)).map_err(|cause| ResultsError::new(path, cause))
}

/// UTF-8, UTF-16 by its byte-order mark, or else the code page that Excel saves in.
fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    // A file that ends inside a character is torn, and still UTF-8.
    let is_utf8 = str::from_utf8(bytes).map_or_else(|error| error.error_len().is_none(), |_| true);
    let encoding = if is_utf8 { encoding_rs::UTF_8 } else { encoding_rs::WINDOWS_1252 };
    encoding.decode(bytes).0
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Word,
    Count,
    Decimal,
}

struct Column {
    name: String,
    position: usize,
    kind: Kind,
    is_required: bool,
}

struct Header {
    offset: usize,
    lines_above: usize,
    delimiter: u8,
    names: Vec<String>,
}

fn find_header(text: &str) -> Option<Header> {
    let mut offset = 0;
    for (lines_above, line) in text.split_inclusive(['\n', '\r']).enumerate() {
        for delimiter in [b',', b';', b'\t', b'|'] {
            let mut reader = reader(line, delimiter);
            let row = reader.records().next().and_then(Result::ok).unwrap_or_default();
            let name = |cell: &str| cell.trim().trim_matches('"').to_lowercase().replace(' ', "_");
            let names: Vec<String> = row.iter().map(name).collect();
            if names.len() > 1 && names.iter().any(|name| name == "run_id") {
                let lines_above = text[..offset].lines().count().min(lines_above);
                return Some(Header { offset, lines_above, delimiter, names });
            }
        }
        offset += line.len();
        if lines_above > 2 * HEADER_SEARCH_LINES {
            break;
        }
    }
    None
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

fn columns<R: Row>(header: &Header) -> Result<Vec<Column>, String> {
    let mut columns = Vec::new();
    for (name, default) in R::default().fields() {
        let is_required = R::REQUIRED.contains(&name.as_str());
        let kind = match name.as_str() {
            "loss" => Kind::Decimal,
            name if name.contains("_ms") => Kind::Decimal,
            name if name == "status" || name.ends_with("phase") => Kind::Word,
            _ if default.is_string() => Kind::Text,
            _ => Kind::Count,
        };
        let mut positions = (0..header.names.len()).filter(|at| header.names[*at] == name);
        match (positions.next(), positions.next()) {
            (Some(position), None) => columns.push(Column { name, position, kind, is_required }),
            (Some(_), Some(_)) => return Err(format!("the column `{name}` comes twice")),
            (None, _) if is_required => {
                return Err(format!("no column `{name}`; is this a {} file?", R::FILE));
            }
            (None, _) => {}
        }
    }
    Ok(columns)
}

fn parse<R: Row>(text: &str) -> Result<Vec<R>, String> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let header = find_header(text)
        .ok_or_else(|| format!("no header with `run_id`; is this a {} file?", R::FILE))?;
    let columns = columns::<R>(&header)?;
    let names: StringRecord = columns.iter().map(|column| &column.name).collect();
    let body = &text[header.offset..];
    let mark = decimal_mark(body, header.delimiter, &columns);
    let width = columns.iter().map(|column| column.position + 1).max().unwrap_or(0);

    let mut reader = reader(body, header.delimiter);
    let (mut raw, mut clean, mut rows) = (StringRecord::new(), StringRecord::new(), Vec::new());
    let mut number = header.lines_above;
    while reader.read_record(&mut raw).map_err(|error| error.to_string())? {
        number += 1;
        let is_header = |cell: &str| cell.trim().eq_ignore_ascii_case("run_id");
        let is_blank = raw.iter().all(|cell| cell.trim().is_empty());
        if number == header.lines_above + 1 || is_blank || raw.get(1).is_some_and(is_header) {
            continue;
        }
        let start = raw.position().map_or(0, |position| position.byte() as usize);
        let is_last = reader.position().byte() as usize == body.len();
        let is_short = raw.len() < width;
        if is_last && is_torn(&body[start..], is_short || raw[width - 1].is_empty()) {
            break;
        }
        if is_short || raw.iter().skip(header.names.len()).any(|cell| !cell.trim().is_empty()) {
            let expected = header.names.len();
            return Err(format!("row {number} has {} cells, the header {expected}", raw.len()));
        }
        clean.clear();
        for column in &columns {
            let cell = &raw[column.position];
            push_clean(&mut clean, cell, column, mark)
                .map_err(|cause| format!("row {number}, {}: `{cell}` {cause}", column.name))?;
        }
        rows.push(clean.deserialize(Some(&names)).map_err(|error| match error.kind() {
            csv::ErrorKind::Deserialize { err, .. } => format!("row {number}: {}", err.kind()),
            _ => format!("row {number}: {error}"),
        })?);
    }
    Ok(rows)
}

/// Our own rows end with a line break after a cell that is never empty.
fn is_torn(last_row: &str, lacks_last_cell: bool) -> bool {
    let in_quotes = last_row.matches('"').count() % 2 == 1;
    in_quotes || (lacks_last_cell && !last_row.ends_with(['\n', '\r']))
}

/// The first cell that leaves no doubt decides for the file.
fn decimal_mark(body: &str, delimiter: u8, columns: &[Column]) -> char {
    let decimals = || columns.iter().filter(|column| column.kind == Kind::Decimal);
    let mut has_commas = false;
    for row in reader(body, delimiter).records().flatten() {
        for cell in decimals().filter_map(|column| row.get(column.position)) {
            if let Some(mark) = cells::decimal_mark(cell.trim()) {
                return mark;
            }
            has_commas |= cell.contains(',');
        }
    }
    if has_commas && delimiter != b',' { ',' } else { '.' }
}

fn push_clean(
    row: &mut StringRecord,
    cell: &str,
    column: &Column,
    mark: char,
) -> Result<(), String> {
    let is_free_text =
        ["note", "error", "scenario_file", "warnings"].contains(&column.name.as_str());
    let cell = if is_free_text { cell } else { cell.trim() };
    let mut number = String::new();
    match column.kind {
        _ if cell.is_empty() && column.is_required => return Err("is empty".into()),
        Kind::Text => row.push_field(cells::unprotect(cell)),
        _ if cell.is_empty() => row.push_field(cell),
        Kind::Word => row.push_field(&cell.to_lowercase()),
        Kind::Count => {
            let count = cells::whole_number(cell)?;
            if let Some(refusal) = newer_schema(count).filter(|_| column.name == "schema") {
                return Err(refusal);
            }
            let _ = write!(number, "{count}");
            row.push_field(&number);
        }
        Kind::Decimal => {
            let value = cells::decimal(cell, mark)?;
            if column.name != "loss" && !(value.is_finite() && value >= 0.0) {
                return Err("is not a duration".into());
            }
            let _ = write!(number, "{value}");
            row.push_field(&number);
        }
    }
    Ok(())
}
