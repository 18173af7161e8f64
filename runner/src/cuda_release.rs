//! CUDA's releases, numbered as the driver and cudarc number them: 12060 is 12.6.

/// Those that cudarc's build script accepts. It panics on any other.
const KNOWN: [u32; 19] = [
    11040, 11050, 11060, 11070, 11080, 12000, 12010, 12020, 12030, 12040, 12050, 12060, 12080,
    12090, 13000, 13010, 13020, 13030, 13040,
];

/// The newest that cudarc knows and that is no newer than `release`.
pub fn buildable(release: u32) -> Option<u32> {
    KNOWN.into_iter().rfind(|known| *known <= release)
}

pub fn parse(name: &str) -> Option<u32> {
    let (major, minor) = name.split_once('.')?;
    Some(u32::from(major.parse::<u16>().ok()?) * 1000 + u32::from(minor.parse::<u8>().ok()?) * 10)
}

#[test]
fn the_advice_is_always_a_release_that_builds() {
    let advice =
        ["11.2", "12.4", "12.7", "13.9", "14.0"].map(|name| buildable(parse(name).unwrap()));
    assert_eq!(advice, [None, Some(12040), Some(12060), Some(13040), Some(13040)]);
}
