//! A module's forward function as Rust.

use crate::modules::{Body, Line, Recomputed, Repeat, Takes};
use crate::template::mentions;
use burn_repro_graph::Element;

fn type_of(name: &str, takes: &Takes) -> String {
    match takes {
        Takes::Tensor(rank, Element::Float) => format!("Tensor<{rank}>"),
        Takes::Tensor(rank, element) => format!("Tensor<{rank}, {element:?}>"),
        Takes::Head(rank) => format!("(burn_lean::Projection, Tensor<{rank}>)"),
        Takes::Weights(kind) => format!("&{kind}"),
        Takes::Context => if name == "device" { "&Device" } else { "usize" }.to_owned(),
    }
}

/// The variable as it is bound before the `later` lines. A loop assigns to it, and a branch borrows it.
fn binding(name: &str, later: &[Line]) -> String {
    let next = later.iter().position(|line| line.outputs.iter().any(|output| output == name));
    let lines = &later[..next.map_or(later.len(), |at| at + 1)];
    let texts = |line: &Line| {
        Vec::from_iter(
            line.recomputed.iter().flat_map(|own| &own.tensors).chain([&line.code]).cloned(),
        )
    };
    let is_borrowed =
        lines.iter().flat_map(texts).any(|text| text.contains(&format!("(&mut {name})")));
    format!(
        "{}{name}",
        if is_borrowed || next.is_some_and(|at| later[at].repeat.is_some()) { "mut " } else { "" }
    )
}

/// One value or pattern for them all. `burn-lean` takes tuples of up to four.
fn tuple(items: Vec<String>) -> String {
    match items.len() {
        1 => items.concat(),
        ..=4 => format!("({})", items.join(", ")),
        _ => tuple(items.chunks(4).map(|some| tuple(some.to_vec())).collect()),
    }
}

/// The call of a segment in a function that calls its module `receiver`. It gives a [`tuple`].
/// The call cannot fail, since the closure captures no tensor.
fn recomputed(Recomputed { body, tensors, weights, chunk }: &Recomputed, receiver: &str) -> String {
    let named = |wanted: fn(&Takes) -> bool| {
        body.parameters.iter().filter(move |(_, takes)| wanted(takes)).map(|(name, _)| name)
    };
    let lines = match &body.results[..] {
        [_] => statements(body, "own"),
        results => {
            statements(&Body { results: Vec::new(), ..body.clone() }, "own")
                + &tuple(results.iter().map(|(name, _)| name.clone()).collect())
        }
    };
    let own = if mentions(&lines, "own") { "own" } else { "_" }.to_owned();
    let modules = tuple(
        [own]
            .into_iter()
            .chain(named(|takes| matches!(takes, Takes::Weights(_))).cloned())
            .collect(),
    );
    let module = match &weights[..] {
        [] => receiver.to_owned(),
        _ => format!(
            "&{}",
            tuple(
                [receiver]
                    .into_iter()
                    .chain(weights.iter().map(String::as_str))
                    .map(|name| format!("{name}.clone()"))
                    .collect()
            )
        ),
    };
    let (input, pattern) = match &tensors[..] {
        [] => ("None::<Tensor<1>>".to_owned(), "_".to_owned()),
        _ => (
            tuple(tensors.clone()),
            tuple(
                named(|takes| matches!(takes, Takes::Tensor(..)))
                    .map(|name| binding(name, &body.lines))
                    .collect(),
            ),
        ),
    };
    let context = Vec::from_iter(named(|takes| *takes == Takes::Context));
    let function = match context.iter().any(|name| *name == "device") {
        true => format!(
            "{{ let device = device.clone(); move |{modules}, {pattern}| {{\nlet device = &device;\n{lines}}} }}"
        ),
        false => format!(
            "{}|{modules}, {pattern}| {{\n{lines}}}",
            if context.is_empty() { "" } else { "move " }
        ),
    };
    match chunk {
        Some(tokens) => {
            format!("burn_lean::chunked_tokens({module}, {input}, {tokens}, {function}).unwrap()")
        }
        None => format!("burn_lean::checkpoint({module}, {input}, {function}).unwrap()"),
    }
}

fn statements(body: &Body, receiver: &str) -> String {
    let code = |line: &Line| {
        line.recomputed.as_ref().map_or_else(|| line.code.clone(), |own| recomputed(own, receiver))
    };
    let (lines, tail) = match (body.lines.split_last(), &body.results[..]) {
        (Some((last, earlier)), [(name, _)])
            if last.recomputed.is_some() && last.outputs == [name.as_str()] =>
        {
            (earlier, code(last))
        }
        _ => body.with_tail(),
    };
    let mut text = String::new();
    for (at, line) in lines.iter().enumerate() {
        let (code, names) = (
            code(line),
            Vec::from_iter(line.outputs.iter().map(|name| binding(name, &body.lines[at + 1..]))),
        );
        let gives_array =
            code.ends_with(".try_into().unwrap()") || code.starts_with("burn_lean::layout::split(");
        text += &match (&line.repeat, &line.outputs[..]) {
            (Some(Repeat::Times(count)), [x]) => format!("for _ in 0..{count} {{ {x} = {code}; }}"),
            (Some(Repeat::Over(each, list)), [x]) => {
                format!("for {each} in &{list} {{ {x} = {code}; }}")
            }
            (_, []) => format!("{code};"),
            _ if gives_array => format!("let [{}] = {code};", names.join(", ")),
            (_, [x]) if x == "_" => format!("drop({code});"),
            (_, outputs) if outputs.len() == 1 || line.recomputed.is_some() => {
                format!("let {} = {code};", tuple(names))
            }
            _ => format!("let ({}) = {code};", names.join(", ")),
        };
        text += "\n";
    }
    text + &tail
}

/// `public` goes before each function.
pub fn methods(body: &Body, public: &str) -> String {
    if body.lines.is_empty() && body.results.is_empty() {
        return String::new();
    }
    let parameters =
        |lines| {
            String::from_iter(body.parameters.iter().map(|(name, takes)| {
                format!(", {}: {}", binding(name, lines), type_of(name, takes))
            }))
        };
    let results =
        match &Vec::from_iter(body.results.iter().map(|(name, takes)| type_of(name, takes)))[..] {
            [] => String::new(),
            [only] => format!(" -> {only}"),
            several => format!(" -> ({})", several.join(", ")),
        };
    let function = |name: &str| {
        format!(
            "{public}fn {name}(&self{}){results} {{\n{}}}\n",
            parameters(&body.lines),
            statements(body, "self")
        )
    };
    let [(_, Takes::Head(rank))] = &body.results[..] else {
        return format!("\n{}", function("forward"));
    };
    let arguments =
        Vec::from_iter(body.parameters.iter().map(|(name, _)| name.as_str())).join(", ");
    format!(
        "\n/// The last layer and its input, for `CrossEntropy::forward_with_head`, which never holds all the logits.\n{}\n\
         {public}fn forward(&self{}) -> Tensor<{rank}> {{\nlet (head, x) = self.until_head({arguments});\nhead.forward(x)\n}}\n",
        function("until_head"),
        parameters(&[]),
    )
}
