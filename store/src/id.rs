//! The identifiers of runs.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

const ID_TIME: &str = "%Y%m%dT%H%M%SZ";

/// An identifier that sorts by time, and that no spreadsheet takes for a number or a date.
pub fn new_id() -> String {
    let now = Timestamp::now();
    let unique = fastrand::u32(..1 << 20);
    format!("{}-{:03}{unique:05x}", now.strftime(ID_TIME), now.subsec_millisecond())
}

/// When an identifier from [`new_id`] was made, in RFC 3339.
pub fn time_of_id(id: &str) -> Option<String> {
    let time = DateTime::strptime(ID_TIME, id.split_once('-')?.0).ok()?;
    Some(TimeZone::UTC.to_timestamp(time).ok()?.to_string())
}

/// Whether this is the start of an identifier from [`new_id`], and not all of it.
pub(crate) fn is_cut_id(text: &str) -> bool {
    const FORM: &str = "00000000T000000Z-00000000";
    let fits = |(found, wanted): (char, char)| {
        if wanted == '0' { found.is_ascii_hexdigit() } else { found == wanted }
    };
    text.len() < FORM.len()
        && "20".starts_with(text.get(..2).unwrap_or(text))
        && text.chars().zip(FORM.chars()).all(fits)
}
