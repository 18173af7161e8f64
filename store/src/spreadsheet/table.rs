//! Finds a table's rows, whatever the separator, the order of the columns and the number format.

use super::cells;
use crate::columns::{Column, Kind, Row};
use crate::error::{Cause, CellFault, NewerSchema};
use crate::id::is_cut_id;
use csv::StringRecord;
use std::fmt::Write;

/// How far down a title may push the header.
const HEADER_SEARCH_LINES: usize = 20;

/// The column by which a header is recognised.
const KEY: &str = "run_id";

/// A column, and its position in the file.
type Placed = (&'static Column, usize);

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
            if names.len() > 1 && names.iter().any(|name| name == KEY) {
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

fn place<R: Row>(header: &Header) -> Result<Vec<Placed>, Cause> {
    let mut columns = Vec::new();
    for column in R::COLUMNS {
        let mut positions = (0..header.names.len()).filter(|at| header.names[*at] == column.name);
        match (positions.next(), positions.next()) {
            (Some(position), None) => columns.push((column, position)),
            (Some(_), Some(_)) => return Err(Cause::RepeatedColumn(column.name)),
            (None, _) if column.is_required => {
                return Err(Cause::MissingColumn { column: column.name, file: R::FILE });
            }
            (None, _) => {}
        }
    }
    Ok(columns)
}

/// The rows below the header. A last row that was left unfinished is skipped.
pub fn rows<R: Row>(text: &str) -> Result<Vec<R>, Cause> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let header = find_header(text).ok_or(Cause::NoHeader { key: KEY, file: R::FILE })?;
    let columns = place::<R>(&header)?;
    let names: StringRecord = columns.iter().map(|(column, _)| column.name).collect();
    let body = &text[header.offset..];
    let mark = decimal_mark(body, header.delimiter, &columns);
    let width = columns.iter().map(|(_, position)| position + 1).max().unwrap_or(0);

    let mut reader = reader(body, header.delimiter);
    let (mut raw, mut clean, mut rows) = (StringRecord::new(), StringRecord::new(), Vec::new());
    let mut number = header.lines_above;
    while reader.read_record(&mut raw)? {
        number += 1;
        let is_header = |cell: &str| cell.trim().eq_ignore_ascii_case(KEY);
        let is_blank = raw.iter().all(|cell| cell.trim().is_empty());
        if number == header.lines_above + 1 || is_blank || raw.get(1).is_some_and(is_header) {
            continue;
        }
        let start = raw.position().map_or(0, |position| position.byte() as usize);
        let is_last = reader.position().byte() as usize == body.len();
        let is_short = raw.len() < width;
        let is_cut = |(column, at): &Placed| {
            at + 1 == raw.len() && column.kind == Kind::Id && is_cut_id(&raw[*at])
        };
        let lacks_last_cell =
            || is_short || raw[width - 1].is_empty() || columns.iter().any(is_cut);
        if is_last && is_torn(&body[start..], lacks_last_cell()) {
            break;
        }
        if is_short || raw.iter().skip(header.names.len()).any(|cell| !cell.trim().is_empty()) {
            return Err(Cause::CellCount {
                row: number,
                found: raw.len(),
                expected: header.names.len(),
            });
        }
        clean.clear();
        for &(column, position) in &columns {
            let cell = &raw[position];
            push_clean(&mut clean, cell, column, mark).map_err(|fault| Cause::Cell {
                row: number,
                column: column.name,
                cell: cell.to_owned(),
                fault,
            })?;
        }
        rows.push(clean.deserialize(Some(&names)).map_err(|error| match error.kind() {
            csv::ErrorKind::Deserialize { err, .. } => {
                Cause::Row { row: number, fault: err.kind().clone() }
            }
            _ => error.into(),
        })?);
    }
    Ok(rows)
}

/// A whole row ends with a line break after a cell that is never empty.
fn is_torn(last_row: &str, lacks_last_cell: bool) -> bool {
    let in_quotes = last_row.matches('"').count() % 2 == 1;
    in_quotes || (lacks_last_cell && !last_row.ends_with(['\n', '\r']))
}

/// The first cell that leaves no doubt decides for the file.
fn decimal_mark(body: &str, delimiter: u8, columns: &[Placed]) -> char {
    let decimals = || {
        columns.iter().filter(|(column, _)| matches!(column.kind, Kind::Decimal | Kind::Duration))
    };
    let mut has_commas = false;
    for row in reader(body, delimiter).records().flatten() {
        for cell in decimals().filter_map(|(_, position)| row.get(*position)) {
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
) -> Result<(), CellFault> {
    let cell = if matches!(column.kind, Kind::FreeText) { cell } else { cell.trim() };
    let mut number = String::new();
    match column.kind {
        _ if cell.is_empty() && column.is_required => return Err(CellFault::Empty),
        Kind::Text | Kind::FreeText | Kind::Id => row.push_field(cells::unprotect(cell)),
        _ if cell.is_empty() => row.push_field(cell),
        Kind::Word => row.push_field(&cell.to_lowercase()),
        Kind::WholeNumber | Kind::Schema(_) => {
            let count = cells::whole_number(cell)?;
            if let Kind::Schema(known) = column.kind {
                NewerSchema::check(count, known)?;
            }
            let _ = write!(number, "{count}");
            row.push_field(&number);
        }
        Kind::Decimal | Kind::Duration => {
            let value = cells::decimal(cell, mark)?;
            if matches!(column.kind, Kind::Duration) && !(value.is_finite() && value >= 0.0) {
                return Err(CellFault::NotADuration);
            }
            let _ = write!(number, "{value}");
            row.push_field(&number);
        }
    }
    Ok(())
}
