//! What a step asks of the card.

use crate::common::Sandbox;
use crate::on_stand_in;

/// The launches of the third step, and the blocking reads of the whole run.
fn counts(scenario: &str, variant: &str) -> [u64; 2] {
    let sandbox = Sandbox::new();
    let log = sandbox.path("work.log");
    let args = format!("run {scenario} --backend cuda --variant {variant} --steps 3");
    on_stand_in(&sandbox, &[("COMPILE", "0"), ("LOG", log.to_str().unwrap())], &[], &args).exits(0);
    let phases = sandbox.records().remove(0).phases.into_iter().filter(|phase| phase.step == 3);
    let reads =
        std::fs::read_to_string(log).unwrap().lines().filter(|line| *line == "read").count();
    [phases.filter_map(|phase| phase.launches).sum(), reads as u64]
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning these nets takes minutes")]
fn lean_launches_less_than_stock_and_reads_no_more() {
    for scenario in ["c3d-512", "llama-135m --set depth=3"] {
        let [stock, lean] = ["stock", "lean"].map(|variant| counts(scenario, variant));
        assert!(
            0 < lean[0] && lean[0] < stock[0] && (1..=stock[1]).contains(&lean[1]),
            "{scenario}: {lean:?} and {stock:?}"
        );
    }
}
