//! What a hunt has done so far. It is stored after each net, so that the same command goes on from there.

use crate::engine::Backend;
use crate::stamp::refusal;
use anyhow::Result;
use burn_repro_results::atomic_file;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

const FILE: &str = "hunt.json";

#[derive(Serialize, Deserialize)]
pub struct State {
    pub backends: Vec<Backend>,
    pub seed: u64,
    pub tried: u32,
    /// Of those, the nets that could show nothing, such as one whose gradients are all zero.
    pub unusable: u32,
    pub findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    /// Within the output folder.
    pub folder: String,
    /// `mismatch`, `crash`, `time` or `memory`.
    pub kind: String,
    pub backend: Backend,
    pub variant: String,
    pub op: String,
    pub summary: String,
    /// Its name among the project's findings in Burn, if it is one of them.
    pub known: Option<String>,
    /// Of the nets that have shown it.
    pub seeds: Vec<u64>,
    /// The ways in which it has shown, before and after shrinking.
    pub causes: BTreeSet<String>,
}

impl State {
    /// That of the hunt in `folder`, or a new one if the folder is empty or missing.
    pub fn open(folder: &Path, backends: &[Backend], seed: u64) -> Result<Self> {
        let state = match std::fs::read(folder.join(FILE)) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .map_err(|error| refusal(folder, format!("its {FILE} is damaged: {error}")))?,
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(refusal(folder, error));
            }
            Err(_) if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) => {
                return Err(refusal(
                    folder,
                    "it has files that are not a hunt's; name an empty or a new folder",
                ));
            }
            Err(_) => Self {
                backends: backends.to_vec(),
                seed,
                tried: 0,
                unusable: 0,
                findings: Vec::new(),
            },
        };
        let names = |backends: &[Backend]| {
            Vec::from_iter(BTreeSet::from_iter(backends.iter().map(|backend| backend.name())))
                .join(",")
        };
        if (names(&state.backends), state.seed) != (names(backends), seed) {
            let flags = format!("--backends {} --seed {}", names(&state.backends), state.seed);
            return Err(refusal(
                folder,
                format!(
                    "it holds a hunt with {flags}; give those to go on, or name another folder"
                ),
            ));
        }
        std::fs::create_dir_all(folder).map_err(|error| refusal(folder, error))?;
        state.save(folder).map(|()| state)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        atomic_file::write(&folder.join(FILE), serde_json::to_vec_pretty(self)?)
            .map_err(|error| refusal(folder, error))
    }
}
