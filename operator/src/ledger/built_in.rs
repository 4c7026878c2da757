//! The built-in store: a manifest and its segments, as ConfigMaps of the operator's namespace.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use headgate_ledger::runs::{Commit, Manifest};
use headgate_ledger::{Book, Capacity, Row, RowId};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use prost::Message;

use super::Reading;
use super::store::{Error, Store};
use crate::index::Key;
use crate::record::{self, KIND_LABEL, LEDGER_KIND, UID_LABEL};

const FORMAT: &str = "2";
/// A reader starts again if the leader replaces a segment while it is reading.
const LOAD_ATTEMPTS: usize = 5;

pub(super) struct BuiltIn {
    maps: Api<ConfigMap>,
    /// The name of the manifest's ConfigMap, and the prefix of each segment's name.
    name: String,
    policy: Key,
    manifest: Manifest,
    /// The manifest's resource version, once it exists.
    version: Option<String>,
    /// The segments that may exist, those that no manifest names included.
    segments: BTreeSet<String>,
}

pub(super) struct Loaded {
    pub book: Book,
    /// Distinguishes this ledger from a later one for the same policy, made after this one is
    /// deleted.
    pub uid: String,
    manifest: Manifest,
    version: Option<String>,
}

impl BuiltIn {
    pub fn new(maps: Api<ConfigMap>, prefix: &str, policy: Key) -> Self {
        let name = format!("{prefix}-{LEDGER_KIND}-{}", policy.uid);
        let (manifest, version, segments) = Default::default();
        Self { maps, name, policy, manifest, version, segments }
    }

    /// `None` if the policy has no ledger here.
    pub async fn load(&self) -> Result<Option<Loaded>, Error> {
        'attempts: for _ in 0..LOAD_ATTEMPTS {
            let Some(map) = self.maps.get_opt(&self.name).await? else { return Ok(None) };
            let manifest = Manifest::decode(record::bytes(&map, FORMAT).ok_or(Error::Later)?)?;
            let (version, uid) = (map.resource_version(), map.uid().unwrap_or_default());
            let mut loader = manifest.loader(Capacity::BUILT_IN);
            for (segment, place) in manifest.segments() {
                let name = self.name_of(&segment);
                if let Some(map) = self.maps.get_opt(&name).await? {
                    loader.add(record::bytes(&map, FORMAT).ok_or(Error::Later)?, place)?;
                    continue;
                }
                let latest = self.maps.get_opt(&self.name).await?;
                if latest.and_then(|latest| latest.resource_version()) != version {
                    continue 'attempts;
                }
                tracing::error!(
                    name,
                    "a part of the ledger has been deleted, and its usage is lost"
                );
            }
            return Ok(Some(Loaded { book: loader.finish()?, uid, manifest, version }));
        }
        Err(Error::Overtaken)
    }

    pub async fn delete(&self) -> kube::Result<()> {
        self.maps.delete_collection(&DeleteParams::default(), &self.selector()).await.map(drop)
    }

    fn selector(&self) -> ListParams {
        let labels = format!("{KIND_LABEL}={LEDGER_KIND},{UID_LABEL}={}", self.policy.uid);
        ListParams::default().labels(&labels)
    }

    fn name_of(&self, segment: &str) -> String {
        format!("{}-{segment}", self.name)
    }

    fn map(&self, name: String, bytes: Vec<u8>) -> ConfigMap {
        record::config_map(name, LEDGER_KIND, &self.policy, FORMAT, bytes)
    }

    /// Deletes the segments that the manifest does not name. This is safe only after a commit,
    /// which proves that no other writer has replaced the manifest.
    async fn delete_unnamed_segments(&mut self) {
        let named = self.manifest.segments().map(|(segment, _)| self.name_of(&segment)).collect();
        for name in &self.segments - &named {
            // After a failure, the next commit tries again.
            if record::delete(&self.maps, &name).await.is_ok() {
                self.segments.remove(&name);
            }
        }
    }
}

impl Store for BuiltIn {
    async fn open(&mut self) -> Result<Book, Error> {
        let found = self.maps.list_metadata(&self.selector()).await?;
        let names = found.iter().map(ResourceExt::name_any);
        self.segments = names.filter(|name| *name != self.name).collect();
        let Some(Loaded { book, manifest, version, .. }) = self.load().await? else {
            (self.manifest, self.version) = Default::default();
            return Ok(Book::new(Capacity::BUILT_IN, Default::default()));
        };
        (self.manifest, self.version) = (manifest, version);
        Ok(book)
    }

    /// The book has every row already.
    async fn fetch(&self, _: &[RowId]) -> Result<Vec<Row>, Error> {
        Ok(Vec::new())
    }

    async fn commit(&mut self, book: &Mutex<Book>) -> Result<usize, Error> {
        let Commit { segments, manifest } =
            self.manifest.commit(&mut book.lock(), fastrand::u64(..));
        let (params, mut written) = (PostParams::default(), manifest.encoded_len());
        for (segment, bytes) in segments {
            written += bytes.len();
            let map =
                ConfigMap { immutable: Some(true), ..self.map(self.name_of(&segment), bytes) };
            self.segments.insert(self.maps.create(&params, &map).await?.name_any());
        }
        let mut map = self.map(self.name.clone(), manifest.encode_to_vec());
        map.metadata.resource_version = self.version.clone();
        let stored = match self.version {
            Some(_) => self.maps.replace(&self.name, &params, &map).await?,
            None => self.maps.create(&params, &map).await?,
        };
        (self.manifest, self.version) = (manifest, stored.resource_version());
        self.delete_unnamed_segments().await;
        Ok(written)
    }

    async fn read(&self, reading: &mut Reading) -> Result<(), Error> {
        let Some(Loaded { book, .. }) = self.load().await? else { return Ok(()) };
        let order = |row: Row| {
            let terms = book.terms(row.limit).filter(|terms| reading.wants(terms, &row))?;
            Some((&terms.name, Reverse(row.start), Reverse(row.used()), row.id()))
        };
        let mut rows: Vec<_> = book.rows().filter_map(order).collect();
        rows.sort_unstable();
        for (.., id) in rows {
            if let Some((terms, row)) = book.terms(id.limit).zip(book.row(id)) {
                reading.send(terms, &row).await?;
            }
        }
        Ok(())
    }
}
