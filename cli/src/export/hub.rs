//! Asks Hugging Face about a model, with the settings of its Python client. The exporter does the
//! downloading.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow};
use ureq::Agent;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{Certificate, TlsConfig};

use crate::terminal::failure::with_help;

pub const MAIN: &str = "main";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// What can be exported has one of these.
pub const CONFIGS: [&str; 2] = ["config.json", ADAPTER_CONFIG];
const MOST_REDIRECTS: usize = 5;
/// The token may go to these too, if a mirror sends a request on.
const HUB_HOSTS: [&str; 3] = ["huggingface.co", "hf.co", "hub-ci.huggingface.co"];
const TOKEN_VARIABLES: [&str; 2] = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];

pub enum Failure {
    /// The hub has not answered the question.
    Unreachable(anyhow::Error),
    Refused(anyhow::Error),
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Unreachable(error) | Failure::Refused(error)) = failure;
        error
    }
}

/// Checks a flag's value.
pub fn revision(text: &str) -> Result<String, &'static str> {
    let is_part = |it: &str| !it.is_empty() && !it.starts_with('.');
    text.split('/').all(is_part).then(|| text.into()).ok_or("expected a branch, a tag or a commit")
}

/// The first of these variables that is set.
fn setting(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| env::var(name).ok());
    values.map(|it| it.trim().to_owned()).find(|it| !it.is_empty())
}

fn is_on(names: &[&str]) -> bool {
    setting(names).is_some_and(|it| ["1", "ON", "YES", "TRUE"].contains(&&*it.to_uppercase()))
}

/// What one of these variables names, or else `name` in the client's own folder.
fn place(names: &[&str], name: &str) -> Option<PathBuf> {
    let expanded = |text: String| match text.strip_prefix("~/").zip(env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => text.into(),
    };
    let usual = || Some(aotload::cache_of_all_programs()?.join("huggingface"));
    let home = || setting(&["HF_HOME"]).map(expanded).or_else(usual);
    setting(names).map(expanded).or_else(|| Some(home()?.join(name)))
}

fn token() -> Result<Option<String>> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return Ok(None);
    }
    let given = setting(&TOKEN_VARIABLES);
    let (None, Some(path)) = (&given, place(&["HF_TOKEN_PATH"], "token")) else { return Ok(given) };
    match fs::read_to_string(&path) {
        Ok(saved) => Ok(Some(saved.trim().to_owned()).filter(|it| !it.is_empty())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("{} cannot be read", path.display())),
    }
}

/// The token that `hf auth login` saves expires. Each use of `hf` renews it, if that can be done.
fn renewed_token() -> Option<String> {
    Command::new("hf").args(["auth", "whoami"]).output().ok()?;
    token().ok()?
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|it| it.is_ascii_hexdigit())
}

/// The commit, if the Python client has already downloaded something of this revision.
pub fn downloaded(name: &str, revision: &str) -> Option<String> {
    let models = place(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], "hub")?;
    let folder = models.join(format!("models--{}", name.replace('/', "--")));
    let commit = fs::read_to_string(folder.join("refs").join(revision));
    let commit = commit.as_deref().map_or(revision, str::trim);
    let is_there = CONFIGS.iter().any(|it| folder.join("snapshots").join(commit).join(it).exists());
    (is_commit(commit) && is_there).then(|| commit.into())
}

