//! Gives a file of an earlier schema today's columns.

use super::Fallible;
use csv::ByteRecord;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::path::Path;

/// The same rows under `columns`, byte for byte, with empty cells in the new ones.
pub(super) fn widen(content: &[u8], columns: &[String]) -> Fallible<Vec<u8>> {
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(content);
    let header = reader.byte_headers()?.clone();
    let place = |name: &String| header.iter().position(|old| old == name.as_bytes());
    let places: Vec<_> = columns.iter().map(place).collect();
    let mut builder = csv::WriterBuilder::new();
    let mut writer =
        builder.flexible(true).terminator(csv::Terminator::CRLF).from_writer(Vec::new());
    writer.write_record(columns)?;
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
    Ok(writer.into_inner()?)
}

/// Puts `content` in place of the file in one step, so that a kill leaves either the old or the new.
/// The new file is locked before anyone else can open it.
pub(super) fn replace(path: &Path, content: &[u8]) -> Fallible<File> {
    // A link must go on pointing at the rows.
    let path = fs::canonicalize(path)?;
    let draft = path.with_added_extension("new");
    fs::write(&draft, "")?;
    let mut file = OpenOptions::new().append(true).read(true).open(&draft)?;
    file.lock()?;
    file.set_permissions(fs::metadata(&path)?.permissions())?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    Ok(file)
}
