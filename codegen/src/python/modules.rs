//! The modules as PyTorch.

use crate::modules::{
    Body, Language, Layout, Line, Member, Module, NodeSource, Recomputed, Repeat, Takes, find,
};
use crate::template::mentions;
use burn_repro_graph::source::Python;
use burn_repro_graph::{Graph, LeanForm, Net, Node, Role};

const HELPERS: &str = include_str!("helpers.py");

const PYTHON: Language = Language {
    copy: "",
    borrow: "",
    call: "",
    construct: |name, sizes| format!("{name}({})", sizes.join(", ")),
    axis: |x, axis| format!("{x}.shape[{axis}]"),
    device: None,
    in_segment: "self",
    // With what an `nn.Module` has already.
    keywords: "and as assert async await break class continue def del elif else except finally for from \
        global if import in is lambda nonlocal not or pass raise return try while with yield True False \
        torch nn range super n m add_module apply bfloat16 buffers call_super_init children compile cpu cuda double \
        dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu \
        load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters \
        register_buffer register_module register_parameter set_extra_state set_submodule share_memory state_dict \
        to to_empty train training type xpu zero_grad",
};

/// A node's template and its module.
pub fn node_source(graph: &Graph, node: &Node) -> NodeSource {
    let inputs = Vec::from_iter((0..node.inputs.len()).map(|at| format!("${at}")));
    let leaves_autocast = node.is_outside_autocast && !inputs.is_empty();
    let widened = || (0..inputs.len()).map(|at| format!("full[{at}]")).collect();
    let mut call = Python {
        inputs: if leaves_autocast { widened() } else { inputs.clone() },
        rank: graph.rank(node),
        output: graph.shape_template(node.outputs.start),
        field: None,
    };
    let mut code = node.op.pytorch(&mut call);
    if leaves_autocast {
        code = format!("without_autocast(lambda *full: {code}, {})", inputs.join(", "));
    }
    let init = node.weights.map(|place| weights(graph, place)).or(call.field);
    NodeSource { code, member: init.map(|init| Member { kind: "nn.Module".to_owned(), init }) }
}

/// The constructor of the weights at a place.
pub fn weights(graph: &Graph, place: usize) -> String {
    let spec = &graph.weights[place].1;
    format!("{}{}", spec.pytorch, if spec.is_frozen { ".requires_grad_(False)" } else { "" })
}

/// A module for each of the file's blocks.
pub fn by_blocks(net: &Net, form: &LeanForm) -> Layout {
    let source = |(node, role): (&Node, &Role)| match (node_source(&net.graph, node), role) {
        (own, Role::Head) => NodeSource { code: "$0, $m".to_owned(), ..own },
        (own, Role::Silent) => NodeSource {
            code: String::new(),
            member: own.member.filter(|_| node.weights.is_some()),
        },
        (own, _) => own,
    };
    find(
        form,
        &PYTHON,
        net.graph.nodes.iter().zip(&form.roles).map(source).collect(),
        &format!("{HELPERS} recomputed()"),
        false,
    )
}

/// The imports, and the helpers that `source` uses.
pub fn helpers_for(source: &str) -> String {
    let (imports, items) = HELPERS.split_once("\n\n\n").expect("the imports come first");
    let is_used = |item: &&str| {
        item.split([' ', '('])
            .nth(1)
            .is_some_and(|name| source.contains(&format!("{name}(")) && mentions(source, name))
    };
    let used = items.split("\n\n\n").filter(is_used);
    [imports].into_iter().chain(used).map(|item| format!("{}\n\n\n", item.trim_end())).collect()
}

pub fn print(Module { name, sizes, fields, body, parts }: &Module) -> String {
    let sizes = String::from_iter(sizes.iter().map(|name| format!(", {name}: int")));
    let mut text = format!(
        "class {name}(nn.Module):\n    def __init__(self{sizes}) -> None:\n        super().__init__()\n"
    );
    for (field, count) in fields {
        let init = &field.member.init;
        let list =
            count.as_ref().map(|count| format!("nn.ModuleList([{init} for _ in range({count})])"));
        text += &format!("        self.{} = {}\n", field.name, list.as_ref().unwrap_or(init));
    }
    let parts = parts.iter().map(|(name, body)| method(name, body));
    text + &String::from_iter(parts) + &method("forward", body)
}

fn method(name: &str, body: &Body) -> String {
    format!("\n{}", indented(&function(name, Some("self"), body)))
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("    {line}\n")).collect()
}

/// A function within another, which has no `receiver`, sees that one's context.
fn function(name: &str, receiver: Option<&str>, body: &Body) -> String {
    let parameters = body.parameters.iter().filter_map(|(name, takes)| match takes {
        Takes::Tensor(..) | Takes::Head(_) => Some(format!("{name}: Tensor")),
        Takes::Weights(_) => Some(format!("{name}: nn.Module")),
        Takes::Context => receiver.map(|_| format!("{name}: int")),
    });
    let results = match &body.results[..] {
        [(_, Takes::Head(_))] => "tuple[Tensor, nn.Module]",
        results => ["None", "Tensor", "tuple[Tensor, ...]"][results.len().min(2)],
    };
    let (mut text, (lines, tail)) = (String::new(), body.with_tail());
    for Line { outputs, code, repeat, recomputed } in lines {
        let mut code = code.clone();
        if let Some(Recomputed { body, tensors, weights, .. }) = recomputed.as_deref() {
            text += &function("segment", None, body);
            code = format!(
                "recomputed(self, segment{})",
                String::from_iter(tensors.iter().chain(weights).map(|name| format!(", {name}")))
            );
        }
        text += &match (repeat, outputs.join(", ")) {
            (Some(Repeat::Times(count)), x) => {
                format!("for _ in range({count}):\n    {x} = {code}")
            }
            (Some(Repeat::Over(each, list)), x) => {
                format!("for {each} in {list}:\n    {x} = {code}")
            }
            (None, x) if x == "_" && !code.contains(|c: char| !c.is_alphanumeric() && c != '_') => {
                format!("del {code}")
            }
            (None, x) if x.is_empty() || x == "_" => code,
            (None, x) => format!("{x} = {code}"),
        };
        text += "\n";
    }
    let parameters =
        Vec::from_iter(receiver.map(str::to_owned).into_iter().chain(parameters)).join(", ");
    format!(
        "def {name}({parameters}) -> {results}:\n{}",
        indented(&(text + format!("return {tail}").trim_end()))
    )
}
