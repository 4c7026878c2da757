//! The gRPC server that sidecars follow.

mod auth;
mod diff;
mod session;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use headgate_proto::control::control_server::{Control, ControlServer};
use headgate_proto::control::{Report, Update, update::Change};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use kube::Client;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::state::State;
use crate::{listen, trust};
use auth::Authenticator;
use session::Session;

const KEEPALIVE: Duration = Duration::from_secs(15);
/// Room for the counts and checkpoints of many policies.
const MAX_REPORT_BYTES: usize = 4 << 20;
const BUFFER_BYTES: u32 = 16 << 10;

pub struct Server {
    state: Arc<State>,
    trust: trust::Current,
    other_leader: watch::Receiver<Option<SocketAddr>>,
    authenticator: Authenticator,
}

impl Server {
    pub fn new(
        client: Client,
        state: Arc<State>,
        trust: trust::Current,
        other_leader: watch::Receiver<Option<SocketAddr>>,
    ) -> Self {
        Self { state, trust, other_leader, authenticator: Authenticator::new(client) }
    }

    pub async fn serve(self, listener: TcpListener) {
        let server = Arc::new(self);
        listen::accept(listener, |stream, from| {
            let server = server.clone();
            async move {
                let acceptor = server.trust.borrow().control_tls.clone();
                let stream = Box::new(listen::handshake(stream, acceptor).await?);
                let service = ControlServer::new(Connection { server, from })
                    .max_decoding_message_size(MAX_REPORT_BYTES);
                http2::Builder::new(TokioExecutor::new())
                    .timer(TokioTimer::new())
                    .keep_alive_interval(KEEPALIVE)
                    .keep_alive_timeout(KEEPALIVE)
                    .max_concurrent_streams(1)
                    .max_send_buf_size(BUFFER_BYTES as usize)
                    .initial_stream_window_size(4 * BUFFER_BYTES)
                    .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
                    .await
                    .ok()
            }
        })
        .await;
    }
}

struct Connection {
    server: Arc<Server>,
    from: IpAddr,
}

#[tonic::async_trait]
impl Control for Connection {
    type FollowStream = ReceiverStream<Result<Update, Status>>;

    async fn follow(
        &self,
        request: Request<Streaming<Report>>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let Server { state, trust, authenticator, other_leader } = &*self.server;
        let (updates, receiver) = mpsc::channel(1);
        let response = Response::new(ReceiverStream::new(receiver));
        let no_leader = || Status::unavailable("no replica of the operator leads yet");
        if state.with_fleet(|_, _| ()).is_none() {
            let leader = other_leader.borrow().ok_or_else(no_leader)?;
            let _ =
                updates.try_send(Ok(Update { change: Some(Change::Leader(leader.to_string())) }));
            return Ok(response);
        }
        let (metadata, _, reports) = request.into_parts();
        let pod = authenticator.pod(&metadata).await.inspect_err(|status| {
            state.metrics.rejected_tokens.inc_by((status.code() == Code::Unauthenticated).into());
        })?;
        let stream = state.with_fleet(|fleet, _| fleet.connect(&pod));
        let session = Session {
            stream: stream.ok_or_else(no_leader)?,
            state: state.clone(),
            trust: trust.clone(),
            pod,
            from: self.from,
            updates,
        };
        tokio::spawn(session.run(reports));
        Ok(response)
    }
}
