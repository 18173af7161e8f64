//! Frees a model crate's own file of this project's crates. It is parsed, and edited in place so that its comments stay.

use burn_repro_model::MAX_POOL3D_SOURCE;
use std::ops::Range;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Expr, ExprCall, ExprForLoop, ExprPath, ItemUse, Pat, UseTree};

pub fn standalone(source: &str) -> Result<String, syn::Error> {
    let file = syn::parse_file(source)?;
    let mut editor = Editor::new(source, Vec::new());
    editor.visit_file(&file);
    let pool = if editor.imports_pool { format!("\n{MAX_POOL3D_SOURCE}") } else { String::new() };
    Ok(editor.edited(0..source.len()) + &pool)
}

struct Editor<'a> {
    source: &'a str,
    /// The arguments of the `layer` closures around the present expression, and what each stands for.
    arguments: Vec<(String, String)>,
    /// They do not overlap.
    edits: Vec<(Range<usize>, String)>,
    imports_pool: bool,
}

impl<'a> Editor<'a> {
    fn new(source: &'a str, arguments: Vec<(String, String)>) -> Self {
        Self { source, arguments, edits: Vec::new(), imports_pool: false }
    }

    fn edited(mut self, range: Range<usize>) -> String {
        self.edits.sort_by_key(|(replaced, _)| replaced.start);
        let (mut text, mut end) = (String::new(), range.start);
        for (replaced, replacement) in &self.edits {
            text += &self.source[end..replaced.start];
            text += replacement;
            end = replaced.end;
        }
        text + &self.source[end..range.end]
    }

    /// The edited text of an expression, within one more closure if there is an `argument`.
    fn text_of(&self, expression: &Expr, argument: Option<(String, String)>) -> String {
        let mut editor =
            Self::new(self.source, self.arguments.iter().cloned().chain(argument).collect());
        editor.visit_expr(expression);
        editor.edited(expression.span().byte_range())
    }

    /// `f(x)` for `layer(name, x, f)`. A closure must use its argument once.
    fn without_layer(&self, call: &ExprCall) -> Option<String> {
        let [_, input, function] = Vec::from_iter(&call.args)[..] else { return None };
        matches!(&*call.func, Expr::Path(name) if name.path.is_ident("layer")).then_some(())?;
        let input = self.text_of(input, None);
        let Expr::Closure(closure) = function else {
            return Some(format!("{}({input})", self.text_of(function, None)));
        };
        let Pat::Ident(argument) = closure.inputs.first()? else { return None };
        Some(self.text_of(&closure.body, Some((argument.ident.to_string(), input))))
    }

    /// The head of `for (index, item) in list.iter().enumerate()`, if the index served only to name a layer.
    fn without_index(&self, found: &ExprForLoop) -> Option<String> {
        let (Pat::Tuple(both), Expr::MethodCall(enumerate)) = (&*found.pat, &*found.expr) else {
            return None;
        };
        let ([Pat::Ident(index), item], Expr::MethodCall(iter)) =
            (&Vec::from_iter(&both.elems)[..], &*enumerate.receiver)
        else {
            return None;
        };
        let mut body = Self::new(self.source, self.arguments.clone());
        body.visit_block(&found.body);
        let is_used = crate::template::mentions(
            &body.edited(found.body.span().byte_range()),
            &index.ident.to_string(),
        );
        (enumerate.method == "enumerate" && iter.method == "iter" && !is_used).then(|| {
            format!(
                "{} in &{}",
                &self.source[item.span().byte_range()],
                self.text_of(&iter.receiver, None)
            )
        })
    }
}

impl<'ast> Visit<'ast> for Editor<'_> {
    fn visit_item_use(&mut self, import: &'ast ItemUse) {
        let (UseTree::Path(path), Range { start, end }) =
            (&import.tree, import.span().byte_range())
        else {
            return;
        };
        if path.ident == "burn_meter" {
            self.edits.push((
                start..end + usize::from(self.source[end..].starts_with('\n')),
                String::new(),
            ));
        } else if path.ident == "burn_repro_model" {
            self.imports_pool = true;
            self.edits.push((
                start..end,
                "use burn::tensor::{module::max_pool2d, ops::MaxPoolOptions};".to_owned(),
            ));
        }
    }

    fn visit_expr_call(&mut self, call: &'ast ExprCall) {
        match self.without_layer(call) {
            Some(text) => self.edits.push((call.span().byte_range(), text)),
            None => visit::visit_expr_call(self, call),
        }
    }

    fn visit_expr_path(&mut self, name: &'ast ExprPath) {
        let argument = self.arguments.iter().rev().find(|(own, _)| name.path.is_ident(own));
        self.edits.extend(argument.map(|(_, input)| (name.span().byte_range(), input.clone())));
    }

    fn visit_expr_for_loop(&mut self, found: &'ast ExprForLoop) {
        let Some(head) = self.without_index(found) else {
            return visit::visit_expr_for_loop(self, found);
        };
        self.edits
            .push((found.pat.span().byte_range().start..found.expr.span().byte_range().end, head));
        self.visit_block(&found.body);
    }
}

#[test]
fn a_layer_leaves_only_its_work() {
    let source = r#"use burn_meter::layer;
fn f() {
    // größer: layer(a, b, c)
    relayer(layer("a, )", f(x, 1), |x| self.x.g(layer(format_args!("b{}", 2), x, relu))));
    for (index, block) in self.blocks.iter().enumerate() { x = layer(index, x, |y| block.run(y)); }
    for (index, block) in all.iter().enumerate() { x = block.run(index); }
}"#;
    let expected = "fn f() {
    // größer: layer(a, b, c)
    relayer(self.x.g(relu(f(x, 1))));
    for block in &self.blocks { x = block.run(x); }
    for (index, block) in all.iter().enumerate() { x = block.run(index); }
}";
    assert_eq!(standalone(source).unwrap(), expected);
}
