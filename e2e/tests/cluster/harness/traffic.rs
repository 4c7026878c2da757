//! Calls from the client pod. `headgate-testapp call --help` and `load --help` list the flags.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout};
use std::thread::JoinHandle;

use headgate_e2e::{Reply, Tally};

use super::commands::{Outcome, command, kubectl_with};
use super::{ensure, eventually};

const EXEC: [&str; 7] = [
    "--namespace",
    "e2e-client",
    "exec",
    "--stdin",
    "deployment/client",
    "--",
    "/headgate-testapp",
];

pub fn client(args: &[&str]) -> Outcome {
    kubectl_with(&[&EXEC, args].concat(), "")
}

/// `args` is a URL and flags, split at white space.
#[track_caller]
pub fn call(args: &str) -> Reply {
    client(&words("call", args)).json()
}

/// `args` is URLs and flags, such as `--count 20` or `--rate 200 --seconds 5`. Any reply but 200
/// and 429 fails the test.
#[track_caller]
pub fn load(args: &str) -> Tally {
    without_failures(client(&words("load", args)).json())
}

/// A reply that takes 20 s to arrive.
pub struct Stream(JoinHandle<Reply>);

impl Stream {
    /// Returns once the pod at this `http://IP:PORT` has begun its reply.
    pub fn start(pod: &str) -> Self {
        let url = format!("{pod}/stream?20");
        let stream = Self(std::thread::spawn(move || call(&url)));
        let hits = || call(&format!("{pod}/hits")).body;
        eventually("the stream to begin", || ensure(hits(), |hits| hits.contains("/stream")));
        stream
    }

    #[track_caller]
    pub fn assert_whole(self) {
        let reply = self.0.join().unwrap();
        assert_eq!((reply.status, reply.body.lines().count()), (200, 20), "{reply:?}");
    }
}

/// A load that runs until it is stopped, or dropped.
pub struct Background {
    kubectl: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Background {
    pub fn start(args: &str) -> Self {
        let args = [&EXEC[..], &words("load", args), &["--background"]].concat();
        let mut kubectl = command("kubectl", &args).spawn().unwrap();
        let mut output = BufReader::new(kubectl.stdout.take().unwrap()).lines();
        assert_eq!(output.next().unwrap().unwrap(), "started");
        Self { kubectl, output }
    }

    /// Waits for the calls in flight. Any reply but 200 and 429 fails the test.
    #[track_caller]
    pub fn stop(self) -> Tally {
        without_failures(self.stop_allowing_failures())
    }

    pub fn stop_allowing_failures(mut self) -> Tally {
        drop(self.kubectl.stdin.take());
        serde_json::from_str(&self.output.next().unwrap().unwrap()).unwrap()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.kubectl.wait();
    }
}

fn words<'a>(verb: &'a str, args: &'a str) -> Vec<&'a str> {
    [verb].into_iter().chain(args.split_whitespace()).collect()
}

#[track_caller]
fn without_failures(tally: Tally) -> Tally {
    assert!(tally.failed.is_empty(), "some requests failed: {tally:#?}");
    tally
}
