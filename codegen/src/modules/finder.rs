//! Finds the modules: uses of a block that differ only in their sizes are one.

use super::body::Writer;
use super::language::{Body, Border, Field, Language, Member, Module, NodeSource};
use super::names::{Names, camel, snake, used_in};
use super::numbers::Numbered;
use super::steps::{Step, folded};
use crate::template::{Token, filled, mentions, tokens};
use burn_repro_graph::{Content, Net, Outline, Size, Value};
use std::collections::{BTreeMap, BTreeSet, HashMap};

const CONTEXT: [&str; 2] = ["shapes", "device"];
/// What the printers and the training loop use.
const TAKEN: &str = "x layer block device shapes drop self new forward Net Batch Meter Module Debug \
    session step Tensor Device Int Bool Float Vec Self Option Some None Default Config Shape TensorData Duration";

/// A net's modules.
pub struct Layout {
    /// `Net` comes last.
    pub modules: Vec<Module>,
    /// The graph's inputs that `Net`'s forward function takes, in their order.
    pub inputs: Vec<Value>,
    /// Its further arguments: `shapes`, the number of the set of input shapes, and `device`.
    pub context: Vec<&'static str>,
    /// The sizes that count copies of a layer which could not be written as one loop.
    pub fixed_sizes: burn_repro_graph::Names,
}

/// A use of a block, once its module is known.
struct Use {
    member: Member,
    border: Border,
}

struct Draft<'a> {
    outline: &'a Outline,
    border: Border,
    fields: Vec<Field>,
    inits: Numbered,
    body: Body,
}

struct Finder<'a> {
    net: &'a Net,
    nodes: Vec<NodeSource>,
    writer: Writer<'a>,
    last_uses: Vec<Option<usize>>,
    /// The first node with the weights at each place.
    owners: HashMap<usize, usize>,
    uses: HashMap<*const Outline, Use>,
    fixed_sizes: burn_repro_graph::Names,
}

/// Files each outline under how deep the blocks in it go, and gives this one's depth.
fn by_depth<'a>(outline: &'a Outline, all: &mut BTreeMap<usize, Vec<&'a Outline>>) -> usize {
    let inner = outline.parts.iter().map(|part| match &part.content {
        Content::Block(inner) => 1 + by_depth(inner, all),
        Content::Node(_) => 0,
    });
    let depth = inner.max().unwrap_or(0);
    all.entry(depth).or_default().push(outline);
    depth
}

/// `helpers` is the source that stands beside the modules.
pub fn find(net: &Net, language: &Language, nodes: Vec<NodeSource>, helpers: &str) -> Layout {
    let words = |text: &str| BTreeSet::from_iter(text.split_whitespace().map(str::to_owned));
    let inits = nodes
        .iter()
        .filter_map(|node| node.member.as_ref())
        .flat_map(|member| [&member.kind, &member.init]);
    let texts =
        BTreeSet::from_iter(nodes.iter().map(|node| &node.code).chain(inits).map(String::as_str));
    let for_fields = words(language.keywords);
    let for_variables =
        &(&for_fields | &words(TAKEN)) | &used_in(&(Vec::from_iter(texts).join(" ") + helpers));
    let reserved = for_variables.clone();
    let writer =
        Writer { graph: &net.graph, language, for_fields, for_variables, shared: HashMap::new() };
    let mut finder = Finder {
        net,
        nodes,
        writer,
        last_uses: net.graph.last_uses(),
        owners: HashMap::new(),
        uses: HashMap::new(),
        fixed_sizes: 0,
    };
    finder.find_shared();

    let (mut levels, mut modules, mut names) =
        (BTreeMap::new(), Vec::new(), Names::new(&reserved, "Block"));
    by_depth(&net.outline, &mut levels);
    for outlines in levels.into_values() {
        let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<Draft>>::new());
        for draft in outlines.into_iter().map(|outline| finder.draft(outline)) {
            let members = draft
                .fields
                .iter()
                .map(|field| (&field.name, &field.member.kind, field.count.is_some()));
            let form = format!(
                "{:?}",
                (&draft.outline.block, Vec::from_iter(members), &draft.inits.between, &draft.body)
            );
            let place = *places.entry(form).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Vec::new);
            groups[place].push(draft);
        }
        for drafts in groups {
            let is_net = std::ptr::eq(drafts[0].outline, &*net.outline);
            let name =
                if is_net { "Net".to_owned() } else { names.take(camel(&drafts[0].outline.block)) };
            modules.push(finder.module(name, drafts));
        }
    }
    let Border { inputs, context, .. } =
        finder.uses[&std::ptr::from_ref(&*net.outline)].border.clone();
    Layout { modules, inputs, context, fixed_sizes: finder.fixed_sizes }
}

