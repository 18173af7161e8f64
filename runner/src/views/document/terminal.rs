use super::{Block, Document, is_numeric};
use burn_repro_model::Table;
use comfy_table::{CellAlignment, presets};

const WIDTH: usize = 100;

impl Document {
    pub fn to_terminal(&self) -> String {
        let render = |block: &Block| match block {
            Block::Heading(text) | Block::Subheading(text) => Some(printable(text)),
            Block::Paragraph(text) => Some(wrapped(text, "", "")),
            Block::List(items) => Some(
                items.iter().map(|item| wrapped(item, "- ", "  ")).collect::<Vec<_>>().join("\n"),
            ),
            Block::Table(content) | Block::Folded(_, content) => Some(table(content)),
            Block::Code { text, .. } => Some(
                text.lines()
                    .map(|line| format!("    {}", printable(line)))
                    .collect::<Vec<_>>()
                    .join("\n"),
            ),
            Block::Picture(_) | Block::Files(..) => None,
        };
        self.0.iter().filter_map(render).collect::<Vec<_>>().join("\n\n") + "\n"
    }
}

/// Text from someone else's file must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Only for a person at a terminal: a pipe gets whole lines, which can be searched.
fn wrapped(text: &str, first: &str, later: &str) -> String {
    let width =
        if std::io::IsTerminal::is_terminal(&std::io::stdout()) { WIDTH } else { usize::MAX };
    textwrap::fill(
        &printable(text),
        textwrap::Options::new(width).initial_indent(first).subsequent_indent(later),
    )
}

fn table(content: &Table) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_style(presets::UTF8_BORDERS_ONLY)
        .set_header(content.header.iter().map(|name| printable(name)));
    table.add_rows(content.rows.iter().map(|row| row.iter().map(|cell| printable(cell))));
    for (_, column) in
        table.column_iter_mut().enumerate().filter(|(at, _)| is_numeric(content, *at))
    {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}
