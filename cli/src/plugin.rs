//! `kubectl headgate`. kubectl finds a plugin and its completer by their file names, and both are
//! links to this one binary.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use clap::{Arg, Command, ValueHint};

use crate::output;

pub const NAME: &str = "kubectl-headgate";
pub const COMPLETER: &str = "kubectl_complete-headgate";

#[derive(clap::Args)]
pub struct Args {
    /// A folder on PATH, for two links to this program. Default: the program's own
    #[arg(value_hint = ValueHint::DirPath)]
    folder: Option<PathBuf>,
}

pub fn called_as() -> String {
    let path = env::args_os().next().unwrap_or_default();
    Path::new(&path).file_name().unwrap_or_default().to_string_lossy().into()
}

pub fn install(args: &Args) -> anyhow::Result<ExitCode> {
    let program = fs::canonicalize(env::current_exe()?)?;
    let folder = args.folder.as_deref().or(program.parent()).context("name a folder")?;
    for link in [NAME, COMPLETER].map(|name| folder.join(name)) {
        if !fs::canonicalize(&link).is_ok_and(|target| target == program) {
            symlink(&program, &link).with_context(|| format!("cannot make {}", link.display()))?;
        }
        output::print(&[output::printable(&format!(
            "{} -> {}",
            link.display(),
            program.display()
        ))])?;
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let folder = fs::canonicalize(folder)?;
    if !env::split_paths(&path).any(|entry| fs::canonicalize(entry).is_ok_and(|it| it == folder)) {
        output::complain("note", &format!("add {} to PATH, where kubectl looks", folder.display()));
    }
    Ok(ExitCode::SUCCESS)
}

/// Answers kubectl with a candidate a line, then `:4` to offer only those or `:0` to offer files.
pub fn complete(mut command: Command) -> anyhow::Result<ExitCode> {
    command.build();
    let mut words: Vec<String> =
        env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    let start = words.pop().unwrap_or_default();
    let command = (words.iter())
        .fold(&command, |command, word| command.find_subcommand(word).unwrap_or(command));
    let mut lines = candidates(command, words.last().map_or("", String::as_str), &start);
    lines.retain(|candidate| candidate.starts_with(&start));
    lines.push(if lines.is_empty() { ":0" } else { ":4" }.into());
    output::print(&lines)?;
    Ok(ExitCode::SUCCESS)
}

fn candidates(command: &Command, previous: &str, start: &str) -> Vec<String> {
    let long = |flag: &Arg| flag.get_long().map(|name| format!("--{name}"));
    let short = |flag: &Arg| flag.get_short().map(|letter| format!("-{letter}"));
    let values = |arg: &Arg| -> Vec<String> {
        arg.get_possible_values().iter().map(|value| value.get_name().into()).collect()
    };
    let mut flags = command.get_arguments();
    if start.starts_with('-') {
        return flags.filter_map(long).collect();
    }
    let is_previous = |flag| [long(flag), short(flag)].iter().flatten().any(|it| it == previous);
    if let Some(flag) = flags.find(|flag| flag.get_action().takes_values() && is_previous(flag)) {
        return values(flag);
    }
    let names = command.get_subcommands().map(|command| command.get_name().into());
    names.chain(command.get_positionals().flat_map(values)).collect()
}
