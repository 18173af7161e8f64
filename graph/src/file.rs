//! Reads a scenario file's network and loop. Every message points at a line.

use crate::blocks::{Block, Expansion, Layers};
use crate::builder::Builder;
use crate::checkpoint::Checkpoint;
use crate::data;
use crate::error::Error;
use crate::flat::Flat;
use crate::keys::{Keys, MAX_NUMBER, Mistake, evaluated, whole_number};
use crate::net::{Draw, Labels, Loss, Net};
use crate::op::Tuning;
use crate::size::{Size, Sizes};
use crate::types::{checked, show};
use burn_repro_model::{Keep, Mode, Precision, Rule, Settings};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::Arc;
use toml::{Spanned, Table, Value};

const MAX_INPUTS: usize = 1000;
/// Read by the scenario around the network.
const SCENARIO_KEYS: [&str; 7] =
    ["title", "reported", "problem", "against", "sizes", "quick", "limits"];
const TOP_KEYS: [&str; 14] = [
    "input",
    "layers",
    "loss",
    "optimizer",
    "dtype",
    "autocast",
    "class_axis",
    "ignore_index",
    "label_smoothing",
    "class_weights",
    "input_below",
    "frozen",
    "lora",
    "quantize",
];
const HABIT_KEYS: [&str; 7] =
    ["steps", "mode", "keep", "inputs", "accumulate", "rebuild", "cleanup"];

type Lines = BTreeMap<String, usize>;
type SpannedKeys = BTreeMap<Spanned<String>, Value>;

#[derive(Deserialize)]
struct Spans {
    #[serde(default)]
    layers: Vec<Spanned<Table>>,
    #[serde(default, rename = "loop")]
    loop_keys: SpannedKeys,
    #[serde(default)]
    blocks: BTreeMap<String, BlockSpans>,
}

#[derive(Deserialize)]
struct BlockSpans {
    layers: Vec<Spanned<Table>>,
}

/// A file that is valid TOML. Its sizes are not resolved yet.
pub struct File {
    top: Table,
    loop_keys: Table,
    layers: Layers,
    blocks: BTreeMap<String, Block>,
    lines: Lines,
    loop_lines: Lines,
}

fn at_line(lines: &Lines, (key, cause): Mistake) -> Error {
    match lines.get(&key) {
        Some(&line) => Error::AtLine { line, cause: Box::new(cause) },
        None => cause,
    }
}

fn read_labels(top: &mut Keys, loss: Loss) -> Labels {
    let ignored = top.read(&["ignore_index"], "a class, or a list of classes", |keys, value| {
        let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        listed.iter().map(|class| Some(keys.integer(class, 0)? as usize)).collect()
    });
    let smoothing = top.read(&["label_smoothing"], "from 0 to 1", |keys, value| {
        keys.real(value).filter(|share| (0.0..=1.0).contains(share))
    });
    let labels = Labels {
        ignored: ignored.unwrap_or_default(),
        smoothing: smoothing.unwrap_or(0.0) as f32,
        has_class_weights: top.flag("class_weights").unwrap_or(false),
    };
    if loss != Loss::CrossEntropy && !labels.is_plain() {
        let cause =
            "`ignore_index`, `label_smoothing` and `class_weights` need `loss = \"cross_entropy\"`";
        top.refuse("loss", cause.to_owned());
    }
    labels
}

fn read_tuning(top: &mut Keys, settings: &Settings) -> Tuning {
    let rank = top.read(&["lora"], "a rank, or 0 for none", |keys, value| keys.formula(value, 0));
    let bits = top.choice("quantize", &[("none", None), ("8bit", Some(8)), ("4bit", Some(4))]);
    Tuning {
        rank: settings.lora().map(Size::from).or(rank).filter(|rank| rank.value() > 0),
        bits: settings.quantize().or(bits).flatten(),
    }
}

