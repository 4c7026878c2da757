//! The two stores, behind one interface.

use std::path::PathBuf;

use headgate_ledger::{Book, Row, RowId};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use parking_lot::Mutex;

use super::built_in::BuiltIn;
use super::postgres::{self, Postgres};
use super::{Keeper, Reading};
use crate::index::Key;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server refused a call for the ledger's ConfigMaps")]
    Kubernetes(#[from] kube::Error),
    #[error("a call to PostgreSQL failed")]
    Postgres(#[from] tokio_postgres::Error),
    #[error("the Secret of ledger.postgresSecret cannot be used: {0}")]
    Secret(String),
    #[error("the ledger is damaged")]
    Damaged(#[from] prost::DecodeError),
    #[error("the ledger was written by a later release; upgrade the operator")]
    Later,
    #[error("another replica has written the ledger")]
    Overtaken,
    #[error("the store did not answer in time")]
    TooSlow(#[from] tokio::time::error::Elapsed),
    #[error("the reader has gone")]
    ReaderGone,
}

/// One policy's ledger in a store.
pub(super) trait Store {
    /// Reads the book, or as much of it as a cache holds. Call it first, and after any failure.
    async fn open(&mut self) -> Result<Book, Error>;

    /// Fetches those of `rows` that exist, and the latest row of each of their keys.
    async fn fetch(&self, rows: &[RowId]) -> Result<Vec<Row>, Error>;

    /// Writes all of the book's changes or none. It fails if anyone else has written since `open`.
    /// Gives the bytes written.
    async fn commit(&mut self, book: &Mutex<Book>) -> Result<usize, Error>;

    /// Sends rows in order of limit, then latest period first, then most used first.
    async fn read(&self, reading: &mut Reading) -> Result<(), Error>;
}

/// The store that the chart has chosen.
pub struct Stores {
    maps: Api<ConfigMap>,
    prefix: String,
    postgres: Option<postgres::Database>,
}

impl Stores {
    /// `postgres_secret` is the folder at which that Secret is mounted.
    pub fn new(
        client: Client,
        namespace: &str,
        prefix: &str,
        postgres_secret: Option<PathBuf>,
    ) -> Self {
        let (maps, prefix) = (Api::namespaced(client, namespace), prefix.into());
        Self { maps, prefix, postgres: postgres_secret.map(postgres::Database::new) }
    }

    fn built_in(&self, policy: &Key) -> BuiltIn {
        BuiltIn::new(self.maps.clone(), &self.prefix, policy.clone())
    }

    fn postgres(&self, policy: &Key) -> Option<Postgres> {
        let previous = Some(self.built_in(policy));
        self.postgres.clone().map(|database| Postgres::new(database, policy.clone(), previous))
    }

    /// Returns once the keeper has been stopped, and has stored what it could.
    pub async fn keep(&self, keeper: Keeper<'_>) {
        if keeper.is_needed().await {
            // Boxed, as most policies never need it.
            Box::pin(async {
                let policy = keeper.policy;
                match self.postgres(policy) {
                    Some(store) => keeper.run(store).await,
                    None => keeper.run(self.built_in(policy)).await,
                }
            })
            .await;
        }
    }

    pub async fn read(&self, policy: &Key, reading: &mut Reading) -> Result<(), Error> {
        match self.postgres(policy) {
            Some(store) => store.read(reading).await,
            None => self.built_in(policy).read(reading).await,
        }
    }

    /// For a policy that has been deleted. Its rows in PostgreSQL stay.
    pub async fn delete(&self, policy: &Key) -> kube::Result<()> {
        self.built_in(policy).delete().await
    }
}
