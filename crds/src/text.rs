//! Text from outside, made safe for a status, a log or a terminal.

/// Whether it is a control character, or one that breaks or reorders a line.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes such characters as escapes.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if is_unprintable(c) { c.escape_default().collect() } else { vec![c] };
    text.chars().flat_map(escape).collect()
}

/// The same, cut to `max_chars`.
pub fn printable_within(text: &str, max_chars: usize) -> String {
    let start: String = text.chars().take(max_chars).collect();
    printable(&start).chars().take(max_chars).collect()
}
