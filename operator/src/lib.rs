//! The Headgate operator.
//!
//! A policy goes one way. [`watch`] reads it and [`index`] validates it and finds its pods, on
//! every replica. On the leader, [`control`] pushes it to sidecars and takes their reports,
//! [`status`] says what those mean, and [`leader`] writes that down. Usage goes into the
//! [`ledger`], and [`usage`] reads it out.
//! [`customers`] records adjustments before they are pushed.

mod admin;
mod api_time;
mod control;
mod customers;
mod election;
mod fleet;
mod index;
pub mod inject;
mod leader;
mod ledger;
mod listen;
mod metrics;
mod record;
mod settings;
mod state;
mod status;
mod text;
mod trust;
mod usage;
mod validation;
mod watch;
mod webhook;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use admin::Readiness;
use election::Election;
pub use settings::Settings;
use state::State;

/// After SIGTERM, the API server may still send reviews until it learns that the pod is ending.
const DRAIN: Duration = Duration::from_secs(3);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find the Kubernetes API; run the operator in a pod")]
    Config(#[from] kube::config::InClusterError),
    #[error("cannot make a Kubernetes client")]
    Client(#[from] kube::Error),
    #[error(transparent)]
    Listen(#[from] listen::Error),
    #[error("cannot watch for SIGTERM")]
    Signal(#[source] std::io::Error),
}

/// Runs until SIGTERM, and then drains.
pub async fn run(settings: Settings) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signal)?;
    let stop = CancellationToken::new();
    let work = work(settings, stop.clone());
    tokio::pin!(work);
    tokio::select! {
        result = &mut work => return result,
        _ = terminate.recv() => tracing::info!("draining"),
    }
    stop.cancel();
    let (result, ()) = tokio::join!(timeout(SHUTDOWN_TIMEOUT, work), sleep(DRAIN));
    result.unwrap_or(Ok(()))
}

async fn work(settings: Settings, stop: CancellationToken) -> Result<(), Error> {
    let client = Client::try_from(kube::Config::incluster()?)?;
    let index = index::Index::new(settings.namespace.clone(), settings.secret_namespaces.clone());
    let state = Arc::new(State::new(index, metrics::Metrics::default()));
    let webhook_port = listen::bind(settings.webhook_port)?;
    let control_port = listen::bind(headgate_crds::pod::CONTROL_PORT)?;
    let admin_port = listen::bind(headgate_crds::pod::ADMIN_PORT)?;

    let readiness = Readiness::default();
    let ca = readiness.wait_for("the CA");
    tokio::spawn(admin::serve(admin_port, readiness.clone(), state.metrics.registry()));
    watch::start(&client, &state, &settings.secret_namespaces, &readiness);
    let keeper = trust::Keeper::new(client.clone(), &settings);
    let Some(first) = stop.run_until_cancelled(keeper.load()).await else { return Ok(()) };
    let (publish, trust) = tokio::sync::watch::channel(first);
    tokio::spawn(keeper.run(publish));
    for kind in trust::bundle::KINDS {
        let (name, pending) = (settings.name.clone(), readiness.wait_for(kind));
        tokio::spawn(trust::bundle::keep(client.clone(), kind, name, trust.clone(), pending));
    }
    drop(ca);

    let mut election = Election::new(client.clone(), &settings);
    let leader = election.other_leader();
    let server = control::Server::new(client.clone(), state.clone(), trust.clone(), leader);
    tokio::spawn(server.serve(control_port));
    let Settings { namespace, name, postgres_secret, .. } = settings.clone();
    let stores = Arc::new(ledger::Stores::new(client.clone(), &namespace, &name, postgres_secret));
    let usage =
        usage::Usage::new(client.clone(), state.clone(), trust.clone(), stores.clone(), namespace);
    let webhooks =
        webhook::Webhooks::new(client.clone(), state.clone(), trust.clone(), settings.clone());
    tokio::spawn(webhooks.serve(webhook_port, Arc::new(usage), stop.clone()));

    // A leader with half an index would take policies away from sidecars.
    stop.run_until_cancelled(readiness.ready()).await;
    while let Some(claimed) = stop.run_until_cancelled(election.win()).await {
        let term = async {
            let load =
                customers::Keeper::load(client.clone(), state.clone(), trust.clone(), &settings);
            let Some(customers) = stop.run_until_cancelled(load).await else { return };
            tokio::select! {
                () = leader::lead(client.clone(), state.clone(), stores.clone(), &settings, stop.clone()) => {}
                () = customers.run() => {}
            }
        };
        tokio::select! {
            () = election.hold(claimed) => {}
            () = term => break,
        }
    }
    if let Err(error) = election.resign().await {
        tracing::warn!(%error, "cannot free the Lease");
    }
    Ok(())
}
