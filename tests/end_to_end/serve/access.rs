//! Who may ask, and for what: the key, other origins' pages, and routes that do not exist.

use std::io;

use super::harness::*;
use crate::command::{aotload, assert_refused};
use crate::fixtures::{self, *};

#[test]
fn the_key_guards_all_but_health() {
    let server = Server::of(&fixtures::path(DEMO), "--api-key secret");
    assert_eq!(
        ["/health", "/metrics", "/v1/models"].map(|path| server.get(path).0),
        [200, 401, 401]
    );
    let with = |key| {
        response(server.send("GET /v1/models", &format!("Authorization: Bearer {key}\r\n"), "")).0
    };
    assert_eq!(["secre", "secret"].map(with), [401, 200]);
}

#[test]
fn a_key_is_taken_as_editors_save_it_or_is_refused() {
    let with_key = |key: &str| {
        let mut command = aotload("serve", &fixtures::path(DEMO), "");
        command.env("AOTLOAD_API_KEY", key);
        command
    };
    let server = Server::start(&mut with_key("\u{feff} secret \r\n"));
    let asked = server.send("GET /v2", "Authorization: Bearer secret\r\n", "");
    assert_eq!(response(asked).0, 200);
    let paths = ["/v2", "/v2/models/stories/ready", "/v2/health/live", "/v2/health/ready"];
    assert_eq!(paths.map(|path| server.get(path).0), [401, 401, 200, 200]);
    for key in ["", " \r", "two\nlines", "cl\u{e9}"] {
        assert_refused(with_key(key).args(["--port", "0"]), &["API key"]);
    }
}

#[test]
fn only_the_origins_that_are_named_may_read_answers() {
    let allowed = |server: &Server, route, origin: &str| {
        let headers = format!(
            "Origin: {origin}\r\nAccess-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization\r\n"
        );
        let text = io::read_to_string(server.send(route, &headers, "")).unwrap();
        let has = |header: &str| text.contains(&format!("access-control-allow-{header}\r\n"));
        let is_preflight = route.starts_with("OPTIONS");
        has(&format!("origin: {origin}")) && (!is_preflight || has("headers: authorization"))
    };
    let closed = Server::of(&fixtures::path(DEMO), "");
    let open =
        Server::of(&fixtures::path(DEMO), "--api-key key --cors-origin https://App.example:443/");
    for route in ["OPTIONS /v1/completions", TEXT] {
        assert!(allowed(&open, route, "https://app.example"), "{route}");
        assert!(!allowed(&open, route, "https://other.example"));
        assert!(!allowed(&closed, route, "https://app.example"));
    }
}

#[test]
fn a_foreign_page_can_neither_act_nor_rebind_its_name() {
    let status = |server: &Server, header: &str| {
        let headers = format!("{header}\r\nContent-Type: text/plain\r\n");
        response(server.send("POST /v2/repository/models/stories/unload", &headers, "")).0
    };
    let usual = Server::of(&fixtures::path(DEMO), "");
    let flags = "--allowed-host Proxy.example --cors-origin https://app.example";
    let behind_proxy = Server::of(&fixtures::path(DEMO), flags);
    for (header, expected) in [
        ("Origin: https://app.example", [403, 200]),
        ("Origin: null", [403, 403]),
        ("Host: proxy.EXAMPLE:443", [403, 200]),
        ("Host: localhost.other.example", [403, 403]),
        ("Host: localhost:8000", [200, 200]),
        ("Host: [::1]:8000", [200, 200]),
    ] {
        assert_eq!([&usual, &behind_proxy].map(|it| status(it, header)), expected, "{header}");
    }
}

#[test]
fn an_unknown_route_is_named_in_the_shape_of_its_protocol() {
    let server = Server::of(&fixtures::path(DEMO), "");
    let (status, answer) = server.post("POST /chat/completions", &().into());
    assert_eq!(
        (status, &answer["error"]["message"]),
        (404, &"there is no route POST /chat/completions".into())
    );
    assert_eq!(
        server.get("/v2/trace"),
        (404, r#"{"error":"there is no route GET /v2/trace"}"#.into())
    );
}
