//! Trains the network that a scenario file describes.

mod batch;
mod remedy;
mod steps;
mod training;
mod verdict;

pub use verdict::Problem;

use burn_repro_codegen::{python, rust};
use burn_repro_graph::{Choice, Error, File, KEEP_PERCENTS, Net, Recomputation};
use burn_repro_model::text::some_of;
use burn_repro_model::{
    Evidence, Job, Knob, Mode, Model, Precision, Program, Remedy, Rule, Session, Settings, Variant,
    Verdict,
};
use std::sync::{Mutex, PoisonError};

const CHECKPOINTS: &str = "checkpoints";
const KEEP_PERCENT: &str = "keep_percent";

pub struct Described {
    file: File,
    problem: Option<Problem>,
    /// Every question about a job needs its net, and a large one is slow to build.
    latest: Mutex<Vec<(Settings, Net)>>,
    /// The knobs that the file does not use as sizes.
    mere_knobs: Vec<&'static str>,
}

impl Described {
    /// Checks the syntax. The rest depends on the sizes, and is left to [`Model::check`].
    pub fn parse(source: &str, problem: Option<Problem>) -> Result<Self, Error> {
        let mere_knobs = [CHECKPOINTS, KEEP_PERCENT, Knob::workspace().key]
            .into_iter()
            .filter(|key| !source.contains(key));
        Ok(Self {
            file: File::parse(source)?,
            problem,
            latest: Mutex::default(),
            mere_knobs: mere_knobs.collect(),
        })
    }

    fn resolve(&self, settings: &Settings) -> Result<Net, Error> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let mut sizes = settings.clone();
        sizes.0.retain(|key, _| !self.mere_knobs.contains(&key.as_str()));
        let known = latest.extract_if(.., |(known, _)| *known == sizes).next().map(|(_, net)| net);
        let net = known.map_or_else(|| self.file.resolve(&sizes), Ok)?;
        // A search goes back and forth between the file's own sizes and one other set.
        latest.truncate(1);
        latest.insert(0, (sizes, net.clone()));
        Ok(net)
    }

    fn reference(&self, job: &Job, names_layers: bool) -> String {
        let net = as_run(self.resolve(&job.settings).expect("the sizes were checked"), job);
        python::reference(&net, job.steps, &pytorch_cure(&net, job), names_layers)
    }

    /// The first number of the input, where it is written as one.
    pub fn batch(&self) -> Option<u64> {
        self.file.batch()
    }
}

