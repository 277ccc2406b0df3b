//! Who may ask: the key, and which web pages and host names.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::Settings;
use crate::error::ApiError;

/// Those that a probe asks for without a key.
const PROBES: [&str; 3] = ["/health", "/v2/health/live", "/v2/health/ready"];

pub fn cors(origins: &[String]) -> Option<CorsLayer> {
    let allowed = match origins {
        [] => return None,
        _ if origins.iter().any(|it| it == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.iter().filter_map(|it| HeaderValue::from_str(it).ok())),
    };
    // A wildcard for the headers would not cover Authorization.
    let layer =
        CorsLayer::new().allow_origin(allowed).allow_headers(AllowHeaders::mirror_request());
    Some(layer.allow_methods([Method::GET, Method::POST]).expose_headers(Any))
}

pub fn check(settings: &Settings, request: &Request) -> Result<(), ApiError> {
    let text = |name| request.headers().get(name).map(|it| String::from_utf8_lossy(it.as_bytes()));
    // A browser sends a page's plain POST without asking first, and only hides the answer.
    if let Some(origin) = text(header::ORIGIN)
        && !settings.cors_origins.iter().any(|it| it == "*" || *it == origin)
    {
        let message = format!("pages from {origin} may call this server only with --cors-origin");
        return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
    }
    if let Some((names, host)) = settings.allowed_hosts.as_ref().zip(text(header::HOST))
        && !host.parse::<Authority>().is_ok_and(|it| is_allowed(it.host(), names))
    {
        let message = format!("this server answers as {host} only with --allowed-host");
        return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
    }
    if let Some(key) = settings.api_key.as_ref().filter(|_| !PROBES.contains(&request.uri().path()))
        && key.as_bytes().ct_ne(bearer_token(request).unwrap_or_default().as_bytes()).into()
    {
        let message = "the API key is wrong or missing";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
    }
    Ok(())
}

/// A page can point its own name at this machine, and then read the answers. It cannot do that
/// with an address or with `localhost`.
fn is_allowed(host: &str, names: &[String]) -> bool {
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || host.rsplit('.').next() == Some("localhost")
        || names.iter().any(|name| name == "*" || *name == host)
}

fn bearer_token(request: &Request) -> Option<&str> {
    let authorization = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
