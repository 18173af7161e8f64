//! Reads a scenario file's network and loop. Every message points at a line.

use crate::blocks::{Block, Expansion, Layers};
use crate::builder::Builder;
use crate::data;
use crate::flat::Flat;
use crate::keys::{Keys, MAX_NUMBER, Mistake, evaluated, whole_number};
use crate::net::{Draw, Keep, Loss, Mode, Net};
use crate::types::{checked, show};
use burn_repro_model::{Precision, Rule, Settings};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::Arc;
use toml::{Spanned, Table, Value};

const MAX_INPUTS: usize = 1000;
/// Read by the scenario around the network.
const SCENARIO_KEYS: [&str; 7] =
    ["title", "reported", "problem", "against", "sizes", "quick", "limits"];
const TOP_KEYS: [&str; 9] = [
    "input",
    "layers",
    "loss",
    "optimizer",
    "dtype",
    "autocast",
    "class_axis",
    "input_below",
    "frozen",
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
    habits: SpannedKeys,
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
    habits: Table,
    layers: Layers,
    blocks: BTreeMap<String, Block>,
    lines: Lines,
    habit_lines: Lines,
}

fn at_line(lines: &Lines, (key, cause): Mistake) -> String {
    lines.get(&key).map_or_else(|| cause.clone(), |line| format!("line {line}: {cause}"))
}