impl File {
    pub fn parse(source: &str) -> Result<Self, Error> {
        let (top, spans): (SpannedKeys, Spans) = (toml::from_str(source)?, toml::from_str(source)?);
        let breaks: Vec<usize> = source.match_indices('\n').map(|(at, _)| at).collect();
        let line = |span: std::ops::Range<usize>| breaks.partition_point(|at| *at < span.start) + 1;
        let lines_of = |keys: &SpannedKeys| {
            keys.keys().map(|key| (key.get_ref().clone(), line(key.span()))).collect()
        };
        let (lines, loop_lines) = (lines_of(&top), lines_of(&spans.loop_keys));
        let table = |keys: SpannedKeys| {
            keys.into_iter().map(|(key, value)| (key.into_inner(), value)).collect()
        };
        let with_lines = |layers: Vec<Spanned<Table>>| {
            layers.into_iter().map(|layer| (line(layer.span()), layer.into_inner())).collect()
        };
        let mut top: Table = table(top);
        let written = top.remove("blocks");
        let block = |(name, spans): (String, BlockSpans)| {
            let mut parameters = written
                .as_ref()
                .and_then(|all| all.get(&name)?.as_table())
                .cloned()
                .unwrap_or_default();
            parameters.remove("layers");
            (name, Block { parameters, layers: with_lines(spans.layers) })
        };
        let blocks = spans.blocks.into_iter().map(block).collect();
        Ok(Self {
            top,
            loop_keys: table(spans.loop_keys),
            layers: with_lines(spans.layers),
            blocks,
            lines,
            loop_lines,
        })
    }

    /// The first number of the input, where it is written as one.
    pub fn batch(&self) -> Option<u64> {
        let shape =
            self.loop_keys.get("inputs").and_then(|all| all.get(0)).or(self.top.get("input"))?;
        whole_number(shape.get(0)?)
            .and_then(|batch| u64::try_from(batch).ok())
            .filter(|batch| *batch > 0)
    }

    /// Whether the input's shape says itself where `batch` is.
    fn names_batch(&self) -> bool {
        let sizes = self.top.get("input").and_then(Value::as_array).into_iter().flatten();
        sizes.filter_map(Value::as_str).any(|size| size.contains("batch"))
    }

    fn at_key(&self, mistake: Mistake) -> Error {
        at_line(&self.lines, mistake)
    }

    /// TOML puts a key into the table above it, wherever its writer meant it.
    fn check_places(&self) -> Result<(), Error> {
        let find = |table: &Table, keys: &[&str]| {
            table.keys().find(|key| keys.contains(&key.as_str())).cloned()
        };
        if let Some(key) = find(&self.loop_keys, &TOP_KEYS) {
            let cause = format!("`{key}` belongs at the top of the file, above [loop]");
            return Err(at_line(&self.loop_lines, (key, cause.into())));
        }
        find(&self.top, &HABIT_KEYS).map_or(Ok(()), |key| {
            Err(self.at_key((key.clone(), format!("`{key}` belongs under [loop]").into())))
        })
    }

