//! `aotload serve`, over plain HTTP on loopback. `tests/torch/test_server.py` has OpenAI's client.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use simgpu::harness::Simulator;

use crate::command::{self, aotload, generate};
use crate::fixtures::{self, *};

struct Server {
    process: Child,
    address: String,
    log: BufReader<ChildStderr>,
}

impl Server {
    fn of(artifact: &Path, flags: &str) -> Self {
        Self::start(&mut aotload("serve", artifact, flags))
    }

    fn start(command: &mut Command) -> Self {
        // SAFETY: it only makes a system call. A shell's background job would ignore the signal.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut process = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let (mut log, mut line) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        log.read_line(&mut line).unwrap();
        let address = line.trim().split_once("http://").expect(&line).1.to_owned();
        assert!(address.starts_with("127.0.0.1:"));
        Self { process, address, log }
    }

    /// A CUDA fixture on the simulator, with that much memory on the GPU.
    fn simulated(simulator: &Simulator, artifact: &str, budget: &str) -> Self {
        let vocabulary = Value::from_iter((0..VOCABULARY).map(|id| (format!("t{id}"), id)));
        let file = json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
        let tokenizer = scratch("t.json", file.to_string());
        let mut command = simulator.command(env!("CARGO_BIN_EXE_aotload"));
        command.arg("serve").arg(fixtures::path(artifact));
        command.arg("--tokenizer-path").arg(&tokenizer.path);
        Self::start(command.args(["--reserve", "0", "--device-memory", budget]))
    }

    /// Ends it, and gives what it has printed since it began to serve.
    fn log(mut self) -> String {
        self.process.kill().unwrap();
        io::read_to_string(&mut self.log).unwrap()
    }

