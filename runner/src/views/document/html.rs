use super::{Block, Document, is_numeric};
use burn_repro_model::Table;
use html_escape::encode_text as escaped;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>burn-repro report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-bottom: 1px solid #d0d7de; margin-top: 2.5rem }
table { border-collapse: collapse; display: block; overflow-x: auto; margin: 1rem 0 }
th, td { border-bottom: 1px solid #d0d7de; padding: .25rem .7rem; text-align: left }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
pre { background: #f6f8fa; padding: .8rem; white-space: pre-wrap }
code { background: #f6f8fa; padding: .1rem .25rem; font-size: 90% }
svg { max-width: 100%; height: auto; display: block; margin: 1rem 0 }
</style>
<body>
"#;

/// Longer code is folded.
const MOST_OPEN_LINES: usize = 12;

/// Escaped, with what stands between two backticks as code.
fn prose(text: &str) -> String {
    let (pieces, mut html) = (Vec::from_iter(text.split('`').map(escaped)), String::new());
    for (at, piece) in pieces.iter().enumerate() {
        html += &match at % 2 {
            0 => piece.to_string(),
            _ if at + 1 == pieces.len() => format!("`{piece}"),
            _ => format!("<code>{piece}</code>"),
        };
    }
    html
}

impl Document {
    /// How every page starts, up to and with its title.
    pub fn html_opening() -> &'static str {
        HEAD.split_inclusive("</title>").next().unwrap_or(HEAD)
    }

    pub fn to_html(&self) -> String {
        let render = |block: &Block| match block {
            Block::Heading(text) => format!("<h2>{}</h2>", escaped(text)),
            Block::Subheading(text) => format!("<h3>{}</h3>", escaped(text)),
            Block::Paragraph(text) => format!("<p>{}</p>", prose(text)),
            Block::List(items) => format!(
                "<ul>{}</ul>",
                items.iter().map(|item| format!("<li>{}</li>", prose(item))).collect::<String>()
            ),
            Block::Table(content) => table(content),
            Block::Folded(title, content) => format!(
                "<details><summary>{}</summary>{}</details>",
                escaped(title),
                table(content)
            ),
            Block::Code { text, .. } if text.lines().count() > MOST_OPEN_LINES => {
                format!(
                    "<details><summary>{} lines</summary><pre>{}</pre></details>",
                    text.lines().count(),
                    escaped(text)
                )
            }
            Block::Code { text, .. } => format!("<pre>{}</pre>", escaped(text)),
            Block::Files(title, files) => {
                let files = files
                    .iter()
                    .map(|(name, text)| format!("<p>{name}</p><pre>{}</pre>", escaped(text)));
                format!(
                    "<details><summary>{}</summary>{}</details>",
                    escaped(title),
                    String::from_iter(files)
                )
            }
            Block::Picture(svg) => svg.clone(),
        };
        format!(
            "{HEAD}{}\n</body>\n</html>\n",
            self.0.iter().map(render).collect::<Vec<_>>().join("\n")
        )
    }
}

fn table(table: &Table) -> String {
    let classes: Vec<&str> = (0..table.header.len())
        .map(|at| if is_numeric(table, at) { r#" class="figure""# } else { "" })
        .collect();
    let row = |tag: &str, cells: &[String]| {
        let cells = cells
            .iter()
            .zip(&classes)
            .map(|(cell, class)| format!("<{tag}{class}>{}</{tag}>", escaped(cell)));
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    };
    format!(
        "<table>{}{}</table>",
        row("th", &table.header),
        table.rows.iter().map(|cells| row("td", cells)).collect::<String>()
    )
}