    pub fn resolve(&self, settings: &Settings) -> Result<Net, Error> {
        self.check_places()?;
        let sizes = &Sizes::of(settings);
        let (mut top, mut loop_keys) =
            (Keys::new(&self.top, sizes), Keys::new(&self.loop_keys, sizes));
        for key in
            SCENARIO_KEYS.into_iter().chain(["layers", "loop", "blocks", "data", "checkpoint"])
        {
            top.take(&[key]);
        }
        let shape = |keys: &Keys, value: &Value| keys.formulas(value, 1);
        let input = top.read(
            &["input"],
            &format!("a list of whole numbers from 1 to {MAX_NUMBER}, batch first"),
            shape,
        );
        let inputs = loop_keys.read(
            &["inputs"],
            &format!("a list of 1 to {MAX_INPUTS} shapes, of whole numbers from 1 to {MAX_NUMBER}"),
            |keys, value| {
                value
                    .as_array()
                    .filter(|all| (1..=MAX_INPUTS).contains(&all.len()))?
                    .iter()
                    .map(|item| shape(keys, item))
                    .collect()
            },
        );
        let inputs: Vec<Vec<Size>> = top.need("input", inputs.or(input.map(|input| vec![input])));

        let losses = [
            ("mse mse_loss", Loss::Mse),
            ("cross_entropy cross_entropy_loss", Loss::CrossEntropy),
            ("bce bce_loss bce_with_logits_loss", Loss::Bce),
            ("mean", Loss::Mean),
            ("none", Loss::None),
        ];
        let rules = Rule::ALL.map(|rule| (rule.name(), Some(rule)));
        let rules = [&[("none", None)], &rules[..]].concat();
        let dtypes = [
            ("f32 float32", Precision::F32),
            ("f16 float16 half", Precision::F16),
            ("bf16 bfloat16", Precision::Bf16),
        ];
        let keeps =
            [("nothing", Keep::Nothing), ("outputs", Keep::Outputs), ("losses", Keep::Losses)];
        let count =
            |keys: &Keys, value: &Value| keys.integer(value, 1).filter(|count| *count <= 1_000_000);
        let loss = top.choice("loss", &losses).unwrap_or(Loss::Mse);
        let labels = read_labels(&mut top, loss);
        let optimizer = top.choice("optimizer", &rules).unwrap_or(Some(Rule::Adam));
        let optimizer = settings.optimizer().or(optimizer);
        let dtype = top.choice("dtype", &dtypes).unwrap_or_default();
        let autocast = top.choice("autocast", &dtypes).filter(|half| *half != Precision::F32);
        if autocast.is_some() && dtype != Precision::F32 {
            top.refuse(
                "autocast",
                "`autocast` keeps the weights in f32, so leave `dtype` out".to_owned(),
            );
        }
        // Weights that are set to half precision leave nothing to mix.
        let dtype = settings.dtype().unwrap_or(dtype);
        let autocast = autocast.filter(|_| dtype == Precision::F32);
        let tuning = read_tuning(&mut top, settings);
        if autocast.is_some() && tuning.bits.is_some() {
            top.refuse(
                "autocast",
                "`autocast` keeps the weights in f32, so use `dtype` with `quantize`".to_owned(),
            );
        }
        let (below, is_frozen) = (
            top.size(&["input_below"]),
            top.flag("frozen").unwrap_or(false) || tuning.rank.is_some(),
        );
        let class_axis = top.read(&["class_axis"], "1, or -1 for the last axis", |keys, value| {
            keys.integer(value, -1).filter(|axis| axis.abs() == 1)
        });
        let steps = loop_keys
            .read(&["steps"], "a number from 1 to 1000000", count)
            .map(|steps| steps as u32);
        let steps = steps.or_else(|| self.steps_among_sizes(settings));
        let modes = [("train", Mode::Train), ("forward", Mode::Forward), ("eval", Mode::Eval)];
        let mode = loop_keys.choice("mode", &modes).unwrap_or(if loss == Loss::None {
            Mode::Eval
        } else {
            Mode::Train
        });
        let keep = loop_keys.choice("keep", &keeps).unwrap_or(Keep::Nothing);
        if loss == Loss::None && (mode == Mode::Train || keep == Keep::Losses) {
            let cause = "with `loss = \"none\"` there is no loss to train on or to keep; name a loss, or change [loop]";
            top.refuse("loss", cause.to_owned());
        }
        let accumulate = loop_keys
            .read(&["accumulate"], "a number from 1 to 1000000", count)
            .unwrap_or(1) as usize;
        let [rebuild, cleanup] =
            ["rebuild", "cleanup"].map(|key| loop_keys.flag(key).unwrap_or(false));
        loop_keys.finish().map_err(|mistake| at_line(&self.loop_lines, mistake))?;
        top.finish().map_err(|mistake| self.at_key(mistake))?;

        let data = data::read(self.top.get("data"), sizes)?;
        let mut builder = Builder::new(self.shapes(inputs, sizes)?, below, data, is_frozen)?;
        Expansion::run(&self.blocks, &self.layers, sizes, &mut builder)?;
        let (mut graph, outline, inputs) =
            builder.finish(loss).map_err(|mistake| self.at_key(mistake))?;
        if tuning != Tuning::default() {
            graph.tune(tuning)?;
        }
        if matches!(dtype, Precision::F16 | Precision::Bf16) {
            graph.check_constants()?;
        }
        let is_stated = class_axis.is_some();
        let class_axis = if class_axis == Some(-1) {
            (graph.types[0][graph.output].dims.len() - 1).max(1)
        } else {
            1
        };
        let mut outputs = graph.types.iter().map(|types| &types[graph.output].dims);
        let lacks_classes =
            |dims: &&Vec<usize>| dims.get(class_axis).is_none_or(|classes| *classes < 2);
        if let Some(output) = outputs.find(lacks_classes).filter(|_| loss == Loss::CrossEntropy) {
            let cause = format!(
                "cross_entropy needs two or more classes on axis {class_axis}, but the output is {}",
                show(output)
            );
            return Err(self.at_key(("loss".into(), cause.into())));
        }
        let mut warnings = Vec::new();
        if let output @ [_, classes, .., last] = &graph.types[0][graph.output].dims[..]
            && loss == Loss::CrossEntropy
            && !is_stated
            && graph.ends_in_a_matrix()
        {
            warnings.push(format!(
                "cross_entropy takes the {classes} of {} as the classes, as PyTorch does; if they are the \
                 {last}, set `class_axis = -1`",
                show(output)
            ));
        }
        warnings.extend(autocast.map(|half| format!("mixed precision is inexact: matmuls compute in {half}, and `verify` checks the net in f32")));
        warnings.extend(tuning.bits.map(|bits| format!("quantization is inexact: frozen matrices have {bits} bits, and `verify` checks the net without it")));
        warnings.extend((optimizer == Some(Rule::AdamW8Bit)).then(|| {
            "8-bit AdamW is inexact, and only `lean` on Burn has it; the other variants and `verify` use AdamW".to_owned()
        }));
        let (tracks_input, graph) = (!graph.output_has_weights(), Arc::new(graph));
        if tracks_input && inputs[0] != Draw::Normal && mode == Mode::Train {
            return Err("nothing on the way to the loss can train; unfreeze a layer, or set `mode = \"eval\"` under [loop]".into());
        }
        Ok(Net {
            graph,
            outline: Arc::new(outline),
            loss,
            labels,
            optimizer,
            dtype,
            steps,
            mode,
            keep,
            accumulate,
            rebuild,
            cleanup,
            inputs,
            class_axis,
            autocast,
            tracks_input,
            shows_faults: loss == Loss::Mean
                && self.top.get("problem").and_then(Value::as_str) == Some("mismatch"),
            named_sizes: Sizes::named(settings),
            fixed_sizes: sizes.fixed(),
            warnings,
            tuning,
            checkpoint: Checkpoint::read(self.top.get("checkpoint"), sizes)?.into(),
        })
    }

