//! The modules as Rust.

use crate::modules::{
    Body, Language, Layout, Line, Member, Module, NodeSource, Repeat, Takes, find,
};
use crate::template::{Token, filled, mentions, without_default_setters};
use burn_repro_graph::source::Rust;
use burn_repro_graph::{Autocast, Element, Net};
use std::collections::{BTreeSet, HashMap};

const RUST: Language = Language {
    copy: ".clone()",
    borrow: "&",
    call: ".forward",
    construct: |name, sizes| {
        format!("{name}::new({})", [sizes, vec!["device".into()]].concat().join(", "))
    },
    // With the variables of `#[derive(Module)]`.
    keywords: "abstract as async await become box break const continue crate do dyn else enum extern \
        false final fn for gen if impl in let loop macro match mod move mut override priv pub ref return \
        self static struct super trait true try type typeof unsafe unsized use virtual where while yield \
        foo baz quux device devices visitor mapper content f formatted",
};

/// The items of a module `Net`, as a template. Every path into Burn is whole, apart from its prelude.
pub struct Written {
    pub template: String,
    pub layout: Layout,
    /// Whether mixed precision leaves the output in half precision.
    pub gives_half: bool,
}

fn in_half_helper(dtype: &str) -> String {
    format!(
        "
/// A copy with its weights in half precision. Gradients flow back to the original.
fn in_half<M: Module>(module: &M) -> M {{
    struct Cast;
    impl burn::module::ModuleMapper for Cast {{
        fn map_float<const D: usize>(&mut self, param: burn::module::Param<Tensor<D>>) -> Param<Tensor<D>> {{
            param.map(|weight| weight.cast({dtype}))
        }}
    }}
    module.clone().map(&mut Cast)
}}"
    )
}

pub fn write(net: &Net) -> Written {
    let graph = &net.graph;
    let half = net
        .autocast
        .map(|half| format!("burn::tensor::DType::{}", half.to_string().to_uppercase()));
    let mut helpers = BTreeSet::<String>::new();
    let (mut inits, mut in_half) = (HashMap::<usize, String>::new(), BTreeSet::new());
    let mut nodes = Vec::new();
    for node in &graph.nodes {
        let is_float = |value: &usize| graph.types[0][*value].element == Element::Float;
        let floats = || node.inputs.iter().enumerate().filter(|(_, value)| is_float(value));
        let own_half = half.as_deref().filter(|_| match node.autocast() {
            Autocast::Half => true,
            Autocast::Full => false,
            Autocast::Widest => {
                node.weights.is_none()
                    && floats().count() > 0
                    && floats().all(|(_, value)| in_half.contains(value))
            }
        });
        let shared = node.weights.and_then(|place| inits.get(&place)).map(String::as_str);
        let mut call = Rust::new(graph.types_around(node), own_half, shared);
        let code = node.op.rust(&mut call);
        helpers.extend(call.helpers.into_iter().map(str::to_owned));
        let mut member = call.field.map(|(kind, init)| Member { kind, init });
        if let Some((place, member)) = node.weights.zip(member.as_mut()) {
            inits.entry(place).or_insert_with(|| member.init.clone());
            member.init += if graph.weights[place].1.is_frozen { ".no_grad()" } else { "" };
        }
        let to_cast = floats().filter(|(_, value)| in_half.contains(*value) != own_half.is_some());
        let (to_cast, dtype) = (
            BTreeSet::from_iter(to_cast.map(|(at, _)| at)),
            own_half.unwrap_or("burn::tensor::DType::F32"),
        );
        let code = filled(&code, |token| match token {
            Token::Input(at) if to_cast.contains(&at) => Some(format!("${at}.cast({dtype})")),
            Token::Module(_) if own_half.is_some() && node.weights.is_some() => {
                helpers.insert(in_half_helper(dtype));
                Some("in_half(&$m)".to_owned())
            }
            _ => None,
        });
        in_half.extend(node.outputs.clone().filter(|_| own_half.is_some()));
        nodes.push(NodeSource { code, member });
    }
    let helpers = Vec::from_iter(helpers).join("\n");
    let layout = find(net, &RUST, nodes, &helpers);
    let modules = Vec::from_iter(layout.modules.iter().map(module)).join("\n");
    let template = without_default_setters(&modules) + &helpers;
    Written { template, layout, gives_half: in_half.contains(&graph.output) }
}

