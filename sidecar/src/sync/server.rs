//! Incoming gossip.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use headgate_limiter::{Message, wire::Closed};
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use rustls::{pki_types::CertificateDer, server::ParsedCertificate};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tonic::{Request, Response, Status, Streaming};

use super::{
    PEER_HEADER,
    peers::certified_name,
    pod_id,
    proto::gossip_server::{Gossip, GossipServer},
};
use crate::{Sidecar, metrics::Fault, workers};

const MAX_CONNECTIONS: usize = 8192;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn serve(sidecar: &'static Sidecar, listener: TcpListener, needs_tls: bool) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (stream, address) = workers::accept(&listener).await;
        let Ok(place) = places.clone().try_acquire_owned() else { continue };
        tokio::spawn(async move {
            if !needs_tls {
                Link { sidecar, certificate: None }.serve(stream).await;
            } else if let Err(error) = serve_tls(sidecar, stream).await {
                sidecar.metrics.fault(Fault::PeerRefused);
                tracing::debug!(%address, error = format!("{error:#}"), "a gossip connection is refused");
            }
            drop(place);
        });
    }
}

async fn serve_tls(sidecar: &'static Sidecar, stream: TcpStream) -> anyhow::Result<()> {
    let tls = sidecar.peers.tls.load_full().context("this pod has no certificate yet")?;
    let stream =
        timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls.server.clone()).accept(stream)).await??;
    let certificate = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(<[_]>::first)
        .context("it has no certificate")?
        .clone();
    Link { sidecar, certificate: Some(certificate) }.serve(stream).await;
    Ok(())
}

struct Link {
    sidecar: &'static Sidecar,
    /// `None` only on loopback.
    certificate: Option<CertificateDer<'static>>,
}

impl Link {
    async fn serve(self, io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let service = TowerToHyperService::new(GossipServer::new(self));
        let _ = http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(2)
            .serve_connection(TokioIo::new(io), service)
            .await;
    }

    fn is_certified_as(&self, name: &str) -> bool {
        self.certificate.as_ref().is_none_or(|certificate| {
            let parsed =
                ParsedCertificate::try_from(certificate).ok().zip(certified_name(name).ok());
            parsed.is_some_and(|(parsed, name)| {
                rustls::client::verify_server_name(&parsed, &name).is_ok()
            })
        })
    }
}

#[tonic::async_trait]
impl Gossip for Link {
    /// The limiter drops what comes from outside a policy's pods, message by message, since a
    /// peer may call before this pod has heard of it.
    async fn send(&self, request: Request<Streaming<Message>>) -> Result<Response<Closed>, Status> {
        let name = request.metadata().get(PEER_HEADER).and_then(|name| name.to_str().ok());
        let Some(peer) = name.filter(|name| self.is_certified_as(name)).map(pod_id) else {
            self.sidecar.metrics.fault(Fault::PeerRefused);
            return Err(Status::permission_denied(
                "the certificate does not name the peer in headgate-peer",
            ));
        };
        let mut messages = request.into_inner();
        while let Some(message) = messages.message().await? {
            self.sidecar.engine.receive(peer, message);
        }
        Ok(Response::new(Closed {}))
    }
}
