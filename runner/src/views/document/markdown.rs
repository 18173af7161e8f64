use super::{Block, Document, is_numeric};
use burn_repro_model::Table;

const CUT_NOTE: &str = "(More follows than an issue holds. `report --html` has all of it.)";

impl Document {
    /// In at most `length` bytes: long tables and lists lose their middles, and then sections their ends.
    pub fn to_markdown(&self, length: usize) -> String {
        let mut sections: Vec<Vec<String>> = Vec::new();
        for most_rows in [usize::MAX, 200, 60, 20] {
            let blocks = self.0.chunk_by(|_, next| !matches!(next, Block::Heading(_)));
            sections = blocks
                .map(|blocks| blocks.iter().filter_map(|block| render(block, most_rows)).collect())
                .collect();
            if sections.iter().map(|blocks| size(blocks)).sum::<usize>() <= length {
                break;
            }
        }
        // What a short section does not use of its share goes to the longer ones.
        let mut by_size = Vec::from_iter(&mut sections);
        by_size.sort_by_key(|blocks| std::cmp::Reverse(size(blocks)));
        let mut left = length;
        while let Some(blocks) = by_size.pop() {
            shorten(blocks, left / (by_size.len() + 1));
            left = left.saturating_sub(size(blocks));
        }
        sections.concat().join("\n\n")
    }
}

fn size(blocks: &[String]) -> usize {
    blocks.iter().map(|block| block.len() + 2).sum()
}

fn shorten(blocks: &mut Vec<String>, length: usize) {
    if size(blocks) <= length {
        return;
    }
    let mut left = length.saturating_sub(CUT_NOTE.len() + 2);
    // One block that is too long alone must not take those after it along.
    for block in blocks.iter_mut().filter(|block| block.len() > length / 2) {
        *block = format!("({} characters are left out here.)", block.chars().count());
    }
    let fitting = blocks.iter().take_while(|block| {
        left.checked_sub(block.len() + 2).inspect(|rest| left = *rest).is_some()
    });
    let fitting = fitting.count();
    blocks.truncate(fitting);
    blocks.push(CUT_NOTE.to_owned());
}

/// The lines, with `gap` in place of the middle if there are more than `most`.
fn ends(mut lines: Vec<String>, most: usize, gap: fn(usize) -> String) -> String {
    if let Some(extra) = lines.len().checked_sub(most).filter(|extra| *extra > 1) {
        lines.splice(most / 2..most / 2 + extra, [gap(extra)]);
    }
    lines.join("\n")
}

fn render(block: &Block, most_rows: usize) -> Option<String> {
    Some(match block {
        Block::Heading(text) => format!("## {}", escaped(text)),
        Block::Subheading(text) => format!("### {}", escaped(text)),
        Block::Paragraph(text) => escaped(text),
        Block::List(items) => {
            let lines = items.iter().map(|item| format!("- {}", escaped(item)));
            ends(lines.collect(), most_rows, |count| format!("- … {count} more"))
        }
        Block::Table(content) => table(content, most_rows),
        Block::Folded(title, content) => folded(title, &table(content, most_rows)),
        Block::Code { language, text } => fenced(language, text),
        Block::Files(title, files) => {
            let file = |(name, text): &(&str, String)| {
                format!(
                    "`{name}`\n\n{}",
                    fenced(if name.ends_with(".rs") { "rust" } else { "toml" }, text)
                )
            };
            folded(title, &Vec::from_iter(files.iter().map(file)).join("\n\n"))
        }
        Block::Picture(_) => return None,
    })
}

fn folded(title: &str, content: &str) -> String {
    let title = html_escape::encode_text(title).replace(['\r', '\n'], " ");
    format!("<details><summary>{title}</summary>\n\n{content}\n\n</details>")
}

fn fenced(language: &str, text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}", text.trim_end())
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

fn table(table: &Table, most_rows: usize) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let row = |cells: &Vec<String>| line(cells.iter().map(|cell| escaped(cell)).collect());
    let rule = (0..table.header.len())
        .map(|at| if is_numeric(table, at) { "---:" } else { "---" }.to_owned());
    let rows = ends(table.rows.iter().map(row).collect(), most_rows, |count| {
        format!("| … {count} rows |")
    });
    [row(&table.header), line(rule.collect()), rows].join("\n").trim_end().to_owned()
}
