//! Finds the modules: uses of a block that differ only in their sizes are one.

use super::body::Writer;
use super::language::{Body, Border, Field, Language, Line, Member, Module, NodeSource, Takes};
use super::names::{Names, camel, snake, used_in};
use super::numbers::Numbered;
use super::open_sizes::{OpenSize, open};
use super::steps::{Inner, Step, folded};
use crate::template::{Token, filled, mentions, tokens};
use burn_repro_graph::{Content, LeanForm, Net, Outline, Role, Segment, Size, Value};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

/// What the printers and the training loop use.
const TAKEN: &str = "x own segment Projection layer block device shapes drop self new forward Net Batch Meter Module Debug \
    session step Tensor Device Int Bool Float Vec Self Option Some None Default Config Shape TensorData Duration";

/// A net's modules.
#[derive(Default)]
pub struct Layout {
    /// `Net` comes last.
    pub modules: Vec<Module>,
    /// The graph's inputs that `Net`'s forward function takes, in their order.
    pub inputs: Vec<Value>,
    /// Its further arguments, such as `shapes`, the number of the set of input shapes.
    pub context: Vec<String>,
    /// For each of the net's weights, the path of its module in `Net`.
    pub paths: Vec<String>,
    /// The inputs' named axes that it takes at only one size.
    pub closed_axes: Vec<String>,
    /// The sizes that count copies of a layer which could not be written as one loop.
    pub fixed_sizes: burn_repro_graph::Names,
}

/// A use of a block, once its module is known.
struct Use {
    member: Member,
    border: Border,
    paths: Vec<String>,
    has_lines: bool,
}

struct Draft<'a> {
    outline: &'a Outline,
    border: Border,
    fields: Vec<Field>,
    paths: Vec<String>,
    inits: Numbered,
    body: Body,
}

struct Finder<'a> {
    net: &'a Net,
    segments: Vec<&'a Segment>,
    /// The variables that a module is given if its lines name them.
    context: Vec<String>,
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

