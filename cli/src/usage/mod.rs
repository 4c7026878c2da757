//! `headgate usage`: what each key has used, from the operator's ledger.

mod columns;
mod printer;

use std::{
    io::{self, BufWriter, Write},
    process::{ExitCode, Stdio},
};

use anyhow::{Context, bail, ensure};
use headgate_crds::API_VERSION;
use headgate_ledger::query::{self, Answer, Period, Query, TICKET_KIND};
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use self::printer::{Format, Printer};
use crate::{
    kubectl::{self, Kubectl, Object},
    output,
};

#[derive(clap::Args)]
#[command(
    after_help = "The ledger has every limit of an hour or more, and is up to 6 s behind. The command \
needs permission to create ratelimitusagerequests in the policy's namespace, which for a cluster \
policy is the operator's.

Examples:
  headgate usage api -n shop
  headgate usage llm --period 2027-01 --by model -o csv > january.csv
  headgate usage api --limit monthly --key-stdin < api-key.txt"
)]
pub struct Args {
    policy: String,
    /// Only this limit
    #[arg(long)]
    limit: Option<String>,
    /// The periods that overlap a year, a month or a day, such as 2027-01; or all
    #[arg(long, default_value = "current")]
    period: Period,
    /// Only this key. Repeat it for a key of several parts
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true, group = "one_key")]
    key: Vec<String>,
    /// Read the key from standard input, one part per line; on a terminal, without echo
    #[arg(long, group = "one_key")]
    key_stdin: bool,
    /// Only the key with this fingerprint
    #[arg(long, value_name = "HEX", value_parser = fingerprint, group = "one_key")]
    fingerprint: Option<u64>,
    /// Give a row for each of a key's models
    #[arg(long, value_enum)]
    by: Option<By>,
    /// Output format
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    kubectl: Kubectl,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    Model,
}

/// The API server fills this in, from a default that the chart gives.
#[derive(Deserialize)]
struct Ticket {
    /// The API server's path to the operator.
    operator: String,
}

fn fingerprint(text: &str) -> Result<u64, &'static str> {
    headgate_rules::parse_key(text).map(|key| key.0).ok_or("give all 16 hexadecimal digits")
}

impl Args {
    /// May wait for the user to type.
    pub fn query(&self) -> anyhow::Result<Query> {
        let key = crate::key::given(&self.key, self.key_stdin)?;
        Ok(Query {
            namespace: String::new(),
            token: query::new_token(),
            policy: self.policy.clone(),
            limit: self.limit.clone(),
            period: self.period,
            key,
            fingerprint: self.fingerprint,
            by_model: self.by.is_some(),
        })
    }
}

pub async fn run(args: &Args, query: Query) -> anyhow::Result<ExitCode> {
    let ticket = create_ticket(&args.kubectl, &query.token).await?;
    let query = Query { namespace: ticket.metadata.namespace, ..query };
    let url = format!("--raw={}{}", ticket.spec.operator, query::PATH);
    // A secret key goes in the body, where no log and no list of processes has it.
    let mut command = args.kubectl.command("create");
    let child = command.args([&url, "--filename=-"]).stdin(Stdio::piped()).spawn();
    let mut child = child.context(kubectl::NOT_RUN)?;
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), mut stderr) = pipes.context(kubectl::NOT_RUN)?;
    // If this fails kubectl has ended, and says why.
    let _ = stdin.write_all(&serde_json::to_vec(&query)?).await;
    drop(stdin);
    let complaint = tokio::spawn(async move {
        let mut text = Vec::new();
        stderr.read_to_end(&mut text).await.map(|_| text)
    });

    let mut printer = Printer::new(args.output, query.by_model, BufWriter::new(io::stdout()));
    let mut lines = BufReader::with_capacity(64 << 10, stdout).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line) {
            Ok(Answer::Line(line)) => printer.print(*line)?,
            Ok(Answer::Error(error)) => bail!("{error}"),
            Ok(Answer::End) => {
                if printer.finish()? == 0 {
                    output::complain(
                        "note",
                        "the ledger has no such usage; new calls take a few seconds to show, and --period all shows earlier periods",
                    );
                }
                return Ok(ExitCode::SUCCESS);
            }
            Err(_) => break,
        }
    }
    drop(lines);
    let complaint = complaint.await??;
    ensure!(!complaint.is_empty(), "the operator's answer was cut short; try again");
    bail!("the operator's answer did not arrive whole: {}", kubectl::last_line(&complaint))
}

/// RBAC allows or refuses this, and the operator answers only those who have a ticket.
async fn create_ticket(kubectl: &Kubectl, token: &str) -> anyhow::Result<Object<Ticket>> {
    let metadata = json!({"name": query::ticket_name(token)});
    let ticket =
        json!({"apiVersion": API_VERSION, "kind": TICKET_KIND, "metadata": metadata, "spec": {}});
    // Standard input stays free, for sign-in plugins that ask.
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(ticket.to_string().as_bytes())?;
    let mut command = kubectl.command("create");
    command.args(["--output=json", "--validate=false", "--filename"]).arg(file.path());
    let created = command.spawn().context(kubectl::NOT_RUN)?.wait_with_output().await?;
    if !created.status.success() {
        let cause = kubectl::last_line(&created.stderr);
        let fix = match cause.contains("forbidden") {
            true => "\nask to be given the cluster role headgate-usage, or edit, in that namespace",
            false => "",
        };
        bail!("kubectl: {cause}{fix}");
    }
    serde_json::from_slice(&created.stdout).context("cannot read what kubectl printed")
}
