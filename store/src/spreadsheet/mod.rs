//! Reads text and tables as editors and spreadsheets save them.

mod cells;
mod table;

pub(crate) use cells::protect;
pub(crate) use table::rows;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

/// A file's text, in whichever encoding it was saved.
pub fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    // Not as the last bytes: a killed writer may have left half a character.
    detector.feed(bytes, false);
    detector.guess(None, Utf8Detection::Allow).decode(bytes).0
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_is_the_same_in_each_encoding() {
        let text = "note\ngrößer, café\n";
        let utf16 = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes);
        for bytes in
            [text.into(), utf16.collect(), encoding_rs::WINDOWS_1252.encode(text).0.to_vec()]
        {
            assert_eq!(super::decode(&bytes), text);
        }
    }
}
