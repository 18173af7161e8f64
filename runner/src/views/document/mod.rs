//! Output as plain blocks, which each format renders and escapes in its own way.

mod html;
mod markdown;
mod terminal;

use burn_repro_model::Table;

enum Block {
    Heading(String),
    Subheading(String),
    Paragraph(String),
    List(Vec<String>),
    Table(Table),
    Code {
        language: &'static str,
        text: String,
    },
    /// Detail that is shown on request, under its title.
    Folded(String, Table),
    /// Files by their names, shown on request.
    Files(String, Vec<(&'static str, String)>),
    /// SVG, for the HTML page only.
    Picture(String),
}

#[derive(Default)]
pub struct Document(Vec<Block>);

impl Document {
    pub fn heading(&mut self, text: impl Into<String>) {
        self.0.push(Block::Heading(text.into()));
    }

    pub fn subheading(&mut self, text: impl Into<String>) {
        self.0.push(Block::Subheading(text.into()));
    }

    pub fn paragraph(&mut self, text: impl Into<String>) {
        self.0.push(Block::Paragraph(text.into()));
    }

    pub fn list(&mut self, items: Vec<String>) {
        self.0.extend((!items.is_empty()).then_some(Block::List(items)));
    }

    pub fn table(&mut self, table: Table) {
        self.0.push(Block::Table(without_unknown_columns(table)));
    }

    pub fn folded(&mut self, title: String, table: Table) {
        self.0.push(Block::Folded(title, without_unknown_columns(table)));
    }

    pub fn files(&mut self, title: String, files: Vec<(&'static str, String)>) {
        self.0.push(Block::Files(title, files));
    }

    pub fn code(&mut self, language: &'static str, text: impl Into<String>) {
        self.0.push(Block::Code { language, text: text.into() });
    }

    pub fn picture(&mut self, svg: Option<String>) {
        self.0.extend(svg.map(Block::Picture));
    }
}

fn is_unknown(cell: &str) -> bool {
    cell.is_empty() || cell == "–"
}

fn without_unknown_columns(mut table: Table) -> Table {
    for column in (1..table.header.len()).rev() {
        if table.rows.iter().all(|row| is_unknown(&row[column])) {
            table.header.remove(column);
            table.rows.iter_mut().for_each(|row| drop(row.remove(column)));
        }
    }
    table
}

/// Columns of figures are aligned to the right.
fn is_numeric(table: &Table, column: usize) -> bool {
    let is_figure = |cell: &str| {
        // A described net's layers are called `7:conv2d`.
        let is_layer = cell.contains(':');
        is_unknown(cell)
            || (cell.starts_with(|c: char| c.is_ascii_digit() || "≈-".contains(c)) && !is_layer)
    };
    2 * table.rows.iter().filter(|row| is_figure(&row[column])).count() > table.rows.len()
}
