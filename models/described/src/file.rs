//! Reads a scenario file's network and loop. Every message points at a line.

use crate::fields::{Fields, Mistake};
use crate::net::{Keep, Loss, Mode, Net, Node, Op, Shape, Value as Tensor};
use crate::ops::{self, KINDS};
use crate::shapes::{self, show};
use burn_repro_model::{Precision, Rule, Settings, text};
use serde::Deserialize;
use std::collections::BTreeMap;
use toml::{Spanned, Table, Value};

pub const MAX_LAYERS: usize = 10_000;
const MAX_INPUTS: usize = 1000;
/// Read by the scenario around the network.
const SCENARIO_KEYS: [&str; 6] = ["title", "reported", "problem", "against", "sizes", "quick"];

type Keys = BTreeMap<Spanned<String>, Value>;

#[derive(Deserialize)]
struct Spans {
    #[serde(default)]
    layers: Vec<Spanned<Table>>,
    #[serde(default, rename = "loop")]
    habits: Keys,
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
        let (top, spans): (Keys, Spans) =
            (toml::from_str(source).map_err(syntax)?, toml::from_str(source).map_err(syntax)?);
        let breaks: Vec<usize> = source.match_indices('\n').map(|(at, _)| at).collect();
        let line = |span: std::ops::Range<usize>| breaks.partition_point(|at| *at < span.start) + 1;
        let lines = top
            .keys()
            .chain(spans.habits.keys())
            .map(|key| (key.get_ref().clone(), line(key.span())))
            .collect();
        let table =
            |keys: Keys| keys.into_iter().map(|(key, value)| (key.into_inner(), value)).collect();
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
        let (mut top, mut habits) =
            (Fields::new(&self.top, sizes), Fields::new(&self.habits, sizes));
        for key in SCENARIO_KEYS.into_iter().chain(["layers", "loop"]) {
            top.take(&[key]);
        }
        let shape = |fields: &Fields, value: &Value| fields.integers(value, 1);
        let input = top.read(&["input"], "a list of positive sizes, batch first", shape);
        let inputs = habits.read(
            &["inputs"],
            &format!("a list of 1 to {MAX_INPUTS} shapes"),
            |fields, value| {
                value
                    .as_array()
                    .filter(|all| (1..=MAX_INPUTS).contains(&all.len()))?
                    .iter()
                    .map(|item| shape(fields, item))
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
        let count = |fields: &Fields, value: &Value| {
            fields.integer(value, 1).filter(|count| *count <= 1_000_000)
        };
        let mut net = Net {
            nodes: Vec::new(),
            shapes: Vec::new(),
            loss: top.choice("loss", &losses).unwrap_or(Loss::Mse),
            optimizer: top.choice("optimizer", &rules).unwrap_or(Some(Rule::Adam)),
            dtype: top.choice("dtype", &dtypes).unwrap_or_default(),
            steps: habits
                .read(&["steps"], "a number from 1 to 1000000", count)
                .map(|steps| steps as u32),
            mode: habits
                .choice(
                    "mode",
                    &[("train", Mode::Train), ("forward", Mode::Forward), ("eval", Mode::Eval)],
                )
                .unwrap_or(Mode::Train),
            keep: habits.choice("keep", &keeps).unwrap_or(Keep::Nothing),
            accumulate: habits
                .read(&["accumulate"], "a number from 1 to 1000000", count)
                .unwrap_or(1) as usize,
            rebuild: habits.flag("rebuild").unwrap_or(false),
            cleanup: habits.flag("cleanup").unwrap_or(false),
            tokens: None,
            output: 0,
            tracks_input: false,
        };
        habits.finish().and(top.finish()).map_err(|mistake| self.at_key(mistake))?;

        // A batch that differs from step to step stays as written until `batch` is set to something else.
        let batch = sizes.0.get("batch").copied().filter(|batch| Some(*batch) != self.batch());
        for input in inputs {
            let sizes = input.iter().enumerate().map(|(axis, size)| {
                batch.filter(|_| axis == 0).map_or(i128::from(*size), i128::from)
            });
            let key = if self.habits.contains_key("inputs") { "inputs" } else { "input" };
            net.shapes.push(vec![
                shapes::checked(sizes)
                    .map_err(|cause| self.at_key((key.into(), format!("the input {cause}"))))?,
            ]);
        }
        let mut builder =
            Builder { net, names: BTreeMap::from([("input".to_owned(), 0)]), weights: Vec::new() };
        for (number, (line, layer)) in (1..).zip(&self.layers) {
            let op: String =
                layer.get("op").and_then(Value::as_str).unwrap_or("?").chars().take(40).collect();
            let place = format!("line {line}: layer {number} ({op})");
            builder
                .add(Fields::new(layer, sizes), &format!("{number}:{op}"), &place)
                .map_err(|cause| format!("{place}: {cause}"))?;
        }
        builder.finish().map_err(|mistake| self.at_key(mistake))
    }
}

struct Builder {
    net: Net,
    names: BTreeMap<String, Tensor>,
    weights: Vec<Shape>,
}

impl Builder {
    fn named(&self, name: &str) -> Result<Tensor, String> {
        self.names.get(name).copied().ok_or_else(|| {
            text::unknown("earlier tensor", name, &Vec::from_iter(self.names.keys()))
        })
    }

