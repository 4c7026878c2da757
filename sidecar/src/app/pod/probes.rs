//! Makes the probes and hooks that the pod declared, on the kubelet's behalf and as it would.
//! Nothing that the caller sends chooses the port, the path or a header other than `User-Agent`.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{bail, ensure};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use headgate_base::{body::Body, problem};
use headgate_crds::pod::{PROBE_HEADER, PROBE_PREFIX, PodPlan, Probe, ProbeProtocol};
use headgate_proto::health::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use headgate_rules::forwarded::UNSAFE_IN_URI;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri,
    header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT},
};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use percent_encoding::utf8_percent_encode;
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

use crate::https;

// The kubelet's own limits.
const MAX_REDIRECTS: usize = 10;
const MAX_BODY_BYTES: usize = 10 * 1024;

/// The declared probe that `request` asks for, if it carries the pod's token.
pub fn find<'a, B>(plan: &'a PodPlan, request: &Request<B>) -> Option<&'a Probe> {
    let probe = plan.probes.get(request.uri().path().strip_prefix(PROBE_PREFIX)?)?;
    let token = request.headers().get(PROBE_HEADER)?;
    verify_slices_are_equal(token.as_bytes(), plan.probe_token.as_bytes()).ok().map(|()| probe)
}

/// `pod` is the address that the kubelet called. Its timeout ends the call by hanging up.
pub async fn forward(probe: &Probe, pod: IpAddr, kubelet: &HeaderMap) -> Response<Body> {
    let app = SocketAddr::new(pod.to_canonical(), probe.port);
    let outcome = match probe.protocol {
        ProbeProtocol::Tcp => {
            TcpStream::connect(app).await.map(|_| StatusCode::OK).map_err(Into::into)
        }
        ProbeProtocol::Grpc => check_health(app, &probe.target).await,
        ProbeProtocol::Http | ProbeProtocol::Https => get(probe, app, kubelet).await,
    };
    match outcome {
        Ok(status) if status.as_u16() < 400 => Response::default(),
        Ok(status) => problem::plain(status, "the app failed its probe"),
        Err(error) => {
            tracing::info!(port = probe.port, error = format!("{error:#}"), "a probe failed");
            problem::plain(StatusCode::BAD_GATEWAY, &format!("{error:#}"))
        }
    }
}

async fn get(probe: &Probe, app: SocketAddr, kubelet: &HeaderMap) -> anyhow::Result<StatusCode> {
    let mut headers = HeaderMap::new();
    for (name, value) in &probe.headers {
        headers.append(HeaderName::try_from(name)?, value.try_into()?);
    }
    headers.entry(HOST).or_insert(app.to_string().try_into()?);
    headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
    headers.entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    if let Some(agent) = kubelet.get(USER_AGENT) {
        headers.entry(USER_AGENT).or_insert(agent.clone());
    }
    let path = utf8_percent_encode(&probe.target, UNSAFE_IN_URI).to_string();
    let path = if path.starts_with('/') { path } else { format!("/{path}") };
    let mut call = Call { app, uses_tls: probe.protocol == ProbeProtocol::Https, path };
    for _ in 0..MAX_REDIRECTS {
        let (status, location) = call.send(&headers).await?;
        match location.filter(|_| status.is_redirection()).and_then(|to| call.follow(&to)) {
            Some(next) => call = next,
            None => return Ok(status),
        }
    }
    bail!("stopped after {MAX_REDIRECTS} redirects")
}

#[derive(Debug, PartialEq)]
struct Call {
    app: SocketAddr,
    uses_tls: bool,
    path: String,
}

impl Call {
    /// Returns the status and the `Location`.
    async fn send(&self, headers: &HeaderMap) -> anyhow::Result<(StatusCode, Option<String>)> {
        let mut request = Request::get(&self.path).body(Body::default())?;
        *request.headers_mut() = headers.clone();
        let stream = TcpStream::connect(self.app).await?;
        if !self.uses_tls {
            return exchange(stream, request).await;
        }
        let config = ClientConfig::builder_with_provider(https::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate))
            .with_no_client_auth();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        exchange(connector.connect(self.app.ip().into(), stream).await?, request).await
    }

    /// `None` for a redirect to another host, which counts as success.
    fn follow(&self, location: &str) -> Option<Self> {
        let scheme = if self.uses_tls { "https" } else { "http" };
        let from: Uri = format!("{scheme}://{}{}", self.app, self.path).parse().ok()?;
        let url = https::resolve(&from, location)?;
        let host: IpAddr = url.host()?.trim_matches(['[', ']']).parse().ok()?;
        let uses_tls = url.scheme_str() == Some("https");
        let app = SocketAddr::new(host, url.port_u16().unwrap_or(if uses_tls { 443 } else { 80 }));
        let path = url.path_and_query()?.to_string();
        (host == self.app.ip()).then_some(Self { app, uses_tls, path })
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
) -> anyhow::Result<(StatusCode, Option<String>)> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, body) = sender.send_request(request).await?.into_parts();
    // Read it, or the app logs a broken pipe at every probe.
    let _ = Limited::new(body, MAX_BODY_BYTES).collect().await;
    let location = head.headers.get(LOCATION).and_then(|value| value.to_str().ok());
    Ok((head.status, location.map(String::from)))
}

async fn check_health(app: SocketAddr, service: &str) -> anyhow::Result<StatusCode> {
    let mut client = HealthClient::connect(format!("http://{app}")).await?;
    let reply = client.check(HealthCheckRequest { service: service.into() }).await?;
    ensure!(reply.get_ref().status() == ServingStatus::Serving, "the gRPC service is not SERVING");
    Ok(StatusCode::OK)
}

/// The kubelet verifies no certificate, and this call never leaves the pod.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        https::provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_are_followed_only_within_the_pod() {
        let call = |app: &str, uses_tls, path: &str| Call {
            app: app.parse().unwrap(),
            uses_tls,
            path: path.into(),
        };
        let first = call("10.0.0.1:80", false, "/a/b?c=/d");
        for (location, next) in [
            ("/login", Some(call("10.0.0.1:80", false, "/login"))),
            ("login?x", Some(call("10.0.0.1:80", false, "/a/login?x"))),
            ("https://10.0.0.1/x", Some(call("10.0.0.1:443", true, "/x"))),
            ("http://10.0.0.2/x", None),
            ("http://example.com/x", None),
            ("//example.com/x", None),
        ] {
            assert_eq!(first.follow(location), next, "{location}");
        }
        let secure = |path| call("[fd00::1]:8443", true, path);
        assert_eq!(secure("/a").follow("/b"), Some(secure("/b")));
    }
}
