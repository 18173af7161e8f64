//! Looks for faults of backends in random nets: wrong values, panics, and extreme ratios of time or memory.

mod fault;
mod known;
pub mod nets;
mod state;
mod trial;
mod write_up;

pub use state::{Finding, State};

use crate::cli::HuntArgs;
use crate::engine::process::Deadline;
use crate::engine::{Backend, Engine};
use crate::views::progress::{Activity, tell};
use anyhow::Result;
use burn_meter::events::Failure;
use fault::Fault;
use trial::Trials;

/// One net in so many is large, and is measured in place of being verified.
const MEASURED_EVERY: u64 = 25;

pub struct Hunt<'a> {
    pub args: &'a HuntArgs,
    pub state: State,
    trials: Trials<'a>,
    deadline: Deadline,
}

impl<'a> Hunt<'a> {
    pub fn new(args: &'a HuntArgs, engine: &Engine, backends: Vec<Backend>) -> Result<Self> {
        let (state, deadline) = (
            State::open(&args.output, &backends, args.seed)?,
            Deadline::after(args.machine.timeout_or_usual()),
        );
        Ok(Self {
            args,
            state,
            trials: Trials::new(&args.machine, engine, backends, deadline),
            deadline,
        })
    }

    /// Gives the reason if it stops before `--nets`.
    pub fn run(&mut self) -> Result<Option<Failure>> {
        let activity = Activity::new("Starting the backends");
        while self.state.tried < self.args.nets {
            let seed = self.args.seed.wrapping_add(self.state.tried.into());
            activity.show(&format!(
                "Net {} of {}, with {} findings",
                self.state.tried + 1,
                self.args.nets,
                self.state.findings.len()
            ));
            let found = match seed % MEASURED_EVERY == MEASURED_EVERY - 1 {
                true => self.trials.measure(&nets::for_ratios(seed)),
                false => self.trials.verify(&nets::for_values(seed)),
            };
            let is_usable = found.is_ok();
            let found = found.ok().flatten().and_then(|fault| self.narrowed(fault, &activity));
            // A net that was cut short is tried again when the hunt goes on.
            if let Err(stop) = self.deadline.check() {
                return Ok(Some(stop));
            }
            if let Some((first_cause, fault)) = found {
                self.note(seed, first_cause, &fault)?;
            }
            self.state.tried += 1;
            self.state.unusable += u32::from(!is_usable);
            self.state.save(&self.args.output)?;
        }
        Ok(None)
    }

    /// The fault's cause as it first showed, and the fault in a small net unless that cause has a finding.
    fn narrowed(&self, fault: Fault, activity: &Activity) -> Option<(String, Fault)> {
        let cause = fault.cause();
        if self.state.findings.iter().any(|finding| finding.causes.contains(&cause)) {
            return Some((cause, fault));
        }
        activity.show(&format!("Shrinking {cause}"));
        Some((cause, self.trials.shrunk(&fault)?))
    }

    fn note(&mut self, seed: u64, first_cause: String, fault: &Fault) -> Result<()> {
        let cause = fault.cause();
        let findings = &mut self.state.findings;
        let at = findings
            .iter()
            .position(|finding| finding.causes.contains(&cause))
            .unwrap_or(findings.len());
        if at == findings.len() {
            let finding = write_up::write(&self.args.output, at + 1, fault)?;
            tell(format_args!("Net {seed}: {} It is in {}.", finding.summary, finding.folder));
            findings.push(finding);
        }
        findings[at].seeds.push(seed);
        findings[at].causes.extend([first_cause, cause]);
        Ok(())
    }
}
