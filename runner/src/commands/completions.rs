use crate::Exit;
use crate::cli::Cli;
use crate::views::print;
use clap::CommandFactory;

pub fn completions(shell: clap_complete::Shell) -> Exit {
    // The generator would offer the hidden commands too.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("burn-repro").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "burn-repro", &mut script);
    print(String::from_utf8_lossy(&script).trim_end());
    Exit::Measured
}
