//! The modules as Rust.

use super::functions::methods;
use crate::modules::{Language, Layout, Member, Module, NodeSource, find};
use crate::template::{Token, filled, mentions, without_default_setters};
use burn_repro_graph::source::{LeanCall, Rust};
use burn_repro_graph::{Autocast, Element, LeanForm, Net, Role};
use burn_repro_model::Precision;
use std::collections::{BTreeSet, HashMap};

const RUST: Language = Language {
    copy: ".clone()",
    borrow: "&",
    call: ".forward",
    construct: |name, sizes| {
        format!("{name}::new({})", [sizes, vec!["device".into()]].concat().join(", "))
    },
    axis: |x, axis| format!("{x}.dims()[{axis}]"),
    device: Some(|x| format!("&{x}.device()")),
    in_segment: "own",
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

/// Whether `init` calls a function or builds a type that `helper` defines, itself or through one of `all` the helpers.
fn builds(helper: &str, init: &str, all: &[&str]) -> bool {
    let defined = helper.lines().filter_map(|line| {
        line.strip_prefix("fn ").or(line.strip_prefix("struct "))?.split(['(', '<', ' ']).next()
    });
    let is_called_in = |source: &str| defined.clone().any(|name| mentions(source, name));
    let others = Vec::from_iter(all.iter().copied().filter(|other| *other != helper));
    is_called_in(init)
        || others.iter().any(|other| is_called_in(other) && builds(other, init, &others))
}

pub fn write(net: &Net, form: &LeanForm, workspace_kib: Option<usize>) -> Written {
    let (graph, exact_nodes) = (&form.net.graph, net.graph.exact_nodes());
    let half = net
        .autocast
        .map(|half| format!("burn::tensor::DType::{}", half.to_string().to_uppercase()));
    let mut helpers = BTreeSet::<String>::new();
    let (mut inits, mut in_half) = (HashMap::<usize, String>::new(), BTreeSet::new());
    let mut nodes = Vec::new();
    for (at, (node, role)) in graph.nodes.iter().zip(&form.roles).enumerate() {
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
        let mut call = Rust::new(net.graph.types_around(&net.graph.nodes[at]), own_half, shared);
        call.is_exact = exact_nodes[at] && net.dtype != Precision::F32;
        call.lean = if let Role::Library { ends_segment } = *role {
            Some(LeanCall { workspace_kib, ends_segment })
        } else {
            None
        };
        let (own, projection) = (node.op.rust(&mut call), call.projection.unwrap_or_default());
        let code = match role {
            Role::Stock | Role::Library { .. } => own,
            Role::Fused(code) => code.clone(),
            Role::Activated(activation) => {
                format!("{projection}.forward_activated($0, burn_lean::Activation::{activation:?})")
            }
            Role::Head => format!("({projection}, $0)"),
            Role::Silent => String::new(),
        };
        // A line that is not the op's own needs at most what builds the op's module.
        let is_needed = |helper: &&str| {
            matches!(role, Role::Stock | Role::Library { .. })
                || call.field.as_ref().is_some_and(|(_, init)| builds(helper, init, &call.helpers))
        };
        helpers.extend(call.helpers.iter().copied().filter(is_needed).map(str::to_owned));
        let mut member = call
            .field
            .filter(|_| node.weights.is_some() || !code.is_empty())
            .map(|(kind, init)| Member { kind, init });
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
            Token::Input(at) if to_cast.contains(&at) && *role == Role::Stock => {
                Some(format!("${at}.cast({dtype})"))
            }
            Token::Input(at) if to_cast.contains(&at) => {
                Some(format!("burn_lean::layout::cast(${at}, {dtype})"))
            }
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
    let uses_library =
        form.roles.iter().any(|role| matches!(role, Role::Library { .. } | Role::Fused(_)));
    let layout = find(form, &RUST, nodes, &helpers, uses_library);
    let modules = Vec::from_iter(layout.modules.iter().map(module)).join("\n");
    let template = without_default_setters(&modules) + &helpers;
    Written { template, layout, gives_half: in_half.contains(&graph.output) }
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
         {public}fn new({sizes}{device}: &Device) -> Self {{\n        Self {{\n{inits}        }}\n    }}\n{}}}\n",
        methods(body, public)
    )
}
