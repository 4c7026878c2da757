use std::{convert::Infallible, net::SocketAddr};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use serde_json::json;
use tokio::net::TcpListener;

/// Serves HTTP/1 and 2 until the test ends.
pub async fn serve_app<F, B>(
    respond: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) -> SocketAddr
where
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            let respond = respond.clone();
            let service = service_fn(move |request| {
                let response = respond(request);
                async { Ok::<_, Infallible>(response.await) }
            });
            tokio::spawn(async move {
                let _ = auto::Builder::new(TokioExecutor::new())
                    .serve_connection_with_upgrades(TokioIo::new(stream), service)
                    .await;
            });
        }
    });
    address
}

/// Replies with the request as JSON, under the status in its `x-status` header.
pub async fn echo_app() -> SocketAddr {
    serve_app(|request: Request<Incoming>| async move {
        let (head, body) = request.into_parts();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let headers: serde_json::Map<_, _> = head.headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes()).into())).collect();
        let body = body.collect().await.map(|body| text(&body.to_bytes())).unwrap_or_default();
        let seen = json!({"method": head.method.as_str(), "uri": head.uri.to_string(), "headers": headers, "body": body});
        let status = head.headers.get("x-status").map_or(&b"200"[..], |status| status.as_bytes());
        Response::builder().status(status).body(Full::new(Bytes::from(seen.to_string()))).unwrap()
    })
    .await
}
