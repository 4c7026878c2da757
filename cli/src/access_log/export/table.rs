//! CSV with a header, separated by commas, semicolons or tabs.

use std::io;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::Framer;
use crate::access_log::{
    Fields, MAX_LINE_BYTES, Parser, Reason, Values,
    fields::{Target, plain},
    slot, value,
};

/// Stands between the cells of a rewritten row, and never in one.
pub const CELL_SEPARATOR: char = '\u{1f}';
const SEPARATOR: u8 = CELL_SEPARATOR as u8;
const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many lines, such as a title, may stand above the header.
const MAX_TITLE_LINES: usize = 20;

pub struct Columns {
    /// What each is wanted for, if anything.
    targets: Vec<Option<Target>>,
    /// Tools separate cells with semicolons where the comma is the decimal mark, and there a dot
    /// may separate thousands.
    pub(in crate::access_log) may_group_by_dots: bool,
}

impl Columns {
    pub(in crate::access_log) fn read<'a>(
        &self,
        row: &'a str,
        values: &mut Values<'a>,
    ) -> Result<(), Reason> {
        let mut cells = row.split(CELL_SEPARATOR);
        for target in &self.targets {
            let cell = cells.next().ok_or(Reason::RaggedRow)?;
            target.inspect(|target| values.offer(*target, cell.trim().into()));
        }
        // If a row has an extra cell, any of its other cells may be under the wrong column.
        if cells.any(|cell| !cell.is_empty()) {
            return Err(Reason::RaggedRow);
        }
        // A spreadsheet's dates count days, so they have five digits.
        let is_date = |time: &str| time.parse().is_ok_and(|days: f64| (3e4..1e5).contains(&days));
        match values.get(slot::TIME).is_some_and(|time| value::is_rounded(time) || is_date(time)) {
            true => Err(Reason::SpreadsheetTime),
            false => Ok(()),
        }
    }
}

/// The header is the first line that names two known fields or a message, unless a line of a log
/// comes first.
pub fn find_header(start: &[u8], fields: &Fields) -> Option<(Rows, Columns)> {
    let (text, mut parser) = (String::from_utf8_lossy(start), Parser::new(fields));
    let lines = text.split(['\r', '\n']).filter(|line| !line.is_empty());
    let mut above_the_log = lines.take(MAX_TITLE_LINES).take_while(|line| {
        !line.starts_with('{') && parser.parse(line, &mut Values::new(fields)).is_err()
    });
    above_the_log.find_map(|line| {
        let headers = DELIMITERS.into_iter().filter_map(|delimiter| {
            let mut header = Vec::new();
            Rows::new(delimiter, None).push(format!("{line}\n").as_bytes(), &mut header).ok()?;
            header.pop();
            let names = str::from_utf8(&header).ok()?.split(CELL_SEPARATOR).map(plain);
            let mut names: Vec<_> = names.collect();
            while names.pop_if(|name| name.is_empty()).is_some() {}
            // Datadog puts an `@` before the name of an attribute.
            let find =
                |name: &String| fields.find(name).or(fields.find(name.trim_start_matches('@')));
            let targets: Vec<_> = names.iter().map(find).collect();
            let known = targets.iter().flatten().count();
            let has_message = targets.iter().flatten().any(|target| target.slot == slot::MESSAGE);
            let columns = Columns { targets, may_group_by_dots: delimiter == b';' };
            (known >= 2 || has_message).then_some((known, delimiter, header, columns))
        });
        // `max_by_key` takes the last of equal maxima, so reverse the order to prefer the comma.
        let (_, delimiter, header, columns) = headers.rev().max_by_key(|it| it.0)?;
        Some((Rows::new(delimiter, Some(header)), columns))
    })
}

/// Writes each row's cells unquoted. The header, what is above it and empty rows become blank lines.
pub struct Rows {
    reader: Reader,
    header: Option<Vec<u8>>,
    is_above_header: bool,
    row: Vec<u8>,
    /// Line ends within the cells of that row.
    inner_lines: u64,
    lines_written: u64,
}

impl Rows {
    fn new(delimiter: u8, header: Option<Vec<u8>>) -> Self {
        Self {
            reader: ReaderBuilder::new().delimiter(delimiter).build(),
            is_above_header: header.is_some(),
            header,
            row: Vec::new(),
            inner_lines: 0,
            lines_written: 0,
        }
    }

    /// Adds blank lines until the next one written is number `line`.
    fn move_to(&mut self, line: u64, output: &mut Vec<u8>) {
        let blanks = line.saturating_sub(self.lines_written + 1);
        output.resize(output.len() + blanks as usize, b'\n');
        self.lines_written += blanks;
    }

    fn end_row(&mut self, output: &mut Vec<u8>) {
        // Exports that were joined repeat their header.
        let is_header = self.header.as_ref() == Some(&self.row);
        let is_empty = self.row.iter().all(|byte| matches!(*byte, SEPARATOR | b' '));
        if !(is_header || is_empty || self.is_above_header) {
            output.extend(&self.row);
        }
        output.push(b'\n');
        self.is_above_header &= !is_header;
        self.row.clear();
        (self.inner_lines, self.lines_written) = (0, self.lines_written + 1);
    }

    fn unclosed(&self, or_else: &str) -> io::Error {
        io::Error::other(format!(
            "line {}: a quote is never closed{or_else}",
            self.lines_written + 1
        ))
    }
}

impl Framer for Rows {
    fn push(&mut self, mut input: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        let mut cell = [0; 4096];
        while !input.is_empty() {
            let (result, read, written) = self.reader.read_field(input, &mut cell);
            let ends_row = result == ReadFieldResult::Field { record_end: true };
            let ends_line = ends_row && input[..read].ends_with(b"\n");
            input = &input[read..];
            for byte in &mut cell[..written] {
                self.inner_lines += u64::from(*byte == b'\n');
                *byte = if matches!(*byte, b'\r' | b'\n' | SEPARATOR) { b' ' } else { *byte };
            }
            self.row.extend(&cell[..written]);
            self.move_to(self.reader.line() - self.inner_lines - u64::from(ends_line), output);
            match result {
                _ if self.row.len() > MAX_LINE_BYTES => {
                    return Err(self.unclosed(", or the row is over 1 MiB long"));
                }
                _ if ends_row => self.end_row(output),
                ReadFieldResult::Field { .. } => self.row.push(SEPARATOR),
                _ => {}
            }
        }
        Ok(())
    }

    fn finish(mut self, output: &mut Vec<u8>) -> io::Result<()> {
        // This ends the last row, unless the file ends inside quotes.
        self.push(b"\n", output)?;
        match self.inner_lines {
            0 => Ok(()),
            // The file was cut off. Add an extra cell, so that the parser reports the last row.
            1 => {
                let cells = self.header.iter().flatten().filter(|byte| **byte == SEPARATOR).count();
                self.row.extend(std::iter::repeat_n(SEPARATOR, cells + 1).chain(*b"?"));
                self.end_row(output);
                Ok(())
            }
            _ => Err(self.unclosed("")),
        }
    }
}
