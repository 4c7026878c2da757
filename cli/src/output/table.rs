//! Columns, as kubectl prints them.

use console::{Alignment, Style, measure_text_width, pad_str};

use super::printable;

/// Text that is safe to print.
pub struct Cell(String);

impl Cell {
    pub fn styled(text: impl AsRef<str>, style: &Style) -> Self {
        Self(style.apply_to(printable(text.as_ref())).to_string())
    }

    /// Puts two cells' text in one.
    pub fn and(self, next: Self) -> Self {
        Self(self.0 + &next.0)
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self(printable(text.as_ref()))
    }
}

pub struct Table<const COLUMNS: usize> {
    alignments: [Alignment; COLUMNS],
    rows: Vec<[Cell; COLUMNS]>,
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    /// A heading that starts with `>` is over numbers, which align to the right.
    pub fn new(headings: [&str; COLUMNS]) -> Self {
        let align = |text: &str| match text.starts_with('>') {
            true => Alignment::Right,
            false => Alignment::Left,
        };
        let heading = |text: &str| Cell::styled(text.trim_start_matches('>'), &Style::new().dim());
        Self { alignments: headings.map(align), rows: vec![headings.map(heading)] }
    }

    pub fn row(&mut self, cells: [Cell; COLUMNS]) {
        self.rows.push(cells);
    }

    /// With a blank line after it, or nothing at all if it has no rows.
    pub fn section(&self) -> Vec<String> {
        if self.rows.len() > 1 { [self.lines(), vec![String::new()]].concat() } else { Vec::new() }
    }

    pub fn lines(&self) -> Vec<String> {
        let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
            self.rows.iter().map(|row| measure_text_width(&row[column].0)).max().unwrap_or(0)
        });
        let line = |row: &[Cell; COLUMNS]| {
            let cells = (0..COLUMNS)
                .map(|at| pad_str(&row[at].0, widths[at], self.alignments[at], None).into_owned());
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        self.rows.iter().map(line).collect()
    }
}
