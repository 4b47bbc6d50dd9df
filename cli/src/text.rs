//! Text for a terminal.

/// Text that another process wrote, with nothing in it that a terminal would act on.
pub(crate) fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '\'' | '"' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

/// Indented lines of aligned columns. The cells are [`escaped`].
pub(crate) fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut lines = vec![Vec::from_iter(header.iter().map(|name| name.to_string()))];
    lines.extend(rows.map(|row| row.iter().map(|cell| escaped(cell)).collect()));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
    let align = |line: &Vec<String>| {
        let cells = line.iter().zip(&widths).map(|(cell, &width)| format!("  {cell:width$}"));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    lines.iter().map(align).collect()
}
