//! The modules as PyTorch.

use super::language::{Language, Line, Member, Module, NodeSource, Repeat, Takes};
use super::modules::{Written, find};
use crate::graph::Node;
use crate::net::Net;
use crate::op::Source;
use crate::pytorch::PRELUDE;

const PYTHON: Language = Language {
    copy: "",
    borrow: "",
    call: "",
    construct: |name, sizes| format!("{name}({})", sizes.join(", ")),
    // With what an `nn.Module` has already.
    keywords: "and as assert async await break class continue def del elif else except finally for from \
        global if import in is lambda nonlocal not or pass raise return try while with yield True False \
        torch nn range super n m add_module apply bfloat16 buffers call_super_init children compile cpu cuda double \
        dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu \
        load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters \
        register_buffer register_module register_parameter set_extra_state set_submodule share_memory state_dict \
        to to_empty train training type xpu zero_grad",
};

pub fn python_modules(net: &Net) -> Written {
    let graph = &net.graph;
    let source = |node: &Node| {
        let call = Source {
            inputs: (0..node.inputs.len()).map(|at| format!("${at}")).collect(),
            rank: graph.rank(node),
            module: "$m".to_owned(),
            output: graph.shape_text(node.outputs.start),
            is_twin: false,
        };
        let member = node.weights.map(|place| {
            let spec = &graph.weights[place].1;
            let frozen = if spec.is_frozen { ".requires_grad_(False)" } else { "" };
            Member { kind: "nn.Module".to_owned(), init: format!("{}{frozen}", spec.pytorch) }
        });
        NodeSource { code: node.pytorch(call), member }
    };
    let (modules, border) = find(net, &PYTHON, graph.nodes.iter().map(source).collect(), PRELUDE);
    let modules = Vec::from_iter(modules.iter().map(module)).join("\n\n");
    let is_called = |item: &&str| {
        let name = item.split([' ', '(']).nth(1).unwrap_or_default();
        modules.contains(&format!(" {name}(")) || modules.contains(&format!("[{name}("))
    };
    let helpers = PRELUDE
        .split("\n\n\n")
        .skip(1)
        .filter(is_called)
        .map(|item| format!("{}\n\n\n", item.trim_end()));
    Written {
        text: String::from_iter(helpers) + &modules,
        inputs: border.inputs,
        context: border.context,
        gives_half: false,
    }
}

fn module(Module { name, sizes, fields, body }: &Module) -> String {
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
    let parameters = body.parameters.iter().map(|(name, takes)| match takes {
        Takes::Tensor(..) => format!(", {name}: Tensor"),
        Takes::Weights(_) => format!(", {name}: nn.Module"),
        Takes::Context => format!(", {name}: int"),
    });
    let results = ["None", "Tensor", "tuple[Tensor, ...]"][body.results.len().min(2)];
    text += &format!("\n    def forward(self{}) -> {results}:\n", String::from_iter(parameters));
    let (lines, tail) = body.with_tail();
    for Line { outputs, code, repeat } in lines {
        let line = match (repeat, outputs.join(", ")) {
            (Some(Repeat::Times(count)), x) => {
                format!("for _ in range({count}):\n            {x} = {code}")
            }
            (Some(Repeat::Over(each, field)), x) => {
                format!("for {each} in self.{field}:\n            {x} = {code}")
            }
            (None, x) if x == "_" && !code.contains(|c: char| !c.is_alphanumeric() && c != '_') => {
                format!("del {code}")
            }
            (None, x) if x.is_empty() || x == "_" => code.clone(),
            (None, x) => format!("{x} = {code}"),
        };
        text += &format!("        {line}\n");
    }
    text + format!("        return {tail}").trim_end() + "\n"
}
