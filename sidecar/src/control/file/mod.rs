//! Config from a file, in place of an operator.

mod customers;
mod secrets;

use std::{
    fs::File,
    io,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, SystemTime},
};

use aws_lc_rs::digest::{SHA256, digest};
use headgate_base::{
    counters::Fault,
    memory::{Budget, Reservation, Share},
    threads,
};
use headgate_crds::manifest::{self, Manifest};
use headgate_proto::control;
use tokio::runtime::Handle;

use super::{ConsumerSets, Control};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "gossip without certificates is refused on {0}; use a loopback address, or --gossip-certificate"
    )]
    PlainGossip(SocketAddr),
    #[error("{0} does not name a peer; give the IP and port at which the others reach it")]
    NotAPeer(SocketAddr),
    #[error(
        "gossip with {0} needs --secret; set it, or HEADGATE_SECRET, to the same random text on every peer"
    )]
    NoSecret(SocketAddr),
    #[error("the system has no random numbers")]
    NoRandomness,
    #[error("cannot read {}: {cause}", .path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    /// A line for each fault, with its place in the file.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot start the thread that watches the policy file: {0}")]
    NoThread(io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

pub struct Settings {
    pub policies: PathBuf,
    /// The files of the gossip certificate, its key and the roots. Empty without TLS.
    pub identity: Vec<PathBuf>,
    pub gossip: Option<SocketAddr>,
    pub peers: Vec<SocketAddr>,
    pub secret: Option<String>,
}

pub struct PolicyFile {
    /// The policies, then the certificate, key and roots if there are any.
    paths: Vec<PathBuf>,
    /// The contents last tried.
    contents: Vec<Vec<u8>>,
    gossip: Option<SocketAddr>,
    peers: Vec<SocketAddr>,
    secret: Vec<u8>,
    generation: i64,
    books: customers::Books,
}

impl PolicyFile {
    pub fn new(settings: Settings) -> Result<Self, Error> {
        for address in settings.gossip.iter().chain(&settings.peers) {
            if !address.ip().is_loopback() && settings.identity.is_empty() {
                return Err(Error::PlainGossip(*address));
            }
            // With a known secret, a reader of the logs could test guesses against a fingerprint.
            if !address.ip().is_loopback() && settings.secret.as_deref().is_none_or(str::is_empty) {
                return Err(Error::NoSecret(*address));
            }
            if address.ip().is_unspecified() || address.port() == 0 {
                return Err(Error::NotAPeer(*address));
            }
        }
        let secret = match (&settings.secret, settings.gossip) {
            (Some(secret), _) => secret.clone().into_bytes(),
            (None, Some(_)) => Vec::new(),
            (None, None) => {
                let mut secret = vec![0; 32];
                aws_lc_rs::rand::fill(&mut secret).map_err(|_| Error::NoRandomness)?;
                secret
            }
        };
        let paths = [settings.policies].into_iter().chain(settings.identity).collect();
        Ok(Self {
            paths,
            contents: Vec::new(),
            gossip: settings.gossip,
            peers: settings.peers,
            secret,
            generation: 0,
            books: customers::Books::new(),
        })
    }

    /// Puts the file in force, and then each change to it, which a thread of its own compiles.
    pub fn follow(mut self, control: &'static Control) -> Result<(), Error> {
        self.contents = self.read()?;
        self.apply(control)?;
        threads::give_back_all_memory();
        let runtime = Handle::current();
        let watch = move || {
            // A policy's JWKS is fetched by a task.
            let _entered = runtime.enter();
            self.watch(control);
        };
        thread::Builder::new().name("config".into()).spawn(watch).map(drop).map_err(Error::NoThread)
    }

    /// Keeps the last good config through any error.
    fn watch(mut self, control: &Control) {
        let mut previous = Ok(self.contents.clone());
        let (mut handled, mut handled_stamps) = (previous.clone(), None);
        loop {
            thread::sleep(POLL_INTERVAL);
            let stamps = self.stamps();
            if stamps.is_some() && stamps == handled_stamps {
                continue;
            }
            let current = self.read().map_err(|error| error.to_string());
            // A half-written file may be valid with limits missing, so a change is applied only
            // when two reads in a row agree.
            if current == previous && current != handled {
                let file = current.as_ref().map_or(&[][..], |contents| &contents[0]);
                // With no room, the shortage is logged, and the next read tries again.
                let Some(_parsing) = reserve_to_parse(file, &control.process.memory) else {
                    continue;
                };
                handled = current.clone();
                let outcome = current.clone().and_then(|contents| {
                    self.contents = contents;
                    self.apply(control).map_err(|error| error.to_string())
                });
                threads::give_back_all_memory();
                match outcome {
                    Ok(()) => tracing::info!("the changed policy file is in force"),
                    Err(error) => {
                        control.process.counters.fault(Fault::BadConfig);
                        tracing::error!(
                            error,
                            "the policy file is refused; the last good one stays in force"
                        );
                    }
                }
            }
            handled_stamps = stamps.filter(|_| current.is_ok() && current == handled);
            previous = current;
        }
    }

    /// Each file's inode and time of change, which spare reading a large file four times a second.
    /// `None` if one changed so lately that a further change might leave its time the same.
    fn stamps(&self) -> Option<Vec<(u64, i64)>> {
        let settled = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs().cast_signed() - 3;
        let stamp = |path: &PathBuf| {
            let file = path.metadata().ok().filter(|file| file.ctime() < settled)?;
            Some((file.ino(), file.ctime()))
        };
        self.paths.iter().map(stamp).collect()
    }

    fn read(&self) -> Result<Vec<Vec<u8>>, Error> {
        let read = |path: &Path| File::open(path).and_then(manifest::read_capped);
        self.paths
            .iter()
            .map(|path| read(path).map_err(|cause| Error::Unreadable { path: path.clone(), cause }))
            .collect()
    }

    fn apply(&mut self, control: &Control) -> Result<(), Error> {
        let mut contents = manifest::read(&self.contents[0])
            .with_policies(self.paths[0].display())
            .map_err(Error::Invalid)?;
        customers::require_policies_of_adjustments(&contents)?;
        contents.policies.sort_by_key(|manifest| manifest.kind == headgate_crds::Kind::Namespaced);
        self.generation += 1;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let identity = match &self.contents[1..] {
            [certificate, key, roots] => Some(control::Identity {
                certificate: text(certificate),
                private_key: text(key),
                roots: text(roots),
            }),
            _ => None,
        };
        let (mut policies, mut consumers, mut books) =
            (Vec::new(), ConsumerSets::default(), self.books.clone());
        for manifest in &contents.policies {
            let mut policy = self.policy(manifest)?;
            customers::select_consumers(&contents, manifest, &mut policy, &mut consumers);
            customers::adjust(&contents, manifest, &mut policy, &mut books)?;
            for problem in headgate_rules::ineffective_settings(&manifest.spec) {
                tracing::warn!(policy = manifest.name, %problem, "a setting has no effect");
            }
            policies.push(policy);
        }
        drop(contents);
        let pod = control::Pod {
            namespace: "default".into(),
            service_account: "default".into(),
            workload: "default".into(),
            ..Default::default()
        };
        let compiled =
            control.compile(control::Config { policies, identity, pod: Some(pod) }, consumers);
        let errors = &compiled.errors;
        if !errors.is_empty() {
            return Err(Error::Invalid(format!(
                "{}: {}",
                self.paths[0].display(),
                errors.join("; ")
            )));
        }
        control.enforce(compiled);
        self.books = books;
        Ok(())
    }

    fn policy(&self, manifest: &Manifest) -> Result<control::Policy, Error> {
        let namespace = match manifest.kind {
            headgate_crds::Kind::Namespaced => {
                manifest.namespace.clone().unwrap_or_else(|| "default".into())
            }
            headgate_crds::Kind::Cluster => String::new(),
        };
        let uid = format!("{namespace}/{}", manifest.name);
        let peer = |address: &SocketAddr| control::Peer {
            uid: address.to_string(),
            address: address.to_string(),
        };
        Ok(control::Policy {
            fingerprint_key: digest(&SHA256, &[uid.as_bytes(), &self.secret].concat()).as_ref()
                [..16]
                .to_vec(),
            uid,
            namespace,
            name: manifest.name.clone(),
            generation: self.generation,
            spec: serde_json::to_string(&manifest.spec)?,
            peers: self.gossip.iter().chain(&self.peers).map(peer).collect(),
            credentials: secrets::credentials(manifest, &self.contents[0])?,
            ..Default::default()
        })
    }
}

/// A file is parsed into a tree, with about 1 KiB for each field. The reservation is capped, since a
/// file that could never be given room would never come into force.
fn reserve_to_parse(file: &[u8], budget: &'static Budget) -> Option<Reservation> {
    let fields = memchr::memchr_iter(b':', file).count();
    let bytes = 4 * file.len() + 1024 * fields;
    budget.try_reserve(Share::Bodies, bytes.min(budget.ceiling(Share::Bodies) / 4 * 3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_file_waits_for_connections_to_give_back_memory() {
        let budget: &Budget = Box::leak(Box::default());
        let (small, large) = ("a: 1\n".repeat(1000), "a: 1\n".repeat(1_000_000));
        let taken = budget.try_reserve(Share::Connections, budget.room(Share::Connections));
        assert!(reserve_to_parse(small.as_bytes(), budget).is_some());
        assert!(reserve_to_parse(large.as_bytes(), budget).is_none());
        drop(taken);
        assert!(reserve_to_parse(large.as_bytes(), budget).unwrap().bytes() > 90 << 20);
    }
}