    fn add(&mut self, mut fields: Fields, default_name: &str, place: &str) -> Result<(), String> {
        let (kind, from) = (fields.choice("op", KINDS), fields.text(&["from"]));
        fields.check().map_err(|(_, cause)| cause)?;
        let kind = kind.ok_or("`op` is missing")?;
        let mut input = from.map_or(Ok(self.net.nodes.len()), |from| self.named(&from))?;
        let ops::Parsed { mut op, others, stated_inputs } =
            ops::parse(kind, self.net.shapes[0][input].len(), &mut fields);
        let (name, repeat) = (fields.text(&["name"]), fields.size(&["repeat"]).unwrap_or(1));
        let is_shared = op.has_weights() && fields.flag("shared").unwrap_or(false);
        fields.finish().map_err(|(_, cause)| cause)?;
        if self.net.nodes.len() + repeat > MAX_LAYERS {
            return Err(format!("a net may have at most {MAX_LAYERS} layers after repeats"));
        }
        let mut others =
            others.iter().map(|name| self.named(name)).collect::<Result<Vec<_>, _>>()?;
        if let Op::Crop { like, .. } = &mut op {
            *like = others.pop();
        }
        let x = &self.net.shapes[0][input];
        let channels = if matches!(op, Op::Linear { .. }) { x.last() } else { x.get(1) };
        if let Some(stated) = stated_inputs.filter(|stated| Some(stated) != channels) {
            return Err(format!("it says that it takes {stated}, but its input is {}", show(x)));
        }

        let own_name = name.as_deref().unwrap_or(default_name);
        for copy in 0..repeat {
            let weights =
                op.has_weights().then(|| self.weights.len() - usize::from(is_shared && copy > 0));
            let name =
                if repeat > 1 { format!("{own_name}#{}", copy + 1) } else { own_name.to_owned() };
            let inputs = [&[input], &others[..]].concat();
            self.push(Node { op: op.clone(), inputs, weights, name, place: place.to_owned() })?;
            input = self.net.nodes.len();
        }
        match name.and_then(|name| Some((self.names.insert(name.clone(), input)?, name))) {
            Some((_, name)) => Err(format!("the name `{name}` is already taken")),
            None => Ok(()),
        }
    }

    fn push(&mut self, node: Node) -> Result<(), String> {
        if let Op::Embedding { count, .. } = node.op {
            if node.inputs != [0] {
                return Err(
                    "an embedding reads the net's input, whose values are then tokens".into()
                );
            }
            self.net.tokens = Some(self.net.tokens.map_or(count, |other| other.min(count)));
        }
        let name = |value| {
            self.names
                .iter()
                .find(|(_, named)| **named == value)
                .map_or_else(String::new, |(name, _)| name.clone())
        };
        for shapes in &mut self.net.shapes {
            let output = shapes::output(&node, shapes, &name)?;
            if let Some(index) = node.weights {
                let (x, weight) =
                    (&shapes[node.inputs[0]], shapes::weight(&node.op, &shapes[node.inputs[0]])?);
                match self.weights.get(index) {
                    Some(first) if *first != weight => {
                        return Err(format!(
                            "its weight is {}, but the input {} needs {}",
                            show(first),
                            show(x),
                            show(&weight)
                        ));
                    }
                    Some(_) => {}
                    None => self.weights.push(weight),
                }
            }
            shapes.push(output);
        }
        self.net.nodes.push(node);
        Ok(())
    }

    fn finish(self) -> Result<Net, Mistake> {
        let mut net = self.net;
        let last = net
            .nodes
            .last()
            .ok_or(("layers".to_owned(), "`layers` must list at least one layer".to_owned()))?;
        net.output = if net.loss == Loss::Bce && last.op == Op::Sigmoid {
            last.inputs[0]
        } else {
            net.nodes.len()
        };
        let misreads_tokens =
            |node: &&Node| node.inputs.contains(&0) && !matches!(node.op, Op::Embedding { .. });
        if let Some(node) = net.nodes.iter().filter(|_| net.tokens.is_some()).find(misreads_tokens)
        {
            return Err((
                String::new(),
                format!("{}: the input holds tokens, which only an embedding can read", node.place),
            ));
        }
        if let Some(shapes) = net.shapes.iter().find(|shapes| {
            net.loss == Loss::CrossEntropy
                && shapes[net.output].get(1).is_none_or(|classes| *classes < 2)
        }) {
            return Err((
                "loss".into(),
                format!(
                    "cross_entropy needs two or more classes on axis 1, but the output is {}",
                    show(&shapes[net.output])
                ),
            ));
        }
        let mut has_weights = vec![false];
        for node in &net.nodes {
            has_weights.push(
                node.weights.is_some() || node.inputs.iter().any(|input| has_weights[*input]),
            );
        }
        net.tracks_input = !has_weights[net.output] && net.tokens.is_none();
        Ok(net)
    }
}