    /// The same net at these sizes, with no sizes, blocks or repeats.
    pub fn unfold(&self, settings: &Settings) -> Result<Flat, Error> {
        let sizes = &Sizes::of(settings);
        let mut top = self.top.clone();
        top.retain(|key, _| {
            !["layers", "loop", "sizes", "quick", "limits", "against", "checkpoint"].contains(&key)
        });
        for (_, assignment) in settings.assignments().filter(|(key, _)| key.starts_with(':')) {
            top.extend(
                assignment.split_once('=').map(|(key, value)| (key.to_owned(), value.into())),
            );
        }
        if let Some(dtype) = settings.dtype() {
            top.retain(|key, _| key != "autocast" || dtype == Precision::F32);
        }
        for (_, value) in top
            .iter_mut()
            .filter(|(key, _)| ["data", "input_below", "lora"].contains(&key.as_str()))
        {
            *value = evaluated(value, sizes);
        }
        Ok(Flat::new(
            &self.resolve(settings)?,
            top,
            Keys::new(&self.loop_keys, sizes).evaluated(&[]),
        ))
    }

    /// A size called `steps` that nothing names can mean only the loop's.
    fn steps_among_sizes(&self, sizes: &Settings) -> Option<u32> {
        fn names_it(value: &Value) -> bool {
            match value {
                Value::Array(items) => items.iter().any(names_it),
                Value::Table(table) => table.values().any(names_it),
                _ => value.as_str() == Some("steps"),
            }
        }
        let steps = sizes
            .0
            .get("steps")
            .filter(|_| !self.top.values().any(names_it) && self.blocks.is_empty())?;
        Some((*steps).min(1_000_000) as u32)
    }

    fn shapes(&self, inputs: Vec<Vec<Size>>, sizes: &Sizes) -> Result<Vec<Vec<Size>>, Error> {
        let batch = sizes.get("batch").filter(|_| self.batch().is_some() || !self.names_batch());
        // A batch that differs from step to step stays as written until `batch` is set to something else.
        let stays_as_written = |batch: &Size| {
            self.batch() == Some(batch.value() as u64)
                && inputs
                    .iter()
                    .any(|input| input.first().is_some_and(|first| first.value() != batch.value()))
        };
        let unused = batch.filter(stays_as_written).map(|batch| sizes.fix(batch));
        let batch = batch.filter(|_| unused.is_none());
        let shape = |mut input: Vec<Size>| {
            if let Some((first, batch)) = input.first_mut().zip(batch) {
                *first = batch;
            }
            let (lines, key) = if self.loop_keys.contains_key("inputs") {
                (&self.loop_lines, "inputs")
            } else {
                (&self.lines, "input")
            };
            checked("the input", input).map_err(|cause| at_line(lines, (key.into(), cause)))
        };
        inputs.into_iter().map(shape).collect()
    }
}