impl Model for Described {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, Variant::LEAN, Variant::CHECKPOINTING, Variant::COMPILED]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        self.resolve(settings).map(drop).map_err(|error| error.to_string())
    }

    fn default_steps(&self, settings: &Settings) -> Option<u32> {
        let net = self.resolve(settings).ok()?;
        net.steps.or((net.graph.types.len() > 3).then_some(net.graph.types.len() as u32))
    }

    fn distinct_steps(&self, _: &Settings) -> u32 {
        u32::MAX
    }

    fn param_count(&self, settings: &Settings) -> Option<(u64, usize)> {
        self.resolve(settings).ok().map(|net| (net.graph.params(), net.graph.layer_names().len()))
    }

    fn step_work(&self, settings: &Settings) -> Option<f64> {
        // One forward pass, two for the backward pass, and up to three for nested recomputation.
        const FORWARD_PASSES: f64 = 6.0;
        let net = self.resolve(settings).ok()?;
        Some(FORWARD_PASSES * net.graph.forward_work() * net.accumulate as f64)
    }

    fn interleaves_backward_passes(&self, settings: &Settings) -> bool {
        // A cast of a weight, or a product of adapters, is a branch that starts at the weight.
        self.resolve(settings).is_ok_and(|net| {
            net.graph.has_parallel_branches()
                || net.autocast.is_some()
                || net.graph.nodes.iter().any(|node| node.op.traits().is_adapter)
        })
    }

    fn warnings(&self, settings: &Settings) -> Vec<String> {
        let Ok(net) = self.resolve(settings) else { return Vec::new() };
        let stranded = Vec::from_iter(net.graph.stranded().into_iter().map(|(_, name)| name));
        let leak = (net.mode == Mode::Train && !net.rebuild && !stranded.is_empty()).then(|| {
            format!("the branch that ends in {} never meets the loss's graph, so Burn keeps it after every step of stock", some_of(&stranded))
        });
        net.warnings.iter().cloned().chain(leak).collect()
    }

    fn remedy(&self, job: &Job) -> Remedy {
        let Ok(whole) = self.resolve(&job.settings) else { return Remedy::default() };
        remedy::of(&whole, job, &recomputed(&as_run(whole.clone(), job), job))
    }

    fn can_apply_changes_in_turn(&self) -> bool {
        true
    }

    fn inexact_options(&self, settings: &Settings) -> Vec<Vec<String>> {
        let Ok(net) = self.resolve(settings) else { return Vec::new() };
        let half = (net.dtype == Precision::F32).then_some("dtype=bf16");
        let small_state = matches!(net.optimizer, Some(Rule::Adam | Rule::AdamW))
            .then_some("optimizer=adamw8bit");
        let adapters =
            (!net.graph.nodes.iter().any(|node| node.op.traits().is_adapter)).then_some("lora=16");
        let [eight, four] = [(8, "quantize=8bit"), (4, "quantize=4bit")]
            .map(|(bits, key)| net.tuning.bits.is_none_or(|own| own > bits).then_some(key));
        let all = [
            vec![small_state],
            vec![half],
            vec![adapters],
            vec![half, adapters],
            vec![half, adapters, eight],
            vec![half, adapters, four],
        ];
        let mut options = Vec::<Vec<String>>::new();
        for keys in all.map(|keys| Vec::from_iter(keys.into_iter().flatten().map(str::to_owned))) {
            options.extend((!keys.is_empty() && !options.contains(&keys)).then_some(keys));
        }
        options
    }

    fn unlike_pytorch(&self, settings: &Settings) -> Option<String> {
        let bits = self.resolve(settings).ok()?.tuning.bits?;
        Some(format!(
            "PyTorch by itself cannot train over {bits}-bit weights; use --set quantize=none for it"
        ))
    }

    fn precision(&self, settings: &Settings) -> Precision {
        self.resolve(settings).map(|net| net.dtype).unwrap_or_default()
    }

    fn takes_dtype(&self) -> bool {
        true
    }

    fn knobs(&self, settings: &Settings) -> Vec<Knob> {
        let Ok(net) = self.resolve(settings) else { return Vec::new() };
        let percents =
            &KEEP_PERCENTS[..if net.mode == Mode::Train { KEEP_PERCENTS.len() } else { 1 }];
        [
            Knob { key: KEEP_PERCENT, values: percents.to_vec() },
            Knob { key: CHECKPOINTS, values: Vec::new() },
        ]
        .into_iter()
        .chain(net.graph.has_workspace().then(Knob::workspace))
        .collect()
    }

    fn can_use_stock_ops(&self) -> bool {
        true
    }

    fn train(&self, session: &Session) {
        let mut settings = session.job.settings.clone();
        if session.is_verifying() {
            // Their rounding would hide a wrong gradient.
            let is_8bit =
                self.resolve(&settings).is_ok_and(|net| net.optimizer == Some(Rule::AdamW8Bit));
            for (key, value) in
                [("quantize", "none")].into_iter().chain(is_8bit.then_some(("optimizer", "adamw")))
            {
                settings.set_option(key, value).expect("it is one of the key's values");
            }
        }
        let whole = self.resolve(&settings).expect("the sizes were checked");
        let applied = remedy::Applied::new(&whole, session.job);
        training::run(session, as_run(whole, session.job), applied);
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::judge(self.problem, evidence)
    }

    fn pytorch_reference(&self, job: &Job) -> String {
        self.reference(job, false)
    }

    fn pytorch_reference_by_layer(&self, job: &Job) -> String {
        self.reference(job, true)
    }

    fn pytorch_export(&self, job: &Job) -> Option<String> {
        let net = self.resolve(&job.settings).expect("the sizes were checked");
        Some(python::export(&net, job.steps, &pytorch_cure(&as_run(net.clone(), job), job)))
    }

    fn can_export_lean(&self) -> bool {
        true
    }

    fn program(&self, job: &Job) -> Option<Program> {
        let net = self.resolve(&job.settings).ok()?;
        let lean = job.is_lean().then(|| net.without_unused()).map(|used| rust::Lean {
            segments: recomputed(&used, job).segments,
            is_plain: job.is_plain,
            fuses_head: remedy::fused_head(&used, job).is_some(),
            workspace_kib: job.knob(Knob::WORKSPACE),
        });
        let checks_gradients = self.problem == Some(Problem::Mismatch) && lean.is_none();
        Some(rust::program(net, job.steps, lean, checks_gradients))
    }
}

/// `lean` leaves out what never reaches the loss.
fn as_run(net: Net, job: &Job) -> Net {
    if job.is_lean() { net.without_unused() } else { net }
}

fn pytorch_cure(net: &Net, job: &Job) -> python::Cure {
    let compiles = job.variant == Variant::COMPILED.name;
    python::Cure {
        is_lean: job.is_lean() || compiles,
        compiles,
        segments: recomputed(net, job).segments,
        // PyTorch's chunked loss is the slower one, so it is only for where memory counts.
        fuses_head: remedy::fused_head(net, job).is_some()
            && net.labels.is_plain()
            && job.knob(KEEP_PERCENT).is_none_or(|percent| percent < 100),
    }
}

fn recomputed(net: &Net, job: &Job) -> Choice {
    match (job.knob(CHECKPOINTS), job.knob(KEEP_PERCENT)) {
        _ if !job.is_lean() || net.mode != Mode::Train => Choice::default(),
        (Some(count), _) => Choice::of(net.graph.checkpoints(count)),
        (None, Some(percent)) => Recomputation::new(net).keeping(percent),
        (None, None) if job.is_plain => Choice::default(),
        (None, None) => Recomputation::new(net).worthwhile(),
    }
}
