//! Tokens, and the keys that sign them.

use std::sync::Mutex;

use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp, jwk::Jwk};
use serde_json::{Value, json};

use super::*;

struct Issuer {
    key: EncodingKey,
    id: &'static str,
}

impl Issuer {
    fn new(id: &'static str) -> Self {
        Self {
            key: EncodingKey::from_ec_der(&rcgen::KeyPair::generate().unwrap().serialize_der()),
            id,
        }
    }

    fn jwks(&self) -> String {
        let mut key = Jwk::from_encoding_key(&self.key, Algorithm::ES384).unwrap();
        key.common.key_id = Some(self.id.into());
        json!({"keys": [{"kty": "future"}, key]}).to_string()
    }

    /// A valid token for `ann`, with `changes` made to its claims.
    fn token(&self, changes: Value) -> String {
        let header = Header { kid: Some(self.id.into()), ..Header::new(Algorithm::ES384) };
        jsonwebtoken::encode(&header, &claims(changes), &self.key).unwrap()
    }
}

fn claims(changes: Value) -> Value {
    let mut claims = json!({"iss": "issuer", "aud": ["api"], "sub": "ann", "exp": get_current_timestamp() + 600});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    claims
}

fn bearer(token: &str) -> Call {
    Call::get("/").header("authorization", &format!("Bearer {token}"))
}

#[tokio::test]
async fn each_subject_has_a_bucket_and_all_invalid_tokens_share_one() {
    let issuer = Issuer::new("a");
    let jwt = format!("jwt: {{issuer: issuer, audiences: [api], jwks: '{}'}}", issuer.jwks());
    let sidecar = sidecar(&format!(
        "{jwt}, limits: [{{name: a, limit: 2, per: 1h, key: [{{jwtClaim: sub}}]}}]"
    ))
    .await;
    assert_eq!(admitted(3, sidecar.inbound(), || Call::get("/")).await, 2);
    let signed_with_public_key = jsonwebtoken::encode(
        &Header::default(),
        &claims(json!({})),
        &EncodingKey::from_secret(issuer.jwks().as_bytes()).unwrap(),
    );
    for invalid in [
        "junk".into(),
        Issuer::new("a").token(json!({})),
        issuer.token(json!({"exp": get_current_timestamp() - 120})),
        issuer.token(json!({"exp": null})),
        issuer.token(json!({"nbf": get_current_timestamp() + 600})),
        issuer.token(json!({"aud": "other"})),
        issuer.token(json!({"iss": "other"})),
        signed_with_public_key.unwrap(),
    ] {
        assert_eq!(bearer(&invalid).to(sidecar.inbound()).await.status, 429, "{invalid}");
    }
    for (changes, expected) in
        [(json!({}), 2), (json!({"jti": "another token"}), 0), (json!({"sub": "bob"}), 2)]
    {
        let token = issuer.token(changes);
        assert_eq!(admitted(3, sidecar.inbound(), || bearer(&token)).await, expected);
    }
}

#[tokio::test]
async fn a_rotated_key_is_fetched_and_the_old_one_stops_counting() {
    let (old, new) = (Issuer::new("old"), Issuer::new("new"));
    let published = Arc::new(Mutex::new(old.jwks()));
    let document = published.clone();
    let keys = serve_app(move |_| {
        std::future::ready(Response::new(Full::new(Bytes::from(document.lock().unwrap().clone()))))
    })
    .await;
    let jwt = format!("jwt: {{issuer: issuer, audiences: [api], jwksUrl: 'http://{keys}/keys'}}");
    let sidecar = sidecar(&format!(
        "{jwt}, limits: [{{name: strangers, limit: 0, per: 1s, match: [{{authenticated: false}}]}}]"
    ))
    .await;
    let (old_token, new_token) = (old.token(json!({})), new.token(json!({})));
    let passes = async |token| bearer(token).to(sidecar.inbound()).await.status == 200;

    eventually("the first key is fetched", async || passes(&old_token).await).await;
    *published.lock().unwrap() = "the issuer is broken".into();
    eventually("a fetch fails", async || {
        !passes(&new_token).await && sidecar.log().contains("cannot fetch the JWKS")
    })
    .await;
    assert!(passes(&old_token).await);
    *published.lock().unwrap() = new.jwks();
    eventually("the new key is fetched", async || passes(&new_token).await).await;
    assert!(!passes(&old_token).await);
}
