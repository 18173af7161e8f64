//! Single cells, on their way to a spreadsheet and back.

use crate::error::CellFault;

/// First characters that make a spreadsheet compute a cell, and the apostrophe that prevents it.
const FORMULA: [char; 7] = ['=', '+', '-', '@', '\t', '\r', '\''];

/// Keeps text from being computed. [`unprotect`] undoes it.
pub fn protect(cell: &str) -> String {
    let is_negative_number = cell.starts_with('-') && cell.parse::<f64>().is_ok();
    if cell.starts_with(FORMULA) && !is_negative_number { format!("'{cell}") } else { cell.into() }
}

pub(super) fn unprotect(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| rest.starts_with(FORMULA)).unwrap_or(cell)
}

/// Characters that only ever separate thousands.
const SPACERS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];

/// Whether `text` is digits in groups of three, like `1,234,567`.
fn is_grouped(text: &str, separator: char) -> bool {
    let mut groups = text.trim_start_matches('-').split(separator);
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let leads = |group: &str| (1..=3).contains(&group.len()) && !group.starts_with('0');
    text.contains(separator)
        && groups.next().is_some_and(|group| leads(group) && is_digits(group))
        && groups.all(|group| group.len() == 3 && is_digits(group))
}

/// A count, with any thousands separators or zero decimals removed.
pub(super) fn whole_number(cell: &str) -> Result<u64, CellFault> {
    if let Ok(number) = cell.parse() {
        return Ok(number);
    }
    let text = cell.replace(SPACERS, "");
    if text.contains(['e', 'E']) && text.replace(',', ".").parse::<f64>().is_ok() {
        return Err(CellFault::Rounded);
    }
    let ungroup = |text: &str| match [',', '.'].into_iter().find(|&mark| is_grouped(text, mark)) {
        Some(mark) => text.replace(mark, "").parse().ok(),
        None => text.parse().ok(),
    };
    let without_zero_decimals = || {
        let (whole, decimals) = text.rsplit_once([',', '.'])?;
        decimals.bytes().all(|digit| digit == b'0').then(|| ungroup(whole))?
    };
    ungroup(&text).or_else(without_zero_decimals).ok_or(CellFault::NotWhole)
}

/// The decimal mark that this cell uses, if it leaves no doubt.
pub(super) fn decimal_mark(cell: &str) -> Option<char> {
    let mark = cell.chars().rfind(|c| [',', '.'].contains(c))?;
    (!is_grouped(cell, mark)).then_some(mark)
}

/// A number in a file whose decimal mark is `mark`.
pub(super) fn decimal(cell: &str, mark: char) -> Result<f64, CellFault> {
    if mark == '.'
        && let Ok(number) = cell.parse()
    {
        return Ok(number);
    }
    let text = cell.replace(SPACERS, "");
    let own_mark = decimal_mark(&text);
    let other = if own_mark.unwrap_or(mark) == '.' { ',' } else { '.' };
    if own_mark.is_none() && text.matches(other).count() == 1 {
        return Err(CellFault::Ambiguous { mark });
    }
    text.replace(other, "").replace(',', ".").parse().map_err(|_| CellFault::NotANumber)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_read_the_same_however_they_are_grouped() {
        for cell in ["1234567", "1,234,567", "1.234.567", "1 234 567", "1234567.0", "1.234.567,00"]
        {
            assert_eq!(whole_number(cell), Ok(1_234_567), "{cell}");
        }
        assert_eq!(whole_number("1,4E+10"), Err(CellFault::Rounded));
        assert!(whole_number("12.5").is_err());
        assert!(whole_number("-3").is_err());
    }

    #[test]
    fn an_ambiguous_decimal_is_not_guessed() {
        assert_eq!(decimal("1,234", ','), Ok(1.234));
        assert_eq!(decimal("1.234,5", ','), Ok(1234.5));
        assert_eq!(decimal("1,234.5", '.'), Ok(1234.5));
        assert!(decimal("1.234", ',').is_err());
        assert!(decimal("1,234", '.').is_err());
    }
}
