//! Outgoing gossip: one stream to each peer that has lately been written to.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Context;
use headgate_limiter::{Message, PodId};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message as _;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpSocket, TcpStream},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_rustls::TlsConnector;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use super::{
    PEER_HEADER,
    peers::{Peer, certified_name},
    proto::gossip_client::GossipClient,
};
use crate::Sidecar;

/// Messages past this are dropped; the limiter sends again what matters.
const MAX_QUEUED: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
/// Both are short so that a healed partition is noticed at once, not after TCP's own backoff.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(700);
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Links {
    dialler: Dialler,
    open: HashMap<PodId, mpsc::Sender<Message>>,
}

#[derive(Clone, Copy)]
struct Dialler {
    sidecar: &'static Sidecar,
    source: Option<IpAddr>,
    needs_tls: bool,
}

impl Links {
    pub(super) fn new(sidecar: &'static Sidecar, source: Option<IpAddr>, needs_tls: bool) -> Self {
        Self { dialler: Dialler { sidecar, source, needs_tls }, open: HashMap::new() }
    }

    pub(super) fn send(&mut self, to: PodId, message: Message) {
        let sidecar = self.dialler.sidecar;
        if self.open.get(&to).is_none_or(mpsc::Sender::is_closed) {
            let Some(peer) = sidecar.peers.get(to) else { return };
            let (sender, queue) = mpsc::channel(MAX_QUEUED);
            self.open.retain(|_, sender| !sender.is_closed());
            self.open.insert(to, sender);
            tokio::spawn(self.dialler.link(peer, queue));
        }
        let bytes = message.encoded_len() as u64;
        if self.open.get(&to).is_some_and(|link| link.try_send(message).is_ok()) {
            sidecar.metrics.gossip_bytes.inc_by(bytes);
        }
    }
}

impl Dialler {
    /// Ends when the link is idle or broken. The next message opens another.
    async fn link(self, peer: Peer, queue: mpsc::Receiver<Message>) {
        let outcome = match self.connect(&peer).await {
            Ok(sender) => self.stream(sender, queue).await,
            Err(error) => {
                // The queue stays open meanwhile, which spaces the dials.
                sleep(REDIAL_PAUSE).await;
                Err(error)
            }
        };
        if let Err(error) = outcome {
            tracing::debug!(peer = peer.name, error = format!("{error:#}"), "a gossip link failed");
        }
    }

    async fn connect(self, peer: &Peer) -> anyhow::Result<http2::SendRequest<tonic::body::Body>> {
        let address = peer.address.context("it has no address yet")?;
        if !self.needs_tls {
            return handshake(self.dial(address).await?).await;
        }
        let tls = self.sidecar.peers.tls.load_full().context("this pod has no certificate yet")?;
        let securing = TlsConnector::from(tls.client.clone())
            .connect(certified_name(&peer.name)?, self.dial(address).await?);
        handshake(timeout(HANDSHAKE_TIMEOUT, securing).await??).await
    }

    async fn dial(self, address: SocketAddr) -> anyhow::Result<TcpStream> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        if let Some(source) = self.source {
            socket.bind((source, 0).into())?;
        }
        socket.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT))?;
        Ok(timeout(CONNECT_TIMEOUT, socket.connect(address)).await??)
    }

    async fn stream(
        self,
        mut sender: http2::SendRequest<tonic::body::Body>,
        queue: mpsc::Receiver<Message>,
    ) -> anyhow::Result<()> {
        let mut request = tonic::Request::new(
            ReceiverStream::new(queue).timeout(IDLE_TIMEOUT).map_while(Result::ok),
        );
        request.metadata_mut().insert(PEER_HEADER, self.sidecar.settings.name.parse()?);
        let service = tower::service_fn(move |request| sender.send_request(request));
        let links = &self.sidecar.metrics.gossip_links;
        links.inc();
        let outcome = GossipClient::with_origin(service, http::Uri::from_static("http://peer"))
            .send(request)
            .await;
        links.dec();
        Ok(outcome.map(drop)?)
    }
}

async fn handshake(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> anyhow::Result<http2::SendRequest<tonic::body::Body>> {
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(io)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
