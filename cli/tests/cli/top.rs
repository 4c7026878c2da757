use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Stdio},
};

use serde_json::json;

use crate::support::{Desk, eventually, policy};

const LIMITS: &str = "limits:
- {name: per-key, key: [{header: x-api-key}], limit: 3, per: 1y}
- {name: tenant, key: [{query: tenant, reveal: true}, {from: Method}], limit: 4, per: 1y, mode: DryRun}";

/// It has no app, which the limits do not mind. It ends when dropped.
struct Sidecar {
    process: Child,
    inbound: String,
    admin: String,
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

fn get(address: &str, path: &str, key: &str) -> Option<String> {
    let (mut stream, mut reply) = (TcpStream::connect(address).ok()?, String::new());
    let head =
        format!("GET {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\nx-api-key: {key}\r\n\r\n");
    stream.write_all(head.as_bytes()).ok()?;
    stream.read_to_string(&mut reply).ok().map(|_| reply)
}

impl Sidecar {
    fn start(desk: &Desk) -> Self {
        let (inbound, admin) = (free_address(), free_address());
        let args =
            format!("--policy p.yaml --listen {inbound} --admin {admin} --upstream 127.0.0.1:1");
        let mut command = desk.command(&format!("demo-sidecar {args}"));
        let process = command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let sidecar = Self { process, inbound, admin };
        eventually("the sidecar", || {
            get(&sidecar.admin, "/readyz", "").filter(|it| it.contains(" 200 "))
        });
        sidecar
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        // This closes its input first.
        self.process.wait().unwrap();
    }
}

#[test]
fn top_shows_the_busiest_keys_and_the_fingerprint_of_a_given_one() {
    let desk = Desk::with(&[("p.yaml", &policy(LIMITS)), ("key", "sk-light\r\n")]);
    let sidecar = Sidecar::start(&desk);
    for key in ["sk-heavy", "sk-light", "sk-heavy", "sk-heavy", "sk-heavy"] {
        get(&sidecar.inbound, "/?tenant=%1b[2J", key).unwrap();
    }
    let top =
        |args: &str| desk.run(&format!("top --admin {} --interval 10ms {args}", sidecar.admin));

    let report = top("--key-stdin -o json < key").says(0, &[]).hides("sk-").json();
    let limit = &report["policies"][0]["limits"][0];
    assert_eq!(limit["total"], json!({"allowed": 4, "refused": 1, "wouldRefuse": 0}));
    assert_eq!(limit["busiestKeys"][0]["usage"], json!({"used": 3, "remaining": 0, "limit": 3}));
    assert_eq!(limit["busiestKeys"][1], limit["askedKey"]);
    let fingerprint = limit["askedKey"]["fingerprint"].as_str().unwrap();
    top("api --keys 0 --key sk-light").says(0, &[fingerprint, "3 per 1y", "DryRun", "in sync"]);
    top("").says(0, &[r"\u{1b}[2J, GET"]);

    top("--key a --key b --key c").says(2, &["no limit has a key of 3 parts"]);
    top("apo").says(2, &["policy named \"apo\""]);
    top("--admin 127.0.0.1:1").says(1, &["No answer from 127.0.0.1:1", "api/per-key"]);
}

#[test]
fn with_nothing_to_ask_top_says_why() {
    let desk = Desk::with(&[]);
    desk.run("top --admin 127.0.0.1:1").says(2, &["127.0.0.1:1: Connection refused"]);
    desk.run("top").says(2, &["cannot run kubectl"]);
    desk.run("top --admin 127.0.0.1:1 -n shop").says(2, &["cannot be used with"]);
}