/// The commit that `revision` is now, if this user may download its configuration.
pub fn commit_of(name: &str, revision: &str) -> Result<String, Failure> {
    if is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]) {
        let problem = format!("{name} has not been downloaded, and the hub is set to be offline");
        return Err(Failure::Refused(with_help(problem, "unset HF_HUB_OFFLINE, or give a folder")));
    }
    let endpoint = setting(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    let endpoint = endpoint.trim_end_matches('/');
    let token = token().map_err(Failure::Refused)?;
    let unreachable = |cause: String| {
        let problem = format!("{endpoint} cannot be asked for {name}: {cause}");
        Failure::Unreachable(with_help(
            problem,
            "check the network, HTTPS_PROXY and HF_ENDPOINT, or give a folder",
        ))
    };
    let ask = |token: Option<&str>| {
        let about = |file| {
            let url = format!("{endpoint}/{name}/resolve/{}/{file}", escaped(revision));
            head(&url, token).map_err(|error| unreachable(error.to_string()))
        };
        let response = about("config.json")?;
        if response.status() == StatusCode::NOT_FOUND {
            about(ADAPTER_CONFIG)
        } else {
            Ok(response)
        }
    };
    let mut response = ask(token.as_deref())?;
    let is_saved = token.is_some() && setting(&TOKEN_VARIABLES).is_none();
    if is_saved && response.status() == StatusCode::UNAUTHORIZED {
        // A public model needs none.
        let again = ask(renewed_token().filter(|it| Some(it) != token.as_ref()).as_deref())?;
        if again.status() != StatusCode::UNAUTHORIZED {
            response = again;
        }
    }
    let status = response.status();
    let log_in = if token.is_some() {
        "check that your token may read it"
    } else {
        "set HF_TOKEN or run `hf auth login`"
    };
    let (problem, help) = match (header(&response, "x-error-code"), status) {
        (Some("GatedRepo"), _) => (
            format!("{name} is gated, and you have no access to it yet"),
            format!("ask for access at {endpoint}/{name}, then {log_in}"),
        ),
        (Some("RevisionNotFound"), _) => (
            format!("{name} has no revision {revision}"),
            "give --revision a branch, a tag or a commit".into(),
        ),
        (Some("EntryNotFound"), _) => (
            format!("{name} has no config.json"),
            "name a model for transformers, not a GGUF".into(),
        ),
        (_, StatusCode::UNAUTHORIZED) if token.is_some() && is_about_token(&response) => (
            format!("{endpoint} does not accept your token"),
            "set HF_TOKEN to a valid one, or run `hf auth login`".into(),
        ),
        // A mirror may not say which of the two it lacks.
        (None, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) if revision != MAIN => (
            format!("{endpoint} has no model {name} with a revision {revision}"),
            "check the spelling of both".into(),
        ),
        (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => (
            format!(
                "{name} is no file or folder here, and no model that you can see at {endpoint}"
            ),
            format!("check the spelling; if the model is private, {log_in}"),
        ),
        _ => {
            let commit = header(&response, "x-repo-commit").filter(|it| is_commit(it));
            let commit = commit.filter(|_| status.is_success() || status.is_redirection());
            let cause = || unreachable(format!("its answer, {status}, names no commit"));
            return commit.map(String::from).ok_or_else(cause);
        }
    };
    Err(Failure::Refused(with_help(problem, help)))
}

fn header<'a, T>(response: &'a Response<T>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_about_token<T>(response: &Response<T>) -> bool {
    header(response, "x-error-message")
        .is_some_and(|it| it.contains("credentials") || it.contains("expired"))
}

fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

/// Follows a model that was renamed, but not the redirect to a file's content: the answer before
/// that one has the commit.
fn head(url: &str, token: Option<&str>) -> Result<Response<ureq::Body>> {
    let (agent, first) = (agent(), url.parse::<Uri>()?);
    let mut uri = first.clone();
    for _ in 0..=MOST_REDIRECTS {
        let mut request = agent.head(&uri);
        if let Some(token) = token.filter(|_| may_see_token(&uri, &first)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call()?;
        let goes_on =
            response.status().is_redirection() && header(&response, "x-repo-commit").is_none();
        let Some(location) = header(&response, "location").filter(|_| goes_on) else {
            return Ok(response);
        };
        uri = if location.starts_with('/') {
            let mut parts = uri.into_parts();
            parts.path_and_query = Some(location.parse()?);
            Uri::from_parts(parts)?
        } else {
            location.parse()?
        };
    }
    Err(anyhow!("it redirects too often"))
}

fn may_see_token(uri: &Uri, first: &Uri) -> bool {
    let is_hub =
        HUB_HOSTS.iter().any(|it| uri.host().is_some_and(|host| host.eq_ignore_ascii_case(it)));
    let is_secure = uri.scheme_str() == Some("https") && uri.port_u16().is_none_or(|it| it == 443);
    is_hub && is_secure || (uri.scheme(), uri.authority()) == (first.scheme(), first.authority())
}

/// It takes its proxy from the environment, and trusts the system's certificates.
fn agent() -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    #[expect(deprecated, reason = "it lacks post-quantum key exchange; see Cargo.toml")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(roots.iter().map(|it| Certificate::from_der(it).to_owned()).into())
        .unversioned_rustls_crypto_provider(Arc::new(provider));
    let seconds = setting(&["HF_HUB_ETAG_TIMEOUT"]).and_then(|it| it.parse::<u16>().ok());
    Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_global(Some(Duration::from_secs(seconds.unwrap_or(10).into())))
        .user_agent(concat!("aotload/", env!("CARGO_PKG_VERSION")))
        .build()
        .new_agent()
}

#[test]
fn the_token_follows_a_redirect_only_within_the_mirror_and_to_the_hub() {
    let first = "https://mirror.test/a".parse().unwrap();
    let sees = |url: &str| may_see_token(&url.parse().unwrap(), &first);
    assert!(
        ["https://mirror.test/b", "https://huggingface.co/a", "https://HF.co:443/a"]
            .into_iter()
            .all(sees)
    );
    let others = [
        "http://mirror.test/",
        "http://huggingface.co/",
        "https://hf.co:8443/",
        "https://cdn.hf.co/",
        "https://hf.co@other.test/",
    ];
    assert!(!others.into_iter().any(sees));
}
