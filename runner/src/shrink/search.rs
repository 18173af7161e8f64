//! Keeps the best draft so far, in memory and in the output file.

use super::draft::Draft;
use super::judge::Judge;
use crate::stamp::Stamp;
use crate::views::progress::tell;
use anyhow::Result;
use burn_meter::events::Failure;
use burn_repro_model::{Settings, text::count};
use burn_repro_scenarios::Scenario;
use std::collections::HashSet;
use std::path::Path;

/// Why the search ends early.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    /// By the user or the time limit.
    #[error("{}", .0.error)]
    Stopped(Failure),
    #[error("{0:#}")]
    Unwritable(anyhow::Error),
}

pub struct Search<'a> {
    pub judge: Judge<'a>,
    pub best: Draft,
    /// Parameters and layers, where they are known without running.
    pub size_of_net: Option<(u64, usize)>,
    /// An op that every draft must have, since the fault is known to be in it.
    pub kept_op: Option<String>,
    /// Each draft that has been the best, the latest last.
    history: Vec<Draft>,
    tried: HashSet<String>,
    /// Where each new best is written and announced, if anywhere.
    output: Option<&'a Path>,
}

/// The scenario of a draft's text, if it is a valid one.
pub fn parsed(text: &str) -> Result<(Scenario, Settings)> {
    let scenario = Scenario::parse("trial", text)?;
    let settings = scenario.settings(false, &[])?;
    Ok((scenario, settings))
}

impl<'a> Search<'a> {
    pub const STAMP: Stamp = Stamp("Shrunk");

    /// `start` is known to show the condition.
    pub fn new(judge: Judge<'a>, start: Draft, output: Option<&'a Path>) -> Result<Self, Stop> {
        let mut search = Self {
            judge,
            best: start.clone(),
            size_of_net: None,
            kept_op: None,
            history: Vec::new(),
            tried: HashSet::new(),
            output,
        };
        search.adopt(start).map(|()| search)
    }

    pub fn successes(&self) -> usize {
        self.history.len()
    }

    fn adopt(&mut self, draft: Draft) -> Result<(), Stop> {
        let text = draft.text();
        let (scenario, settings) = parsed(&text).map_err(Stop::Unwritable)?;
        self.size_of_net = scenario.model.param_count(&settings);
        let size = self.size_of_net.map_or_else(
            || settings.to_string(),
            |(params, layers)| {
                format!("{} layers, {} parameters", count(layers as u64), count(params))
            },
        );
        if let Some(output) = self.output {
            Self::STAMP.write(output, &text).map_err(Stop::Unwritable)?;
            tell(format_args!("trial {}: {size}", self.judge.trials));
        }
        // Anew, so that it knows the shapes that it has now.
        self.best = Draft::new(&scenario, &settings).map_err(Stop::Unwritable)?;
        self.history.push(draft);
        Ok(())
    }

    /// Whether the draft is valid, new and still shows the condition. It is then the best.
    pub fn attempt(&mut self, draft: Draft) -> Result<bool, Stop> {
        self.judge.check_time().map_err(Stop::Stopped)?;
        let text = draft.text();
        let is_new = self.tried.insert(text.clone()) && text != self.best.text();
        let has_op = self.kept_op.iter().all(|op| text.contains(&format!("op = {op:?}")));
        let Some((scenario, settings)) = (is_new && has_op).then(|| parsed(&text).ok()).flatten()
        else {
            return Ok(false);
        };
        let holds = self.judge.holds(&scenario, &settings).map_err(Stop::Stopped)?.is_ok();
        if holds {
            self.adopt(draft)?;
        }
        Ok(holds)
    }

    /// Holds the best draft to the whole test, which trials cut short. Where it fails that, this goes
    /// back to the last draft that passes, has every later trial make the whole test, and says false.
    pub fn confirm(&mut self) -> Result<bool, Stop> {
        if !self.judge.be_thorough() {
            return Ok(true);
        }
        let (mut good, mut bad, mut at) = (0, self.history.len(), self.history.len() - 1);
        while bad > good + 1 {
            let (scenario, settings) =
                parsed(&self.history[at].text()).map_err(Stop::Unwritable)?;
            *if self.judge.holds(&scenario, &settings).map_err(Stop::Stopped)?.is_ok() {
                &mut good
            } else {
                &mut bad
            } = at;
            at = good.midpoint(bad);
        }
        if bad == self.history.len() {
            return Ok(true);
        }
        self.tried.clear();
        let last_good = self.history.split_off(good).swap_remove(0);
        self.adopt(last_good).map(|()| false)
    }
}