/// `helpers` is the source that stands beside the modules. With `branches`, tensors that are read twice keep their layout.
pub fn find(
    form: &LeanForm,
    language: &Language,
    mut nodes: Vec<NodeSource>,
    helpers: &str,
    branches: bool,
) -> Layout {
    let net = &form.net;
    let words = |text: &str| BTreeSet::from_iter(text.split_whitespace().map(str::to_owned));
    let inits = nodes
        .iter()
        .filter_map(|node| node.member.as_ref())
        .flat_map(|member| [&member.kind, &member.init]);
    let texts =
        BTreeSet::from_iter(nodes.iter().map(|node| &node.code).chain(inits).map(String::as_str));
    let for_fields = words(language.keywords);
    let mut for_variables =
        &(&for_fields | &words(TAKEN)) | &used_in(&(Vec::from_iter(texts).join(" ") + helpers));
    let (open_sizes, closed_axes) = open(net, &mut nodes, &for_variables);
    let sizes = open_sizes.iter().map(|size| size.name.clone());
    for_variables.extend(sizes.clone());
    let context = sizes
        .chain(["shapes".to_owned()])
        .chain(language.device.map(|_| "device".to_owned()))
        .collect();
    let reserved = for_variables.clone();
    let writer = Writer {
        graph: &net.graph,
        language,
        for_fields,
        for_variables,
        shared: HashMap::new(),
        branches,
    };
    let mut finder = Finder {
        net,
        segments: Segment::all(&form.segments),
        context,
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
    let Use { border: Border { inputs, .. }, paths, .. } =
        finder.uses.remove(&std::ptr::from_ref(&*net.outline)).expect("the net is a use");
    let body = &mut modules.last_mut().expect("the net is a module").body;
    if let (true, Some((_, takes))) = (form.roles.contains(&Role::Head), body.results.first_mut()) {
        *takes = Takes::Head(net.graph.types[0][net.graph.output].dims.len());
    }
    let context = read_from_inputs(body, &inputs, &open_sizes, language);
    Layout { modules, inputs, context, paths, closed_axes, fixed_sizes: finder.fixed_sizes }
}

/// Has `Net` take its sizes and its device from its `inputs`, and gives the parameters that are left beside those.
fn read_from_inputs(
    body: &mut Body,
    inputs: &[Value],
    open_sizes: &[OpenSize],
    language: &Language,
) -> Vec<String> {
    let (context, mut lines, mut left) =
        (body.parameters.split_off(inputs.len()), Vec::new(), Vec::new());
    let variable = |input: Value| {
        inputs.iter().position(|own| *own == input).map(|at| &*body.parameters[at].0)
    };
    for (name, takes) in context {
        let code = match open_sizes.iter().find(|size| size.name == name) {
            Some(size) => variable(size.input).map(|x| (language.axis)(x, size.axis)),
            None => language
                .device
                .zip(body.parameters.first())
                .filter(|_| name == "device")
                .map(|(device, (x, _))| device(x)),
        };
        match code {
            Some(code) => lines.push(Line::new(vec![name], code)),
            None => left.push((name, takes)),
        }
    }
    body.lines.splice(0..0, lines);
    body.parameters.extend(left.iter().cloned());
    left.into_iter().map(|(name, _)| name).collect()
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

    /// A step for each part, with its nodes.
    fn parts(&self, outline: &'a Outline) -> Vec<(Range<usize>, Step<'a>)> {
        let (graph, language) = (&self.net.graph, self.writer.language);
        let parts = outline.parts.iter().map(|part| {
            let (entry, count, segment) = (&part.entry, 1, None);
            match &part.content {
                &Content::Node(at) => {
                    let (node, NodeSource { code, member }) =
                        (&graph.nodes[at], self.nodes[at].clone());
                    let owned = node.weights.filter(|_| member.is_some());
                    let (lends, paths) = (
                        owned.filter(|place| self.writer.shared.contains_key(place)),
                        vec![owned.iter().map(|_| String::new()).collect()],
                    );
                    let (inputs, outputs) = (node.inputs.clone(), node.outputs.clone().collect());
                    (
                        at..at + 1,
                        Step {
                            entry,
                            code,
                            member,
                            lends,
                            inputs,
                            outputs,
                            end: at + 1,
                            count,
                            paths,
                            segment,
                        },
                    )
                }
                Content::Block(inner) => {
                    let Use { member, border, paths, has_lines } =
                        &self.uses[&std::ptr::from_ref(inner)];
                    let arguments = (0..border.inputs.len())
                        .map(|at| format!("${at}"))
                        .chain(
                            border
                                .borrowed
                                .iter()
                                .map(|place| format!("{}$m{place}", language.borrow)),
                        )
                        .chain(border.context.iter().cloned());
                    let code = if *has_lines {
                        format!("$m{}({})", language.call, Vec::from_iter(arguments).join(", "))
                    } else {
                        String::new()
                    };
                    let (inputs, outputs, member) =
                        (border.inputs.clone(), border.outputs.clone(), Some(member.clone()));
                    (
                        inner.nodes.clone(),
                        Step {
                            entry,
                            code,
                            member,
                            lends: None,
                            inputs,
                            outputs,
                            end: inner.nodes.end,
                            count,
                            paths: vec![paths.clone()],
                            segment,
                        },
                    )
                }
            }
        });
        parts.collect()
    }

    /// Makes each of the `segments` one step, and folds repeats. `start` is the first node of the module.
    fn steps(
        &mut self,
        parts: Vec<(Range<usize>, Step<'a>)>,
        mut segments: &[&Segment],
        start: usize,
    ) -> Vec<Step<'a>> {
        let (mut parts, mut steps) = (parts.into_iter().peekable(), Vec::new());
        while let Some((nodes, step)) = parts.next() {
            let Some((segment, later)) =
                segments.split_first().filter(|(first, _)| first.nodes.start == nodes.start)
            else {
                steps.extend((!step.code.is_empty() || step.member.is_some()).then_some(step));
                continue;
            };
            let (entry, end) = (step.entry, segment.nodes.end);
            let own = [(nodes, step)]
                .into_iter()
                .chain(std::iter::from_fn(|| parts.next_if(|(nodes, _)| nodes.end <= end)))
                .collect();
            let inner;
            (inner, segments) =
                later.split_at(later.partition_point(|other| other.nodes.start < end));
            let inner = self.steps(own, inner, start);
            let (border, code) = (
                self.border(&inner, &segment.nodes, start, None),
                inner.iter().map(|step| format!("{} ", step.code)).collect(),
            );
            let (inputs, outputs) = (border.inputs.clone(), border.outputs.clone());
            let segment = Some(Inner { steps: inner, border, chunk: segment.chunk });
            steps.push(Step {
                entry,
                code,
                member: None,
                lends: None,
                inputs,
                outputs,
                end,
                count: 1,
                paths: Vec::new(),
                segment,
            });
        }
        let steps =
            folded(steps, |value| self.net.graph.types[0][value].dims.len(), &self.last_uses);
        for step in steps.iter().filter(|step| step.segment.is_none()) {
            let unrolled = step.entry.repeat.filter(|repeat| *repeat != step.repeats());
            self.fixed_sizes |= unrolled.map_or(0, Size::names);
        }
        steps
    }

    /// Of the `steps` that make up `nodes`, in a module that starts at the node `start`. Only the net has an `output`.
    fn border(
        &self,
        steps: &[Step],
        nodes: &Range<usize>,
        start: usize,
        output: Option<Value>,
    ) -> Border {
        let graph = &self.net.graph;
        let (first_own, mut seen) = (graph.nodes[nodes.start].outputs.start, BTreeSet::new());
        let read = steps.iter().flat_map(|step| step.inputs.iter().copied());
        let inputs =
            read.chain(output).filter(|value| *value < first_own && seen.insert(*value)).collect();
        let places =
            steps.iter().flat_map(|step| tokens(&step.code)).filter_map(|(token, _)| match token {
                Token::Module(place) => place,
                _ => None,
            });
        let borrowed = BTreeSet::from_iter(places.filter(|place| self.owners[place] < start));
        let context =
            self.context.iter().filter(|name| steps.iter().any(|step| mentions(&step.code, name)));
        Border {
            inputs,
            outputs: output.map_or_else(
                || graph.border(nodes, &self.last_uses)[1].clone(),
                |output| vec![output],
            ),
            borrowed: Vec::from_iter(borrowed),
            context: context.cloned().collect(),
        }
    }

    fn draft(&mut self, outline: &'a Outline) -> Draft<'a> {
        let (Outline { nodes, .. }, parts) = (outline, self.parts(outline));
        let holds = |outer: &Range<usize>, segment: &Segment| {
            outer.start <= segment.nodes.start && segment.nodes.end <= outer.end
        };
        let is_in_a_block = |segment: &Segment| {
            outline.parts.iter().any(|part| matches!(&part.content, Content::Block(inner) if holds(&inner.nodes, segment)))
        };
        let segments = Vec::from_iter(
            self.segments
                .iter()
                .copied()
                .filter(|segment| holds(nodes, segment) && !is_in_a_block(segment)),
        );
        let steps = self.steps(parts, &segments, nodes.start);
        let output = std::ptr::eq(outline, &*self.net.outline).then_some(self.net.graph.output);
        let border = self.border(&steps, nodes, nodes.start, output);
        let (fields, paths, body) = self.writer.write(&steps, &border);
        let inits = fields
            .iter()
            .map(|field| format!("{}\t{}\n", field.count.unwrap_or_default(), field.member.init));
        Draft {
            outline,
            border,
            paths,
            inits: Numbered::new(&String::from_iter(inits)),
            fields,
            body,
        }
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
            self.uses.insert(
                draft.outline,
                Use {
                    member,
                    border: draft.border.clone(),
                    paths: draft.paths.clone(),
                    has_lines: !draft.body.lines.is_empty() || !draft.body.results.is_empty(),
                },
            );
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
