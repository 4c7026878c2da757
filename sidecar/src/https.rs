//! The TLS settings that all calls out share, and a client for the sidecar's own few calls.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use headgate_base::body::Body;
use http::Uri;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{
        CertificateDer,
        pem::{self, PemObject},
    },
};

pub type Client = legacy::Client<HttpsConnector<HttpConnector>, Body>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no PEM certificate in it")]
    NoCertificate,
    #[error(transparent)]
    Pem(#[from] pem::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

/// Read on first need, so that most pods never hold them. `SSL_CERT_FILE` overrides the system's.
static PUBLIC_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// Trusts the PEM certificates of `ca_bundle`, or without one the public roots.
pub fn tls_config(ca_bundle: Option<&str>) -> Result<ClientConfig, Error> {
    let roots = ca_bundle.map_or_else(|| Ok(PUBLIC_ROOTS.clone()), roots)?;
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

pub fn client(ca_bundle: Option<&str>) -> Result<Client, Error> {
    let tls = tls_config(ca_bundle)?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(10)));
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .enable_all_versions()
        .wrap_connector(tcp);
    Ok(legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .build(connector))
}

/// Where a redirect's `Location` leads. Dot segments are left for the server to resolve.
pub fn resolve(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, host, path) = (from.scheme_str()?, from.authority()?, from.path());
    let has_scheme = location.split(['/', '?', '#']).next().is_some_and(|it| it.contains(':'));
    let before = match location.as_bytes() {
        _ if has_scheme => String::new(),
        [b'/', b'/', ..] => format!("{scheme}:"),
        [b'/', ..] => format!("{scheme}://{host}"),
        [b'?', ..] => format!("{scheme}://{host}{path}"),
        _ => format!("{scheme}://{host}{}/", path.rsplit_once('/').map_or("", |it| it.0)),
    };
    let to: Uri = (before + location).parse().ok()?;
    matches!(to.scheme_str(), Some("http" | "https")).then_some(to)
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub fn roots(pem: &str) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots.add(certificate?)?;
    }
    if roots.is_empty() { Err(Error::NoCertificate) } else { Ok(Arc::new(roots)) }
}