impl<'a> Finder<'a> {
    /// Has the nodes that share weights refer to them by their place.
    fn find_shared(&mut self) {
        let nodes = &self.net.graph.nodes;
        for (at, place) in
            nodes.iter().enumerate().filter_map(|(at, node)| Some((at, node.weights?)))
        {
            let owner = *self.owners.entry(place).or_insert(at);
            if owner != at {
                let kind = self.nodes[owner].member.as_ref().map(|member| member.kind.clone());
                let name = nodes[owner].name.rsplit(['.', ':']).next().unwrap_or_default();
                self.writer.shared.insert(place, (name.to_owned(), kind.unwrap_or_default()));
                self.nodes[at].member = None;
                for node in [owner, at] {
                    self.nodes[node].code = filled(&self.nodes[node].code, |token| {
                        (token == Token::Module(None)).then(|| format!("$m{place}"))
                    });
                }
            }
        }
    }

    fn draft(&mut self, outline: &'a Outline) -> Draft<'a> {
        let (graph, language) = (&self.net.graph, self.writer.language);
        let steps = outline.parts.iter().map(|part| {
            let entry = &part.entry;
            match &part.content {
                &Content::Node(at) => {
                    let (node, NodeSource { code, member }) =
                        (&graph.nodes[at], self.nodes[at].clone());
                    let lends = node
                        .weights
                        .filter(|place| member.is_some() && self.writer.shared.contains_key(place));
                    let (inputs, outputs) = (node.inputs.clone(), node.outputs.clone().collect());
                    Step { entry, code, member, lends, inputs, outputs, end: at + 1, count: 1 }
                }
                Content::Block(inner) => {
                    let Use { member, border } = &self.uses[&std::ptr::from_ref(inner)];
                    let arguments = (0..border.inputs.len())
                        .map(|at| format!("${at}"))
                        .chain(
                            border
                                .borrowed
                                .iter()
                                .map(|place| format!("{}$m{place}", language.borrow)),
                        )
                        .chain(border.context.iter().map(|name| (*name).to_owned()));
                    let code =
                        format!("$m{}({})", language.call, Vec::from_iter(arguments).join(", "));
                    let (inputs, outputs) = (border.inputs.clone(), border.outputs.clone());
                    Step {
                        entry,
                        code,
                        member: Some(member.clone()),
                        lends: None,
                        inputs,
                        outputs,
                        end: inner.nodes.end,
                        count: 1,
                    }
                }
            }
        });
        let steps =
            folded(steps.collect(), |value| graph.types[0][value].dims.len(), &self.last_uses);

        for step in &steps {
            let unrolled = step.entry.repeat.filter(|repeat| *repeat != step.repeats());
            self.fixed_sizes |= unrolled.map_or(0, Size::names);
        }

        let first_own = graph.nodes[outline.nodes.start].outputs.start;
        let mut seen = BTreeSet::new();
        let read = steps.iter().flat_map(|step| step.inputs.iter().copied());
        let is_input = |value: &Value| *value < first_own && seen.insert(*value);
        let output = std::ptr::eq(outline, &*self.net.outline).then_some(graph.output);
        let inputs = read.chain(output).filter(is_input).collect();
        let places =
            steps.iter().flat_map(|step| tokens(&step.code)).filter_map(|(token, _)| match token {
                Token::Module(place) => place,
                _ => None,
            });
        let borrowed =
            BTreeSet::from_iter(places.filter(|place| self.owners[place] < outline.nodes.start));
        let context =
            CONTEXT.iter().filter(|name| steps.iter().any(|step| mentions(&step.code, name)));
        let border = Border {
            inputs,
            outputs: output.map_or_else(
                || graph.border(&outline.nodes, &self.last_uses)[1].clone(),
                |output| vec![output],
            ),
            borrowed: Vec::from_iter(borrowed),
            context: context.copied().collect(),
        };
        let (fields, body) = self.writer.write(&steps, &border);
        let inits = fields
            .iter()
            .map(|field| format!("{}\t{}\n", field.count.unwrap_or_default(), field.member.init));
        Draft { outline, border, inits: Numbered::new(&String::from_iter(inits)), fields, body }
    }

    /// The numbers in which the drafts differ become the module's sizes.
    fn module(&mut self, name: String, drafts: Vec<Draft>) -> Module {
        let mut names = Names::new(&self.writer.for_variables, "_size");
        let of_all = |number: &dyn Fn(&Draft) -> Option<Size>| {
            drafts.iter().map(number).collect::<Option<Vec<Size>>>()
        };
        let argument = |name: &String| {
            let values = of_all(&|draft| {
                draft.outline.arguments.iter().find(|(own, _)| own == name).map(|(_, value)| *value)
            });
            Some((snake(name), values?))
        };
        let arguments = Vec::from_iter(
            drafts[0].outline.arguments.iter().filter_map(|(name, _)| argument(name)),
        );
        let mut sizes: Vec<(String, Vec<Size>)> = Vec::new();
        let inits = drafts[0].inits.filled(|at| {
            let column = of_all(&|draft| Some(draft.inits.numbers[at]))
                .filter(|all| all.iter().any(|number| *number != all[0]))?;
            let factor = |(_, values): &(String, Vec<Size>)| {
                let factor = Size::constant(column[0].value().checked_div(values[0].value())?);
                column
                    .iter()
                    .zip(values)
                    .all(|(number, value)| *value * factor == *number)
                    .then_some(factor.value())
            };
            let known =
                sizes.iter().chain(&arguments).filter_map(|size| Some((factor(size)?, size)));
            let (factor, (wish, values)) =
                match known.filter(|(factor, _)| *factor > 0).min_by_key(|(factor, _)| *factor) {
                    Some((factor, size)) => (factor, size.clone()),
                    None => (1, (role(&drafts[0].inits.between[..=at]).to_owned(), column)),
                };
            if sizes.iter().all(|(_, known)| *known != values) {
                sizes.push((names.take(wish), values.clone()));
            }
            sizes.iter().find(|(_, known)| *known == values).map(|(name, _)| {
                if factor > 1 { format!("{factor} * {name}") } else { name.clone() }
            })
        });
        let mut fields = drafts[0].fields.clone();
        let mut counts = Vec::new();
        for (field, line) in fields.iter_mut().zip(inits.lines()) {
            let (count, init) = line.split_once('\t').expect("as it was joined");
            field.member.init = init.to_owned();
            counts.push(field.count.map(|_| count.to_owned()));
        }
        for (at, draft) in drafts.iter().enumerate() {
            let given = sizes.iter().map(|(_, values)| values[at].to_string()).collect();
            let member =
                Member { kind: name.clone(), init: (self.writer.language.construct)(&name, given) };
            self.uses.insert(draft.outline, Use { member, border: draft.border.clone() });
        }
        let (sizes, body) =
            (sizes.into_iter().map(|(name, _)| name).collect(), drafts[0].body.clone());
        Module {
            name,
            sizes,
            fields: fields.into_iter().zip(counts).collect(),
            body,
            parts: Vec::new(),
        }
    }
}

/// A name for a number that is none of the block's parameters, from the text before it.
fn role(before: &[String]) -> &'static str {
    let gap = before.iter().rev().find(|gap| *gap != ", ").map_or("", String::as_str);
    let call = gap.rsplit(['.', ',']).next().unwrap_or(gap).to_ascii_lowercase();
    let roles = ["stride", "padding", "dilation", "groups"];
    match roles.into_iter().find(|role| call.contains(role)) {
        Some(role) => role,
        None if gap.is_empty() || gap.ends_with('\n') => "count",
        None if before.last().is_some_and(|last| last.trim_end_matches('[').ends_with('(')) => {
            "inputs"
        }
        None => "size",
    }
}
