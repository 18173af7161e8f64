//! Gives a file of an earlier schema today's columns.

use crate::atomic_file::Draft;
use crate::columns::Column;
use crate::error::Cause;
use csv::ByteRecord;
use std::fs::File;
use std::io;
use std::path::Path;

/// The same rows under `columns`, byte for byte, with empty cells in the new ones.
pub(super) fn widen(content: &[u8], columns: &[Column]) -> Result<Vec<u8>, Cause> {
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(content);
    let header = reader.byte_headers()?.clone();
    let place = |column: &Column| header.iter().position(|old| old == column.name.as_bytes());
    let places: Vec<_> = columns.iter().map(place).collect();
    let mut builder = csv::WriterBuilder::new();
    let mut writer =
        builder.flexible(true).terminator(csv::Terminator::CRLF).from_writer(Vec::new());
    writer.write_record(columns.iter().map(|column| column.name))?;
    let mut row = ByteRecord::new();
    while reader.read_byte_record(&mut row)? {
        if row.len() < header.len() {
            // Padding it would pass a damaged row off as a whole one.
            writer.write_byte_record(&row)?;
        } else {
            let cells = places.iter().map(|place| place.map_or(&b""[..], |at| &row[at]));
            writer.write_record(cells.chain(row.iter().skip(header.len())))?;
        }
    }
    Ok(writer.into_inner().map_err(|error| error.into_error())?)
}

/// Puts `content` in place of the file in one step, so that a kill leaves either the old or the new.
/// The new file is locked before anyone else can open it.
pub(super) fn replace(path: &Path, content: &[u8]) -> io::Result<File> {
    let draft = Draft::new(path, content)?;
    draft.file().lock()?;
    draft.file().sync_all()?;
    draft.commit()
}
