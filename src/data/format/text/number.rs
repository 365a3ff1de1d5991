/// The finite decimal number that `text` starts with, correctly rounded, and its length.
#[inline(always)]
pub(in crate::data::format) fn leading_number(text: &[u8]) -> Option<(f32, usize)> {
    // Short integers, such as pixels and counts, are most of many files.
    if let Some(head) = text.first_chunk::<4>() {
        let digits = u32::from_le_bytes(*head) ^ 0x3030_3030;
        let len = ((digits.wrapping_add(0x7676_7676) | digits) & 0x8080_8080).trailing_zeros()
            as usize
            / 8;
        if (1..4).contains(&len) && !matches!(head[len], b'.' | b'e' | b'E') {
            let [_, hundreds, tens, ones] = (digits << (32 - 8 * len)).to_le_bytes().map(i32::from);
            return Some(((hundreds * 100 + tens * 10 + ones) as f32, len));
        }
    }
    fast_float2::parse_partial(text).ok().filter(|(value, _): &(f32, _)| value.is_finite())
}

/// The finite decimal number that is all of `text`.
pub(in crate::data::format) fn number(text: &[u8]) -> Option<f64> {
    fast_float2::parse(text).ok().filter(|value: &f64| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortcut_for_integers_agrees_with_the_standard_library() {
        for integer in 0..1200 {
            for (more, after) in [
                ("", ""),
                ("", "    "),
                ("", ":1 2"),
                ("", ",9,9"),
                ("", "/é"),
                (".5", " 1"),
                ("e2", " 1"),
            ] {
                let number = format!("{integer}{more}");
                let found = leading_number(format!("{number}{after}").as_bytes());
                assert_eq!(found, Some((number.parse().unwrap(), number.len())));
            }
        }
    }
}
