//! Reads the logs, and matches each request to the limits.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::ensure;
use hashbrown::HashMap;
use headgate_limiter::KeyId;
use headgate_rules::{Policy, Request, View};
use indicatif::ProgressBar;
use parking_lot::Mutex;

use super::{
    Hit, SECOND,
    blocks::{Blocks, MAX_LINE_BYTES},
    log::{self, Fields, Parser, Reason, Values},
    report::{Place, Unreadable},
};
use crate::{
    output::{counted, grouped},
    request::unverified_claims,
};

/// At 32 bytes each, 8 GB.
const MAX_HITS: usize = 250_000_000;
/// For each thread. Later keys are known by the line where they stand.
const MAX_NAMES: usize = 1_000_000;
const EXAMPLE_CHARS: usize = 72;

#[derive(Default)]
pub struct Log {
    /// In no order.
    pub hits: Vec<Hit>,
    pub lines: u64,
    pub requests: u64,
    /// The times of the first and the last request.
    pub span: Option<(u64, u64)>,
    /// Whether any time is finer than a second.
    pub has_fractions: bool,
    /// For each slot, whether any request had it.
    pub seen: Vec<bool>,
    /// By rule and key, from each thread. `None` for a secret.
    names: Vec<Names>,
    files: Vec<(String, u32)>,
    faults: BTreeMap<Reason, Fault>,
}

type Names = HashMap<(u16, KeyId), Option<Box<str>>>;

/// The lines that are unreadable for one reason.
struct Fault {
    count: u64,
    first_line: u32,
    example: String,
}

pub fn logs(
    paths: &[PathBuf],
    policies: &[Policy],
    fields: &Fields,
    progress: &ProgressBar,
) -> anyhow::Result<Log> {
    let (blocks, hits) = (Mutex::new(Blocks::new(paths, progress)?), Mutex::new(Vec::new()));
    let parts = super::on_every_core(|| {
        let mut reader = Reader {
            policies,
            parser: Parser::new(fields),
            names: Names::new(),
            log: Log::default(),
        };
        let mut block = Vec::new();
        loop {
            let Some(first_line) = blocks.lock().next(&mut block)? else { break };
            match str::from_utf8(&block) {
                Ok(text) => reader.read_block(text, first_line, fields),
                Err(_) => reader.read_block(&String::from_utf8_lossy(&block), first_line, fields),
            }
            let mut hits = hits.lock();
            hits.append(&mut reader.log.hits);
            ensure!(
                hits.len() <= MAX_HITS,
                "the requests meet limits over {} times; replay a shorter log",
                grouped(MAX_HITS as u64)
            );
        }
        Ok(Log { seen: reader.parser.seen, names: vec![reader.names], ..reader.log })
    });
    let Blocks { files, lines, .. } = blocks.into_inner();
    let seen = vec![false; fields.slots()];
    let mut log =
        Log { hits: hits.into_inner(), lines: lines.into(), files, seen, ..Log::default() };
    for part in parts {
        log.merge(part?);
    }
    Ok(log)
}

impl Log {
    pub fn place(&self, line: u32) -> Place {
        let file = self.files.iter().rfind(|(_, before)| *before <= line);
        let (file, before) = file.cloned().unwrap_or_default();
        Place { file, line: u64::from(line - before) + 1 }
    }

    pub fn name_of(&self, rule: u16, key: KeyId) -> Option<String> {
        self.names.iter().find_map(|names| names.get(&(rule, key))?.as_deref()).map(String::from)
    }

    /// The commonest reason first.
    pub fn unreadable(&self) -> Vec<Unreadable> {
        let describe = |(reason, fault): (&Reason, &Fault)| Unreadable {
            reason,
            lines: fault.count,
            first: self.place(fault.first_line),
            example: fault.example.clone(),
        };
        let mut all: Vec<_> = self.faults.iter().map(describe).collect();
        all.sort_by_key(|it| std::cmp::Reverse(it.lines));
        all
    }

    pub fn describe_size(&self) -> String {
        counted(self.lines, "line")
    }

    fn merge(&mut self, part: Self) {
        self.requests += part.requests;
        part.span.into_iter().flat_map(<[u64; 2]>::from).for_each(|time| self.cover(time));
        self.has_fractions |= part.has_fractions;
        self.seen.iter_mut().zip(part.seen).for_each(|(seen, by_part)| *seen |= by_part);
        self.names.extend(part.names);
        part.faults.into_iter().for_each(|(reason, fault)| self.add_fault(reason, fault));
    }

    fn cover(&mut self, time: u64) {
        let (first, last) = self.span.unwrap_or((time, time));
        self.span = Some((first.min(time), last.max(time)));
    }

    fn add_fault(&mut self, reason: Reason, fault: Fault) {
        let merged = match self.faults.remove(reason) {
            Some(known) => {
                let count = known.count + fault.count;
                Fault { count, ..std::cmp::min_by_key(known, fault, |it| it.first_line) }
            }
            None => fault,
        };
        self.faults.insert(reason, merged);
    }
}

/// One thread's share of the work.
struct Reader<'a> {
    policies: &'a [Policy],
    parser: Parser<'a>,
    names: Names,
    log: Log,
}

impl Reader<'_> {
    fn read_block(&mut self, block: &str, first_line: u32, fields: &Fields) {
        let mut values = Values::new(fields);
        let mut start = 0;
        for (end, number) in memchr::memchr_iter(b'\n', block.as_bytes()).zip(first_line..) {
            let line = block[start..end].trim_start_matches('\u{feff}').trim_ascii();
            start = end + 1;
            let outcome = match line.len() {
                0 => Ok(()),
                MAX_LINE_BYTES.. => Err("the line is over 1 MiB long"),
                _ => self.read_line(line, number, &mut values),
            };
            if let Err(reason) = outcome {
                // A query may hold a key.
                let example = line.chars().take_while(|c| *c != '?').take(EXAMPLE_CHARS).collect();
                self.log.add_fault(reason, Fault { count: 1, first_line: number, example });
            }
        }
    }

    fn read_line<'l>(
        &mut self,
        text: &'l str,
        line: u32,
        values: &mut Values<'l>,
    ) -> Result<(), Reason> {
        let log::Entry { time, client, status, millis } = self.parser.parse(text, values)?;
        self.log.requests += 1;
        self.log.cover(time);
        self.log.has_fractions |= !time.is_multiple_of(SECOND);
        let request = Request {
            body: values.get(log::BODY).unwrap_or_default().as_bytes(),
            model: values.get(log::MODEL),
            ..Request::new(&self.parser.head, client)
        };
        let mut positions = 0..=u16::MAX;
        for policy in self.policies {
            let claims =
                policy.spec.jwt.as_ref().and_then(|_| unverified_claims(&request.head.headers));
            let view = View::new(policy, &request, claims.as_ref());
            for (compiled, rule) in policy.own_rules().iter().zip(&mut positions) {
                let Ok(keys) = compiled.test(&view) else { continue };
                if compiled.has_public_key && self.names.len() < MAX_NAMES {
                    let describe = || compiled.describe_key(&view).map(Into::into);
                    self.names.entry((rule, keys[0])).or_insert_with(describe);
                }
                self.log.hits.extend(keys.iter().map(|&key| Hit {
                    time,
                    key,
                    line,
                    millis,
                    status,
                    rule,
                }));
            }
        }
        Ok(())
    }
}
