//! `headgate check`: the operator's validation, offline.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    rc::Rc,
};

use anyhow::Context;
use clap::ValueHint;
use console::style;
use headgate_crds::{
    Problem, check_stored_size,
    manifest::{self, Contents, Finding, Manifest},
};
use serde::Serialize;

use crate::{
    input,
    output::{self, Output, counted, printable},
};

/// `kubectl apply` copies an object into an annotation, and annotations may total 256 KiB.
const MAX_APPLIED_BYTES: usize = 255 << 10;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if a policy, consumer or adjustment is invalid, or if there is none.

Examples:
  headgate check policy.yaml
  headgate check -R deploy/
  helm template ./chart | headgate check -"
)]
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
    consumers: u64,
    adjustments: u64,
    problems: Vec<FileProblem>,
    /// What is valid, but unlikely to be what was meant.
    warnings: Vec<FileProblem>,
    /// The valid objects of all files, which may refer to each other.
    #[serde(skip)]
    all: Contents,
    /// The file of each of those consumers and adjustments, by noun and name.
    #[serde(skip)]
    origins: HashMap<(&'static str, String), Rc<str>>,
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
    /// The name of the policy, consumer or adjustment.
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
    report.check_together();
    report.valid = is_all_read && report.problems.is_empty() && !report.is_empty();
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
    fn is_empty(&self) -> bool {
        self.policies.is_empty() && self.consumers + self.adjustments == 0
    }

    fn check(&mut self, file: &str, bytes: &[u8]) {
        self.files += 1;
        let mut contents = manifest::read(bytes);
        let mut findings = std::mem::take(&mut contents.findings);
        for policy in &contents.policies {
            let Manifest { kind, namespace, name, spec } = policy;
            let finding =
                |problem| Finding { line: 0, noun: "policy", name: name.clone(), problem };
            match check_policy(policy) {
                Ok(warnings) => {
                    let warnings = warnings.into_iter().map(finding);
                    self.warnings.extend(warnings.map(|found| FileProblem::new(file, found)));
                    self.policies.push(ValidPolicy {
                        file: file.into(),
                        kind: kind.name(),
                        namespace: namespace.clone(),
                        name: name.clone(),
                        limits: spec.limits.len() as u64,
                    });
                }
                Err(problem) => findings.push(finding(problem)),
            }
        }
        self.problems.extend(findings.into_iter().map(|found| FileProblem::new(file, found)));
        let consumers = contents.consumers.iter().map(|it| ("consumer", it.name.clone()));
        let adjustments = contents.adjustments.iter().map(|it| ("adjustment", it.name.clone()));
        let file = Rc::<str>::from(file);
        self.origins.extend(consumers.chain(adjustments).map(|object| (object, file.clone())));
        self.all.extend(contents);
    }

    /// Checks consumers and adjustments against those of their policies that were given.
    fn check_together(&mut self) {
        let Self { all, origins, .. } = self;
        let located = |found: Finding| {
            let file = origins.get(&(found.noun, found.name.clone())).map_or("", |file| file);
            FileProblem::new(file, found)
        };
        let resolved = all.policies.iter().flat_map(|policy| input::adjustments(all, policy));
        let unfit: Vec<_> = resolved.filter_map(Result::err).map(located).collect();
        let mut owners = HashMap::new();
        for consumer in &all.consumers {
            let (namespace, name) = (consumer.namespace.as_deref(), &consumer.name);
            let policies = all.policies.iter().filter(|policy| policy.reaches(namespace));
            let specs = policies.map(|policy| &policy.spec);
            let mut problems = headgate_rules::unused_amounts(&consumer.content.profile, specs);
            for (at, hash) in consumer.content.key_hashes.iter().enumerate() {
                let owner = *owners.entry((namespace, hash)).or_insert(name);
                let (field, message) = (
                    format_args!("spec.keySha256[{at}]"),
                    format_args!("is also a key of {owner}; keep one"),
                );
                problems.extend((owner != name).then(|| Problem::new(field, message)));
            }
            let finding =
                |problem| Finding { line: 0, noun: "consumer", name: name.clone(), problem };
            self.warnings.extend(problems.into_iter().map(finding).map(located));
        }
        self.consumers = all.consumers.len() as u64;
        self.adjustments = all.adjustments.len().saturating_sub(unfit.len()) as u64;
        self.problems.extend(unfit);
    }

    fn lines(&self) -> Vec<String> {
        let valid = self.policies.iter().map(|ValidPolicy { file, kind, name, limits, .. }| {
            let (verdict, limits) = (style("is valid").green(), counted(*limits, "limit"));
            format!("{}: {kind} {name} {verdict} ({limits})", printable(file))
        });
        let others = [(self.consumers, "consumer"), (self.adjustments, "adjustment")];
        let others = others.into_iter().filter(|(count, _)| *count > 0).map(|(count, noun)| {
            let verdict = style(if count == 1 { "is valid" } else { "are valid" }).green();
            format!("{} {verdict}", counted(count, noun))
        });
        let warnings = self.warnings.iter().map(|warning| {
            let place = style(format!("{}: warning:", printable(&warning.file))).yellow().bold();
            format!("{place} {}", printable(&warning.text))
        });
        let problems = self.problems.iter().map(|problem| {
            let line = problem.line.map(|line| format!(":{line}")).unwrap_or_default();
            let place = style(format!("{}{line}:", printable(&problem.file))).red().bold();
            format!("{place} {}", printable(&problem.text))
        });
        let files = counted(self.files, "file");
        let summary = match (self.problems.len(), self.is_empty()) {
            (0, true) => Some(format!(
                "no RateLimitPolicy or ClusterRateLimitPolicy in {files}; check kind and apiVersion, and use -R for nested folders"
            )),
            (0, _) => None,
            (problems, _) => Some(format!("{} in {files}", counted(problems as u64, "problem"))),
        };
        valid.chain(others).chain(warnings).chain(problems).chain(summary).collect()
    }
}

/// What validation leaves out: whether the policy compiles and can be stored. Gives its warnings.
fn check_policy(policy: &Manifest) -> Result<Vec<Problem>, Problem> {
    input::compile(policy).map_err(|error| Problem::new("spec", error))?;
    let bytes = serde_json::to_vec(&policy.spec).map_or(0, |json| json.len());
    check_stored_size(bytes)?;
    let mut warnings = headgate_rules::ineffective_settings(&policy.spec);
    if bytes > MAX_APPLIED_BYTES {
        let fix = "use --server-side, or move consumers and their amounts to RateLimitConsumers";
        let message =
            format_args!("is {bytes} bytes as JSON, too large for `kubectl apply`; {fix}");
        warnings.push(Problem::new("spec", message));
    }
    Ok(warnings)
}

impl FileProblem {
    fn new(file: &str, finding: Finding) -> Self {
        Self {
            text: finding.to_string(),
            file: file.into(),
            line: Some(finding.line).filter(|line| *line > 0),
            policy: Some(finding.name).filter(|name| !name.is_empty()),
            field: finding.problem.field,
            message: finding.problem.message,
        }
    }
}
