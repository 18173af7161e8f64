use super::{Block, Document, is_numeric};
use burn_repro_model::Table;

impl Document {
    pub fn to_markdown(&self) -> String {
        let render = |block: &Block| match block {
            Block::Heading(text) => Some(format!("## {}", escaped(text))),
            Block::Subheading(text) => Some(format!("### {}", escaped(text))),
            Block::Paragraph(text) => Some(escaped(text)),
            Block::List(items) => Some(
                items
                    .iter()
                    .map(|item| format!("- {}", escaped(item)))
                    .collect::<Vec<_>>()
                    .join("\n"),
            ),
            Block::Table(content) => Some(table(content)),
            Block::Folded(title, content) => {
                let title = html_escape::encode_text(title).replace(['\r', '\n'], " ");
                Some(format!(
                    "<details><summary>{title}</summary>\n\n{}\n\n</details>",
                    table(content)
                ))
            }
            Block::Code { language, text } => {
                let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
                let fence = "`".repeat(longest.max(2) + 1);
                Some(format!("{fence}{language}\n{}\n{fence}", text.trim_end()))
            }
            Block::Picture(_) => None,
        };
        self.0.iter().filter_map(render).collect::<Vec<_>>().join("\n\n")
    }
}

/// One line that renders as the text itself: no markup, no HTML, and no mention of anyone.
fn escaped(text: &str) -> String {
    let mut line = String::new();
    for (at, c) in text.char_indices() {
        let is_in_word = || {
            text[..at].ends_with(char::is_alphanumeric)
                && text[at + 1..].starts_with(char::is_alphanumeric)
        };
        match c {
            '<' => line += "&lt;",
            '>' => line += "&gt;",
            '&' => line += "&amp;",
            '@' => line += "@&#8203;",
            '_' if is_in_word() => line.push(c),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => line.extend(['\\', c]),
            '-' | '+' | '=' if at == 0 => line.extend(['\\', c]),
            _ if c.is_control() => line.push(' '),
            _ => line.push(c),
        }
    }
    line
}

fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let row = |cells: &Vec<String>| line(cells.iter().map(|cell| escaped(cell)).collect());
    let rule = (0..table.header.len())
        .map(|at| if is_numeric(table, at) { "---:" } else { "---" }.to_owned());
    [row(&table.header), line(rule.collect())]
        .into_iter()
        .chain(table.rows.iter().map(row))
        .collect::<Vec<_>>()
        .join("\n")
}
