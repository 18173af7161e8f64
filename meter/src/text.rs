//! Figures as people read them.

/// `1234567` as `1,234,567`.
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// In the largest binary unit that fits, to three or four digits.
pub fn bytes(bytes: u64) -> String {
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    let gibibytes = mebibytes / 1024.0;
    match bytes {
        0..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{:.0} KiB", bytes as f64 / 1024.0),
        _ if mebibytes < 99.95 => format!("{mebibytes:.1} MiB"),
        _ if mebibytes < 1023.5 => format!("{} MiB", count(mebibytes.round() as u64)),
        _ if gibibytes < 99.995 => format!("{gibibytes:.2} GiB"),
        _ => format!("{} GiB", count(gibibytes.round() as u64)),
    }
}
