use crate::Exit;
use crate::cli::ListArgs;
use crate::views::{print, print_json};
use anyhow::Result;
use burn_repro_scenarios::{Scenario, built_in_names};
use serde_json::json;

pub fn list(args: &ListArgs) -> Result<Exit> {
    let (mut lines, mut objects) = (Vec::new(), Vec::new());
    for name in built_in_names() {
        let scenario = Scenario::load(name)?;
        let (full, quick) = (scenario.settings(false, &[])?, scenario.settings(true, &[])?);
        let variants = scenario.model.variants();
        lines.push(format!("{name}: {}\n  keys     {full}\n  --quick  {quick}", scenario.title));
        lines.extend(
            variants
                .iter()
                .map(|variant| format!("  variant  {:<13} {}", variant.name, variant.about)),
        );
        lines.push(String::new());
        let variants: Vec<&str> = variants.iter().map(|variant| variant.name).collect();
        objects.push(json!({ "name": name, "title": scenario.title, "variants": variants, "keys": full, "quick": quick }));
    }
    if args.json {
        print_json(&objects)
    } else {
        print(lines.join("\n").trim_end())
    }
    Ok(Exit::Measured)
}
