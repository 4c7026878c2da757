//! `headgate check`: the operator's validation, offline.

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use clap::ValueHint;
use console::style;
use headgate_crds::{
    Problem,
    manifest::{self, Finding, Manifest},
};
use serde::Serialize;

use crate::{
    input,
    output::{self, Output, counted, printable},
};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if a policy is invalid, or if there is none.

Examples:
  headgate check policy.yaml
  headgate check -R deploy/
  helm template ./chart | headgate check -")]
pub struct Args {
    /// YAML or JSON files, or folders of them; - is standard input
    #[arg(value_name = "FILE", value_hint = ValueHint::AnyPath, required_unless_present = "filename")]
    files: Vec<PathBuf>,
    /// The same as FILE
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::AnyPath)]
    filename: Vec<PathBuf>,
    /// Also read the folders inside a folder
    #[arg(short = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
struct Report {
    valid: bool,
    files: u64,
    /// The valid ones.
    policies: Vec<ValidPolicy>,
    problems: Vec<FileProblem>,
}

#[derive(Serialize)]
struct ValidPolicy {
    file: String,
    kind: &'static str,
    namespace: Option<String>,
    name: String,
    limits: u64,
}

#[derive(Serialize)]
struct FileProblem {
    file: String,
    line: Option<u64>,
    policy: Option<String>,
    field: String,
    message: String,
    #[serde(skip)]
    text: String,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut files = Vec::new();
    for path in args.files.iter().chain(&args.filename) {
        list(path, args.recursive, &mut files)?;
    }
    let mut report = Report::default();
    let mut is_all_read = true;
    for path in &files {
        match input::read(path) {
            Ok(bytes) => report.check(&input::name(path), &bytes),
            Err(error) => {
                output::complain("error", &format!("{error:#}"));
                is_all_read = false;
            }
        }
    }
    report.valid = is_all_read && report.problems.is_empty() && !report.policies.is_empty();
    if report.files > 0 || is_all_read || !args.output.is_text() {
        args.output.print(&report, Report::lines)?;
    }
    Ok(if is_all_read { crate::answer(report.valid) } else { ExitCode::from(2) })
}

/// Takes from a folder the files that `kubectl apply` would. Links to folders are not followed.
fn list(path: &Path, is_recursive: bool, files: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    if !path.is_dir() {
        files.push(path.into());
        return Ok(());
    }
    let mut entries: Vec<_> = fs::read_dir(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", path.display()))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        if entry.file_type()?.is_dir() {
            if is_recursive {
                list(&path, true, files)?;
            }
        } else if ["yaml", "yml", "json"].iter().any(|known| extension == *known) {
            files.push(path);
        }
    }
    Ok(())
}

impl Report {
    fn check(&mut self, file: &str, bytes: &[u8]) {
        self.files += 1;
        let mut contents = manifest::read(bytes);
        for policy in contents.policies {
            let compiled = input::compile(&policy);
            let Manifest { kind, namespace, name, spec } = policy;
            match compiled {
                Ok(_) => self.policies.push(ValidPolicy {
                    file: file.into(),
                    kind: kind.name(),
                    namespace,
                    name,
                    limits: spec.limits.len() as u64,
                }),
                Err(error) => contents.findings.push(Finding {
                    line: 0,
                    policy: name,
                    problem: Problem::new("spec", error),
                }),
            }
        }
        self.problems.extend(contents.findings.into_iter().map(|finding| FileProblem {
            text: finding.to_string(),
            file: file.into(),
            line: Some(finding.line).filter(|line| *line > 0),
            policy: Some(finding.policy).filter(|name| !name.is_empty()),
            field: finding.problem.field,
            message: finding.problem.message,
        }));
    }

    fn lines(&self) -> Vec<String> {
        let valid = self.policies.iter().map(|ValidPolicy { file, kind, name, limits, .. }| {
            let (verdict, limits) = (style("is valid").green(), counted(*limits, "limit"));
            format!("{}: {kind} {name} {verdict} ({limits})", printable(file))
        });
        let problems = self.problems.iter().map(|problem| {
            let line = problem.line.map(|line| format!(":{line}")).unwrap_or_default();
            let place = style(format!("{}{line}:", printable(&problem.file))).red().bold();
            format!("{place} {}", printable(&problem.text))
        });
        let files = counted(self.files, "file");
        let summary = match (self.problems.len(), self.policies.len()) {
            (0, 0) => Some(format!(
                "no RateLimitPolicy or ClusterRateLimitPolicy in {files}; check kind and apiVersion, and use -R for nested folders"
            )),
            (0, _) => None,
            (problems, _) => Some(format!("{} in {files}", counted(problems as u64, "problem"))),
        };
        valid.chain(problems).chain(summary).collect()
    }
}
