//! What `burn.toml`, `cubecl.toml` and environment variables have changed.

use crate::privacy::scrub;
use serde::Serialize;
use serde_json::Value;

/// The settings in force that differ from the defaults.
#[cfg_attr(not(feature = "cubecl"), expect(unused_variables))]
pub(crate) fn changed(on_gpu: bool) -> String {
    let mut entries = Vec::new();
    compare("burn", &*burn::runtime_config(), &mut entries);
    #[cfg(feature = "cubecl")]
    if on_gpu {
        use burn::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
        compare("cubecl", &*CubeClRuntimeConfig::get(), &mut entries);
    }
    let tunings = ["MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"].into_iter();
    entries
        .extend(tunings.filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?))));
    scrub(&entries.join(" "))
}

fn compare<C: Serialize + Default>(name: &str, config: &C, entries: &mut Vec<String>) {
    let [found, default] =
        [config, &C::default()].map(|config| serde_json::to_value(config).unwrap_or_default());
    differences(name, &found, &default, entries);
}

fn differences(path: &str, found: &Value, default: &Value, entries: &mut Vec<String>) {
    match found {
        _ if found == default => {}
        Value::Object(fields) => {
            for (key, value) in fields {
                differences(&format!("{path}.{key}"), value, &default[key], entries);
            }
        }
        _ => entries.push(format!("{path}={found}")),
    }
}
