//! Notes the work that a card would get, for `just gpu-cost`.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

static LOG: LazyLock<Option<File>> = LazyLock::new(|| {
    let open = |path| File::options().append(true).create(true).open(path);
    Some(open(std::env::var_os("STAND_IN_LOG")?).expect("STAND_IN_LOG is a file to write to"))
});

/// Appends a line to the file that `STAND_IN_LOG` names.
pub fn note(line: std::fmt::Arguments) {
    if let Some(mut log) = LOG.as_ref() {
        log.write_all(format!("{line}\n").as_bytes()).expect("STAND_IN_LOG can be written");
    }
}
