//! Trains the network that a scenario file describes.

mod training;
mod verdict;

pub use verdict::Problem;

use burn_repro_graph::{Cuts, File, Mode, Net, Type, pytorch_source};
use burn_repro_model::{
    Evidence, Job, Knob, Model, Precision, Session, Settings, Variant, Verdict,
};
use std::ops::Range;

const CHECKPOINTS: &str = "checkpoints";

pub struct Described {
    file: File,
    problem: Option<Problem>,
}

impl Described {
    /// Checks the syntax. The rest depends on the sizes, and is left to [`Model::check`].
    pub fn parse(source: &str, problem: Option<Problem>) -> Result<Self, String> {
        Ok(Self { file: File::parse(source)?, problem })
    }

    /// The first number of the input, where it is written as one.
    pub fn batch(&self) -> Option<u64> {
        self.file.batch()
    }
}

impl Model for Described {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, Variant::LEAN]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        self.file.resolve(settings).map(drop)
    }

    fn default_steps(&self, settings: &Settings) -> Option<u32> {
        let net = self.file.resolve(settings).ok()?;
        net.steps.or((net.graph.types.len() > 3).then_some(net.graph.types.len() as u32))
    }

    fn distinct_steps(&self, settings: &Settings) -> u32 {
        self.file.resolve(settings).map_or(1, |net| net.graph.types.len() as u32 + 1)
    }

    fn precision(&self, settings: &Settings) -> Precision {
        self.file.resolve(settings).map(|net| net.dtype).unwrap_or_default()
    }

    fn knobs(&self, settings: &Settings) -> Vec<Knob> {
        let Ok(net) = self.file.resolve(settings) else { return Vec::new() };
        let most =
            if net.mode == Mode::Train { Cuts::new(&net.graph).most_useful() as u64 } else { 0 };
        let counts = (0..=most).filter(|count| *count <= 8 || count % most.div_ceil(8) == 0);
        [Knob { key: CHECKPOINTS, values: counts.collect() }]
            .into_iter()
            .chain(net.graph.has_workspace().then(Knob::workspace))
            .collect()
    }

    fn has_plain_form(&self) -> bool {
        true
    }

    fn train(&self, session: &Session) {
        training::run(
            session,
            self.file.resolve(&session.job.settings).expect("the sizes were checked"),
        );
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::judge(self.problem, evidence)
    }

    fn twin(&self) -> &'static str {
        include_str!("described.py")
    }

    fn for_twin(&self, job: &Job) -> serde_json::Value {
        let Ok(net) = self.file.resolve(&job.settings) else { return Default::default() };
        let ends = |types: &Vec<Type>| [0, net.graph.output].map(|value| types[value].dims.clone());
        serde_json::json!({
            "net": net,
            "shapes": Vec::from_iter(net.graph.types.iter().map(ends)),
            "has_one_layout": net.graph.types[0].iter().all(|of| [2, net.graph.types[0][0].dims.len()].contains(&of.dims.len())),
            "source": pytorch_source(&net.graph, &segments(&net, job)),
        })
    }
}

/// All but the last are recomputed.
fn segments(net: &Net, job: &Job) -> Vec<Range<usize>> {
    let cuts = Cuts::new(&net.graph);
    cuts.segments(match job.is_lean() && net.mode == Mode::Train {
        true if job.is_plain => job.knob(CHECKPOINTS).unwrap_or(0),
        true => job.knob(CHECKPOINTS).unwrap_or_else(|| cuts.worthwhile()),
        false => 0,
    })
}