    fn send_bytes(&self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// HTTP 1.0 has no chunks, and ends a response by closing.
    fn send(&self, route: &str, header: &str, body: &str) -> TcpStream {
        let len = body.len();
        self.send_bytes(&format!("{route} HTTP/1.0\r\nContent-Length: {len}\r\n{header}\r\n{body}"))
    }

    fn get(&self, path: &str) -> (u16, String) {
        response(self.send(&format!("GET {path}"), "", ""))
    }

    fn post(&self, route: &str, body: &Value) -> (u16, Value) {
        let (status, body) = response(self.send(route, "", &body.to_string()));
        (status, serde_json::from_str(&body).expect(&body))
    }

    fn metric(&self, name: &str) -> f64 {
        let (metrics, start) = (self.get("/metrics").1, format!("aotload_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&start)).expect(&metrics).parse().unwrap()
    }

    fn await_metric(&self, name: &str, value: f64) {
        let started = Instant::now();
        while self.metric(name) != value {
            assert!(started.elapsed().as_secs() < 60, "{name} is not {value}");
        }
    }

    /// Starts the longest and slowest answer that there can be.
    fn occupy(&self, streams: bool) -> TcpStream {
        let body = json!({"prompt": [1], "max_tokens": 9999, "ignore_eos": true, "stream": streams,
            "top_k": 0, "repetition_penalty": 1.1, "presence_penalty": 2});
        self.send(TEXT, "", &body.to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

const TEXT: &str = "POST /v1/completions";
const CHAT: &str = "POST /v1/chat/completions";
const RUNNING: &str = r#"requests{state="running"}"#;
const WAITING: &str = r#"requests{state="waiting"}"#;

fn response(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.into())
}

fn streamed_text(events: &str) -> String {
    let chunks = events.strip_suffix("data: [DONE]\n\n").expect(events).split_terminator("\n\n");
    let chunks = chunks.map(|it| serde_json::from_str::<Value>(&it["data: ".len()..]).unwrap());
    chunks.map(|it| it["choices"][0]["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_completion_is_what_generate_gives() {
    let expected = command::json(&mut generate(&fixtures::path(DEMO), "--prompt Once --seed 7"));
    let server = Server::of(&fixtures::path(DEMO), "");
    let (status, answer) = server.post(
        TEXT,
        &json!({"prompt": "Once", "seed": 7, "max_tokens": 200, "unheard_of": 1, "n": 1}),
    );
    assert_eq!((status, &answer["choices"][0]["text"]), (200, &expected["text"]));
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");
    assert_eq!(answer["usage"]["completion_tokens"], command::tokens(&expected).len());
    assert_eq!(answer["usage"]["prompt_tokens"], expected["prompt_tokens"]);
    assert_eq!(
        server.metric(r#"weight_bytes{place="mapped"}"#),
        expected["load"]["weight_bytes"].as_f64().unwrap()
    );
}

#[test]
fn bad_requests_get_errors_in_openais_shape() {
    let server = Server::of(&fixtures::path(DEMO), "--max-body-size 8KiB");
    let hello = json!([{"role": "user", "content": "a"}]);
    for (route, body, status, parameter) in [
        (TEXT, json!([]), 400, None),
        (TEXT, json!({}), 400, Some("prompt")),
        (TEXT, json!({"prompt": ["a", "b"]}), 400, Some("prompt")),
        (TEXT, json!({"prompt": [768]}), 400, Some("prompt")),
        (TEXT, json!({"prompt": vec![1; 257], "stream": true}), 400, Some("prompt")),
        (TEXT, json!({"prompt": "a", "max_tokens": -1}), 400, Some("max_tokens")),
        (TEXT, json!({"prompt": "a", "temperature": "hot"}), 400, Some("temperature")),
        (TEXT, json!({"prompt": "a", "top_p": 1.5}), 400, Some("top_p")),
        (TEXT, json!({"prompt": "a", "logit_bias": {"768": 1}}), 400, Some("logit_bias")),
        (TEXT, json!({"prompt": "a", "logprobs": 0}), 400, Some("logprobs")),
        (TEXT, json!({"prompt": "a".repeat(9000)}), 413, None),
        (CHAT, json!({"messages": hello, "n": 2}), 400, Some("n")),
        (CHAT, json!({"messages": hello, "tools": [{}]}), 400, Some("tools")),
        (
            CHAT,
            json!({"messages": hello, "response_format": {"type": "json_object"}}),
            400,
            Some("response_format"),
        ),
        (CHAT, json!({"messages": []}), 400, Some("messages")),
        (CHAT, json!({"messages": [{"role": "</s>", "content": "a"}]}), 400, Some("messages")),
        (
            CHAT,
            json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
            400,
            Some("messages"),
        ),
        ("POST /v1/embeddings", json!({}), 404, None),
        ("POST /health", json!({}), 405, None),
    ] {
        let (found, answer) = server.post(route, &body);
        assert_eq!((found, answer["error"]["param"].as_str()), (status, parameter), "{answer}");
        assert!(answer["error"]["message"].is_string() && answer["error"]["type"].is_string());
    }
    assert_eq!(server.post(CHAT, &json!({"messages": hello})).0, 200);
}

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
fn a_full_queue_gives_429_and_a_client_that_leaves_frees_its_place_and_the_model() {
    let server = Server::of(&fixtures::path(EXPORTED), "--queue-size 1");
    for (round, streams) in [(1.0, true), (2.0, false)] {
        let running = server.occupy(streams);
        server.await_metric(RUNNING, 1.0);
        let waiting = server.occupy(streams);
        server.await_metric(WAITING, 1.0);
        assert_eq!(server.post(TEXT, &json!({"prompt": "a"})).0, 429);
        drop(waiting);
        server.await_metric(WAITING, 0.0);
        drop(running);
        server.await_metric(RUNNING, 0.0);
        assert_eq!(server.metric("abandoned_total"), round);
    }
}

#[test]
fn a_signal_lets_the_accepted_requests_finish() {
    [libc::SIGTERM, libc::SIGINT].into_iter().for_each(assert_finishes_after);
}

fn assert_finishes_after(signal: i32) {
    let mut server = Server::of(&fixtures::path(EXPORTED), "");
    let clients = [server.occupy(true), server.occupy(true)];
    server.await_metric(WAITING, 1.0);
    // SAFETY: it is our own child.
    unsafe { libc::kill(server.process.id() as i32, signal) };
    assert!(
        clients
            .map(response)
            .iter()
            .all(|(_, events)| events.contains(r#""finish_reason":"length""#))
    );
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_model_that_cannot_recover_fails_health() {
    let artifact = scratch("model.pt2", read(EXPORTED));
    let server = Server::of(&artifact.path, "");
    assert_eq!(server.get("/health").0, 200);
    fs::write(&artifact.path, "").unwrap();
    assert_eq!(server.post(TEXT, &json!({"prompt": "a"})).0, 503);
    assert_eq!((server.get("/health").0, server.metric("healthy")), (503, 0.0));
}

#[test]
fn running_out_of_memory_fails_one_request() {
    let simulator = Simulator::new("--kernels skip");
    let server = Server::simulated(&simulator, "cuda/2.11-bf16.pt2", "120KiB");
    for _ in 0..2 {
        let (status, answer) = server.post(TEXT, &json!({"prompt": [1, 2, 3]}));
        assert_eq!((status, answer["error"]["code"].as_str()), (503, Some("out_of_memory")));
        assert_eq!(server.get("/health").0, 200);
    }
}

#[test]
fn a_chunk_that_was_halved_for_one_request_is_whole_again_for_the_next() {
    let simulator = Simulator::new("--kernels skip");
    let server = Server::simulated(&simulator, "cuda/2.16-f32-embedded.so", "600KiB");
    for _ in 0..2 {
        let (status, answer) = server.post(TEXT, &json!({"prompt": vec![5; 150], "max_tokens": 1}));
        // Calls of half the length have filled the cache, so none of it is exact.
        let reused = &answer["usage"]["prompt_tokens_details"]["cached_tokens"];
        assert_eq!((status, reused), (200, &json!(0)), "{answer}");
    }
    let log = server.log();
    assert_eq!(log.matches("trying a prefill chunk of 64").count(), 2, "{log}");
}

#[test]
fn bad_tokens_have_their_codes_and_name_the_model_without_its_path() {
    let server = Server::of(&fixtures::path(DEMO), "");
    for (prompt, code, message) in [
        (
            vec![1; 257],
            "context_length_exceeded",
            "the prompt has 257 tokens, and the context of stories holds 256",
        ),
        (vec![768], "invalid_value", "token 768 is out of range: stories has a vocabulary of 768"),
    ] {
        let error = &server.post(TEXT, &json!({"prompt": prompt})).1["error"];
        assert_eq!((&error["code"], &error["message"]), (&json!(code), &json!(message)));
    }
}

#[test]
fn a_client_that_stalls_is_dropped_and_its_connection_goes_to_the_next() {
    let server = Server::of(&fixtures::path(DEMO), "--max-connections 1 --read-timeout 1");
    for start in ["", "GET /health HTTP/1.1\r\nHost: "] {
        let started = Instant::now();
        let stalled = server.send_bytes(start);
        assert_eq!(server.get("/health").0, 200);
        assert!((1..30).contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
        assert_eq!(io::read_to_string(stalled).unwrap(), "");
    }
    let half_a_body = format!("{TEXT} HTTP/1.0\r\nContent-Length: 2\r\n\r\n{{");
    assert_eq!(response(server.send_bytes(&half_a_body)).0, 408);
}

#[test]
fn waiting_for_the_model_is_not_stalling() {
    let server = Server::of(&fixtures::path(EXPORTED), "--read-timeout 1");
    let started = Instant::now();
    assert_eq!(response(server.occupy(false)).0, 200);
    // So many that the last one waits well past the timeout.
    let count = (3.0 / started.elapsed().as_secs_f64()).ceil().min(60.0) as usize;
    let clients = Vec::from_iter((0..count).map(|_| server.occupy(true)));
    for client in clients {
        assert!(response(client).1.ends_with("data: [DONE]\n\n"));
    }
}

#[test]
fn each_of_32_clients_gets_the_answer_that_it_would_get_alone_and_memory_stays_flat() {
    let server = &Server::of(&fixtures::path(DEMO), "--prefill-chunk 8");
    let request = |client: usize, streams: bool| {
        let prompt = &"Once upon a time, there was a little cat named Tom. He lived in a big forest"
            [..20 + client];
        json!({"prompt": prompt, "seed": client, "temperature": 1.5, "max_tokens": 24, "stream": streams})
    };
    let text = |client| {
        server.post(TEXT, &request(client, false)).1["choices"][0]["text"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    // Another prompt between them leaves nothing to reuse.
    let alone = &Vec::from_iter(
        (0..32).map(|client| (server.post(TEXT, &json!({"prompt": [9]})), text(client)).1),
    );
    let crowd = || {
        thread::scope(|scope| {
            for (client, expected) in alone.iter().enumerate() {
                scope.spawn(move || {
                    match client % 4 {
                        0 => drop(server.occupy(true).read(&mut [0; 200])),
                        1 => assert_eq!(response(server.send(TEXT, "", "{\"prompt")).0, 400),
                        _ => {}
                    }
                    let found = match client % 3 {
                        0 => streamed_text(
                            &response(server.send(TEXT, "", &request(client, true).to_string())).1,
                        ),
                        _ => text(client),
                    };
                    assert_eq!(&found, expected);
                });
            }
        });
        server.metric(r#"host_bytes{kind="private"}"#)
    };
    let private = Vec::from_iter((0..8).map(|_| crowd()));
    eprintln!("private bytes after each round: {private:?}");
    assert!(private[7] - private[1] < 1e6);
    assert!(server.metric(r#"tokens_total{kind="cached"}"#) > 0.0);
}

#[test]
fn format_2_answers_side_by_side_as_it_does_alone_and_keeps_each_clients_pages() {
    let server = Server::of(&fixtures::path(PAGED), "--parallel 3");
    let body = |client: u32| {
        let prompt = Vec::from_iter(100 * client..100 * client + 40);
        json!({"prompt": prompt, "seed": client, "temperature": 1, "max_tokens": 150})
    };
    let sent =
        Vec::from_iter((0..5).map(|client| server.send(TEXT, "", &body(client).to_string())));
    let together = Vec::from_iter(sent.into_iter().map(response));
    for (client, (status, text)) in (0..).zip(together) {
        let (crowded, alone) =
            (serde_json::from_str::<Value>(&text).unwrap(), server.post(TEXT, &body(client)).1);
        assert_eq!((status, &crowded["choices"]), (200, &alone["choices"]));
        assert_eq!(alone["usage"]["prompt_tokens_details"]["cached_tokens"], 32);
    }
}