fn type_of(name: &str, takes: &Takes) -> String {
    match takes {
        Takes::Tensor(rank, Element::Float) => format!("Tensor<{rank}>"),
        Takes::Tensor(rank, element) => format!("Tensor<{rank}, {element:?}>"),
        Takes::Weights(kind) => format!("&{kind}"),
        Takes::Context => if name == "device" { "&Device" } else { "usize" }.to_owned(),
    }
}

fn module(Module { name, sizes, fields, body, .. }: &Module) -> String {
    let public = if name == "Net" { "pub " } else { "" };
    let (mut members, mut inits) = (String::new(), String::new());
    for (field, count) in fields {
        let Member { kind, init } = &field.member;
        let (kind, init) = match count {
            Some(count) => {
                (&format!("Vec<{kind}>"), &format!("(0..{count}).map(|_| {init}).collect()"))
            }
            None => (kind, init),
        };
        members += &format!("    {}: {kind},\n", field.name);
        inits += &format!("            {}: {init},\n", field.name);
    }
    let sizes = String::from_iter(sizes.iter().map(|name| format!("{name}: usize, ")));
    let device = if mentions(&inits, "device") { "device" } else { "_device" };
    format!(
        "#[derive(Module, Debug)]\n{public}struct {name} {{\n{members}}}\n\nimpl {name} {{\n    \
         {public}fn new({sizes}{device}: &Device) -> Self {{\n        Self {{\n{inits}        }}\n    }}\n\n    \
         {public}{}}}\n",
        forward(body)
    )
}

fn forward(body: &Body) -> String {
    let (lines, tail) = body.with_tail();
    // A loop assigns to the variable that was bound last before it.
    let binding = |name: &str, later: &[Line]| {
        let next = later.iter().find(|line| line.outputs.iter().any(|output| output == name));
        format!(
            "{}{name}",
            if next.is_some_and(|line| line.repeat.is_some()) { "mut " } else { "" }
        )
    };
    let parameters = body
        .parameters
        .iter()
        .map(|(name, takes)| format!(", {}: {}", binding(name, lines), type_of(name, takes)));
    let results =
        match &Vec::from_iter(body.results.iter().map(|(name, takes)| type_of(name, takes)))[..] {
            [] => String::new(),
            [only] => format!(" -> {only}"),
            several => format!(" -> ({})", several.join(", ")),
        };
    let mut text = format!("fn forward(&self{}){results} {{\n", String::from_iter(parameters));
    for (at, Line { outputs, code, repeat }) in lines.iter().enumerate() {
        let line = match (repeat, &outputs[..]) {
            (Some(Repeat::Times(count)), [x]) => format!("for _ in 0..{count} {{ {x} = {code}; }}"),
            (Some(Repeat::Over(each, field)), [x]) => {
                format!("for {each} in &self.{field} {{ {x} = {code}; }}")
            }
            (_, []) => format!("{code};"),
            (_, [x]) if x == "_" => format!("drop({code});"),
            (_, [x]) => {
                format!("let {} = {code};", binding(x, &lines[at + 1..lines.len().min(at + 2)]))
            }
            _ => {
                let names = outputs.join(", ");
                if code.ends_with(".try_into().unwrap()") {
                    format!("let [{names}] = {code};")
                } else {
                    format!("let ({names}) = {code};")
                }
            }
        };
        text += &format!("        {line}\n");
    }
    text + &format!("        {tail}\n    }}\n")
}
