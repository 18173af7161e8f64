//! The rows of runs that have not ended in an orderly way, in `unfinished/` of a results folder.
//!
//! A running meter keeps three files there: `ID.lock`, which it holds; `ID.json`, a recent draft of
//! its row; and `ID.at`, where it is now. A draft whose lock is free is a run that was killed.

use crate::atomic_file;
use crate::error::ResultsError;
use crate::record::{Phase, PhaseRow, Record, RunRow, Status};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

const FOLDER: &str = "unfinished";
const KILLED: &str = "the process ended without a report: it was killed, perhaps by the kernel for lack of memory, or it aborted or called `exit`";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    /// The latest step to begin.
    pub step: u32,
    pub is_in_step: bool,
    pub phase: Option<Phase>,
    pub peak_bytes: Option<u64>,
}

impl Position {
    /// For a failure that has ended the run here. One that the run went on after keeps its place.
    pub fn place_failure(&self, run: &mut RunRow) {
        if run.failed_step.is_none() {
            (run.failed_step, run.failed_phase) =
                (Some(self.step), self.phase.or((self.step == 0).then_some(Phase::Setup)));
            if self.step > 0 && self.phase.is_none() && !self.is_in_step {
                run.error += &format!("; this was between steps, after step {}", self.step);
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Draft {
    is_final: bool,
    run: RunRow,
    phases: Vec<PhaseRow>,
}

/// The files of one run. Only creating them reports an error: a full disk must not end a training.
pub struct Journal {
    folder: PathBuf,
    stem: PathBuf,
    position: File,
    _lock: File,
}

impl Journal {
    pub fn create(folder: &Path, record: &Record) -> Result<Self, ResultsError> {
        let create = || {
            // The program may change its working folder.
            let folder = std::path::absolute(folder)?;
            fs::create_dir_all(folder.join(FOLDER))?;
            let stem = folder.join(FOLDER).join(&record.run.run_id);
            let lock = File::create(stem.with_extension("lock"))?;
            lock.lock()?;
            let journal = Self {
                folder,
                position: File::create(stem.with_extension("at"))?,
                stem,
                _lock: lock,
            };
            journal.mark(&Position::default());
            journal.write(record, false).map(|()| journal)
        };
        let journal = create().map_err(|error| ResultsError::new(&folder.join(FOLDER), error))?;
        #[cfg(unix)]
        super::signals::note_in(Some(&journal.position));
        Ok(journal)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        same_file::is_same_file(&self.folder, folder).unwrap_or(false)
    }

    /// One small write, over the one before. The first byte is left to a signal.
    pub fn mark(&self, position: &Position) {
        let (mut file, text) =
            (&self.position, serde_json::to_string(position).unwrap_or_default());
        let _ = file
            .seek(SeekFrom::Start(1))
            .and_then(|_| file.write_all(format!("{text:127}").as_bytes()));
    }

    pub fn draft(&self, record: &Record) {
        let _ = self.write(record, false);
    }

    pub fn draft_final(&self, record: &Record) {
        let _ = self.write(record, true);
    }

    fn write(&self, record: &Record, is_final: bool) -> std::io::Result<()> {
        let draft = Draft { is_final, run: record.run.clone(), phases: record.phases.clone() };
        atomic_file::write(&self.stem.with_extension("json"), serde_json::to_vec(&draft)?)
    }

    pub fn remove(self) {
        remove(&self.stem);
    }
}

#[cfg(unix)]
impl Drop for Journal {
    fn drop(&mut self) {
        super::signals::note_in(None);
    }
}

fn remove(stem: &Path) {
    for kind in ["json", "at", "lock"] {
        let _ = fs::remove_file(stem.with_extension(kind));
    }
}

/// A run whose process is gone.
pub(super) struct Orphan {
    pub record: Record,
    stem: PathBuf,
}

impl Orphan {
    pub fn remove(self) {
        remove(&self.stem);
    }
}

pub(super) fn orphans(folder: &Path) -> Vec<Orphan> {
    let entries = fs::read_dir(folder.join(FOLDER)).into_iter().flatten().flatten();
    let drafts = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|kind| kind == "json"));
    let mut orphans = Vec::from_iter(drafts.filter_map(orphan));
    orphans.sort_by(|a, b| a.stem.cmp(&b.stem));
    orphans
}

fn orphan(stem: PathBuf) -> Option<Orphan> {
    if File::open(stem.with_extension("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err()) {
        return None;
    }
    let Draft { is_final, mut run, phases } =
        serde_json::from_slice(&fs::read(&stem).ok()?).ok()?;
    if !is_final && run.status == Status::Ok {
        let noted = fs::read(stem.with_extension("at")).unwrap_or_default();
        let (status, cause) = match noted.first() {
            Some(b'!') => (Status::Interrupted, "stopped by Ctrl-C or SIGTERM"),
            _ => (Status::Crashed, KILLED),
        };
        (run.status, run.error) = (status, cause.to_owned());
        if let Some(at) =
            noted.get(1..).and_then(|text| serde_json::from_slice::<Position>(text).ok())
        {
            let done = at.step.saturating_sub(at.is_in_step.into());
            if let Some(drafted) = run.steps_done.filter(|drafted| *drafted < done) {
                run.warn(&format!(
                    "except for the steps and the peak, the figures are those of step {drafted}"
                ));
            }
            (run.steps, run.steps_done) = (Some(at.step), Some(done));
            if run.tuning_bytes.is_none() {
                run.peak_bytes = run.peak_bytes.max(at.peak_bytes);
            }
            at.place_failure(&mut run);
        }
    }
    Some(Orphan { record: Record { run, phases }, stem })
}
