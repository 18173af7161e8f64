//! Reads a scenario file's network and loop. Every message points at a line.

use crate::builder::Builder;
use crate::keys::{Keys, Mistake};
use crate::net::{Keep, Loss, Mode, Net};
use crate::types::{checked, show};
use burn_repro_model::{Precision, Rule, Settings};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::Arc;
use toml::{Spanned, Table, Value};

const MAX_INPUTS: usize = 1000;
/// Read by the scenario around the network.
const SCENARIO_KEYS: [&str; 6] = ["title", "reported", "problem", "against", "sizes", "quick"];

type SpannedKeys = BTreeMap<Spanned<String>, Value>;

#[derive(Deserialize)]
struct Spans {
    #[serde(default)]
    layers: Vec<Spanned<Table>>,
    #[serde(default, rename = "loop")]
    habits: SpannedKeys,
}

/// A file that is valid TOML. Its sizes are not resolved yet.
pub struct File {
    top: Table,
    habits: Table,
    layers: Vec<(usize, Table)>,
    lines: BTreeMap<String, usize>,
}

impl File {
    pub fn parse(source: &str) -> Result<Self, String> {
        let syntax = |error: toml::de::Error| error.to_string().trim_end().to_owned();
        let (top, spans): (SpannedKeys, Spans) =
            (toml::from_str(source).map_err(syntax)?, toml::from_str(source).map_err(syntax)?);
        let breaks: Vec<usize> = source.match_indices('\n').map(|(at, _)| at).collect();
        let line = |span: std::ops::Range<usize>| breaks.partition_point(|at| *at < span.start) + 1;
        let lines = top
            .keys()
            .chain(spans.habits.keys())
            .map(|key| (key.get_ref().clone(), line(key.span())))
            .collect();
        let table = |keys: SpannedKeys| {
            keys.into_iter().map(|(key, value)| (key.into_inner(), value)).collect()
        };
        let layers = spans
            .layers
            .into_iter()
            .map(|layer| (line(layer.span()), layer.into_inner()))
            .collect();
        Ok(Self { top: table(top), habits: table(spans.habits), layers, lines })
    }

    /// The first number of the input, where it is written as one.
    pub fn batch(&self) -> Option<u64> {
        let shape =
            self.habits.get("inputs").and_then(|all| all.get(0)).or(self.top.get("input"))?;
        u64::try_from(shape.get(0)?.as_integer()?).ok().filter(|batch| *batch > 0)
    }

    fn at_key(&self, (key, cause): Mistake) -> String {
        self.lines.get(&key).map_or_else(|| cause.clone(), |line| format!("line {line}: {cause}"))
    }

    pub fn resolve(&self, sizes: &Settings) -> Result<Net, String> {
        let (mut top, mut habits) = (Keys::new(&self.top, sizes), Keys::new(&self.habits, sizes));
        for key in SCENARIO_KEYS.into_iter().chain(["layers", "loop"]) {
            top.take(&[key]);
        }
        let shape = |keys: &Keys, value: &Value| keys.integers(value, 1);
        let input = top.read(&["input"], "a list of positive sizes, batch first", shape);
        let inputs = habits.read(
            &["inputs"],
            &format!("a list of 1 to {MAX_INPUTS} shapes"),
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
        let steps =
            habits.read(&["steps"], "a number from 1 to 1000000", count).map(|steps| steps as u32);
        let modes = [("train", Mode::Train), ("forward", Mode::Forward), ("eval", Mode::Eval)];
        let mode = habits.choice("mode", &modes).unwrap_or(Mode::Train);
        let keep = habits.choice("keep", &keeps).unwrap_or(Keep::Nothing);
        let accumulate =
            habits.read(&["accumulate"], "a number from 1 to 1000000", count).unwrap_or(1) as usize;
        let [rebuild, cleanup] =
            ["rebuild", "cleanup"].map(|key| habits.flag(key).unwrap_or(false));
        habits.finish().and(top.finish()).map_err(|mistake| self.at_key(mistake))?;

        let builder = self.layers(inputs, sizes)?;
        let (graph, tokens) = builder.finish(loss).map_err(|mistake| self.at_key(mistake))?;
        let mut outputs = graph.types.iter().map(|types| &types[graph.output].dims);
        let lacks_classes = |dims: &&Vec<usize>| dims.get(1).is_none_or(|classes| *classes < 2);
        if let Some(output) = outputs.find(lacks_classes).filter(|_| loss == Loss::CrossEntropy) {
            let cause = format!(
                "cross_entropy needs two or more classes on axis 1, but the output is {}",
                show(output)
            );
            return Err(self.at_key(("loss".into(), cause)));
        }
        let (tracks_input, graph) =
            (!graph.output_has_weights() && tokens.is_none(), Arc::new(graph));
        Ok(Net {
            graph,
            loss,
            optimizer,
            dtype,
            steps,
            mode,
            keep,
            accumulate,
            rebuild,
            cleanup,
            tokens,
            tracks_input,
        })
    }

    fn layers(&self, inputs: Vec<Vec<i64>>, sizes: &Settings) -> Result<Builder, String> {
        // A batch that differs from step to step stays as written until `batch` is set to something else.
        let batch = sizes.0.get("batch").copied().filter(|batch| Some(*batch) != self.batch());
        let shape = |input: Vec<i64>| {
            let sizes = input.iter().enumerate().map(|(axis, size)| {
                batch.filter(|_| axis == 0).map_or(i128::from(*size), i128::from)
            });
            let key = if self.habits.contains_key("inputs") { "inputs" } else { "input" };
            checked(sizes).map_err(|cause| self.at_key((key.into(), format!("the input {cause}"))))
        };
        let mut builder = Builder::new(inputs.into_iter().map(shape).collect::<Result<_, _>>()?);
        for (number, (line, layer)) in (1..).zip(&self.layers) {
            let op: String =
                layer.get("op").and_then(Value::as_str).unwrap_or("?").chars().take(40).collect();
            let place = format!("line {line}: layer {number} ({op})");
            let added = builder.add(Keys::new(layer, sizes), &format!("{number}:{op}"), &place);
            added.map_err(|cause| format!("{place}: {cause}"))?;
        }
        Ok(builder)
    }
}
