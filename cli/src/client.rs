//! Plain HTTP calls to sidecars.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use headgate_sidecar::inspect::{self, PolicyState, Question};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 64 << 20;

/// Clones share their connections. An address is `HOST:PORT`.
#[derive(Clone)]
pub struct Client(legacy::Client<HttpConnector, Full<Bytes>>);

impl Client {
    pub fn new() -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self(legacy::Client::builder(TokioExecutor::new()).build(connector))
    }

    pub async fn get(&self, address: &str, path: &str) -> anyhow::Result<StatusCode> {
        Ok(self.call(Method::GET, address, path, Vec::new()).await?.0)
    }

    pub async fn inspect(
        &self,
        admin: &str,
        question: &Question,
    ) -> anyhow::Result<Vec<PolicyState>> {
        match self.call(Method::POST, admin, inspect::PATH, serde_json::to_vec(question)?).await? {
            (StatusCode::OK, body) => serde_json::from_slice(&body)
                .context("the reply is not a sidecar's; use its --admin address"),
            (StatusCode::NOT_FOUND, _) => bail!(
                "answered 404; use a sidecar's --admin port, on loopback, since it tells other hosts nothing"
            ),
            (status, _) => bail!("answered {status}"),
        }
    }

    async fn call(
        &self,
        method: Method,
        address: &str,
        path: &str,
        body: Vec<u8>,
    ) -> anyhow::Result<(StatusCode, Bytes)> {
        let request = Request::builder().method(method).uri(format!("http://{address}{path}"));
        let exchange = async {
            let sent = self.0.request(request.body(body.into())?).await;
            let response = sent.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))?;
            let status = response.status();
            let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
            Ok((status, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
        };
        let outcome = tokio::time::timeout(TIMEOUT, exchange).await;
        outcome.map_err(|_| anyhow!("no answer in {} s", TIMEOUT.as_secs()))?
    }
}