impl File {
    pub fn parse(source: &str) -> Result<Self, String> {
        let syntax = |error: toml::de::Error| error.to_string().trim_end().to_owned();
        let (top, spans): (SpannedKeys, Spans) =
            (toml::from_str(source).map_err(syntax)?, toml::from_str(source).map_err(syntax)?);
        let breaks: Vec<usize> = source.match_indices('\n').map(|(at, _)| at).collect();
        let line = |span: std::ops::Range<usize>| breaks.partition_point(|at| *at < span.start) + 1;
        let lines_of = |keys: &SpannedKeys| {
            keys.keys().map(|key| (key.get_ref().clone(), line(key.span()))).collect()
        };
        let (lines, habit_lines) = (lines_of(&top), lines_of(&spans.habits));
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
            habits: table(spans.habits),
            layers: with_lines(spans.layers),
            blocks,
            lines,
            habit_lines,
        })
    }

    /// The first number of the input, where it is written as one.
    pub fn batch(&self) -> Option<u64> {
        let shape =
            self.habits.get("inputs").and_then(|all| all.get(0)).or(self.top.get("input"))?;
        whole_number(shape.get(0)?)
            .and_then(|batch| u64::try_from(batch).ok())
            .filter(|batch| *batch > 0)
    }

    /// Whether the input's shape says itself where `batch` is.
    fn names_batch(&self) -> bool {
        let sizes = self.top.get("input").and_then(Value::as_array).into_iter().flatten();
        sizes.filter_map(Value::as_str).any(|size| size.contains("batch"))
    }

    fn at_key(&self, mistake: Mistake) -> String {
        at_line(&self.lines, mistake)
    }

    /// TOML puts a key into the table above it, wherever its writer meant it.
    fn check_places(&self) -> Result<(), String> {
        let find = |table: &Table, keys: &[&str]| {
            table.keys().find(|key| keys.contains(&key.as_str())).cloned()
        };
        if let Some(key) = find(&self.habits, &TOP_KEYS) {
            let cause = format!("`{key}` belongs at the top of the file, above [loop]");
            return Err(at_line(&self.habit_lines, (key, cause)));
        }
        find(&self.top, &HABIT_KEYS).map_or(Ok(()), |key| {
            Err(self.at_key((key.clone(), format!("`{key}` belongs under [loop]"))))
        })
    }

    pub fn resolve(&self, sizes: &Settings) -> Result<Net, String> {
        self.check_places()?;
        let (mut top, mut habits) = (Keys::new(&self.top, sizes), Keys::new(&self.habits, sizes));
        for key in SCENARIO_KEYS.into_iter().chain(["layers", "loop", "blocks", "data"]) {
            top.take(&[key]);
        }
        let shape = |keys: &Keys, value: &Value| keys.integers(value, 1);
        let input = top.read(
            &["input"],
            &format!("a list of whole numbers from 1 to {MAX_NUMBER}, batch first"),
            shape,
        );
        let inputs = habits.read(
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
        let inputs: Vec<Vec<i64>> = top.need("input", inputs.or(input.map(|input| vec![input])));

        let losses = [
            ("mse mse_loss", Loss::Mse),
            ("cross_entropy cross_entropy_loss", Loss::CrossEntropy),
            ("bce bce_loss bce_with_logits_loss", Loss::Bce),
            ("mean", Loss::Mean),
        ];
        let rules = [
            ("none", None),
            ("sgd", Some(Rule::Sgd)),
            ("momentum", Some(Rule::Momentum)),
            ("adam", Some(Rule::Adam)),
            ("adamw", Some(Rule::AdamW)),
        ];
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
        let optimizer = top.choice("optimizer", &rules).unwrap_or(Some(Rule::Adam));
        let dtype = top.choice("dtype", &dtypes).unwrap_or_default();
        let autocast = top.choice("autocast", &dtypes).filter(|half| *half != Precision::F32);
        if autocast.is_some() && dtype != Precision::F32 {
            top.refuse(
                "autocast",
                "`autocast` keeps the weights in f32, so leave `dtype` out".to_owned(),
            );
        }
        // Weights that are set to half precision leave nothing to mix.
        let dtype = sizes.dtype().unwrap_or(dtype);
        let autocast = autocast.filter(|_| dtype == Precision::F32);
        let (below, is_frozen) = (top.size(&["input_below"]), top.flag("frozen").unwrap_or(false));
        let class_axis = top.read(&["class_axis"], "1, or -1 for the last axis", |keys, value| {
            keys.integer(value, -1).filter(|axis| axis.abs() == 1)
        });
        let steps =
            habits.read(&["steps"], "a number from 1 to 1000000", count).map(|steps| steps as u32);
        let steps = steps.or_else(|| self.steps_among_sizes(sizes));
        let modes = [("train", Mode::Train), ("forward", Mode::Forward), ("eval", Mode::Eval)];
        let mode = habits.choice("mode", &modes).unwrap_or(Mode::Train);
        let keep = habits.choice("keep", &keeps).unwrap_or(Keep::Nothing);
        let accumulate =
            habits.read(&["accumulate"], "a number from 1 to 1000000", count).unwrap_or(1) as usize;
        let [rebuild, cleanup] =
            ["rebuild", "cleanup"].map(|key| habits.flag(key).unwrap_or(false));
        habits.finish().map_err(|mistake| at_line(&self.habit_lines, mistake))?;
        top.finish().map_err(|mistake| self.at_key(mistake))?;

        let data = data::read(self.top.get("data"), sizes)?;
        let mut builder = Builder::new(self.shapes(inputs, sizes)?, below, data, is_frozen)?;
        Expansion::run(&self.blocks, &self.layers, sizes, &mut builder)?;
        let (graph, outline, inputs) =
            builder.finish(loss).map_err(|mistake| self.at_key(mistake))?;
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
            return Err(self.at_key(("loss".into(), cause)));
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
        warnings.extend(autocast.map(|half| format!("mixed precision is inexact: products compute in {half}, and `verify` checks the net in f32")));
        let (tracks_input, graph) = (!graph.output_has_weights(), Arc::new(graph));
        if tracks_input && inputs[0] != Draw::Normal && mode == Mode::Train {
            return Err("nothing on the way to the loss can train; unfreeze a layer, or set `mode = \"eval\"` under [loop]".into());
        }
        Ok(Net {
            graph,
            outline: Arc::new(outline),
            loss,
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
            warnings,
        })
    }

    /// The same net at these sizes, with no sizes, blocks or repeats.
    pub fn unfold(&self, sizes: &Settings) -> Result<Flat, String> {
        let mut top = self.top.clone();
        top.retain(|key, _| {
            !["layers", "loop", "sizes", "quick", "limits", "against"].contains(&key)
        });
        if let Some(dtype) = sizes.dtype() {
            top.insert("dtype".into(), dtype.to_string().into());
            top.retain(|key, _| key != "autocast" || dtype == Precision::F32);
        }
        if let Some(data) = top.get_mut("data") {
            *data = evaluated(data, sizes);
        }
        if let Some(bound) = top.get_mut("input_below") {
            *bound = evaluated(bound, sizes);
        }
        Ok(Flat::new(&self.resolve(sizes)?, top, Keys::new(&self.habits, sizes).evaluated(&[])))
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

    fn shapes(&self, inputs: Vec<Vec<i64>>, sizes: &Settings) -> Result<Vec<Vec<usize>>, String> {
        // A batch that differs from step to step stays as written until `batch` is set to something else.
        let batch = sizes.0.get("batch").copied().filter(|batch| {
            self.batch().is_some_and(|written| written != *batch)
                || self.batch().is_none() && !self.names_batch()
        });
        let shape = |input: Vec<i64>| {
            let sizes = input.iter().enumerate().map(|(axis, size)| {
                batch.filter(|_| axis == 0).map_or(i128::from(*size), i128::from)
            });
            let (lines, key) = if self.habits.contains_key("inputs") {
                (&self.habit_lines, "inputs")
            } else {
                (&self.lines, "input")
            };
            checked(sizes)
                .map_err(|cause| at_line(lines, (key.into(), format!("the input {cause}"))))
        };
        inputs.into_iter().map(shape).collect()
    }
}
