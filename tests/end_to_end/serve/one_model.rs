//! One language model: its queue, its connections and its failures.

use std::io::{self, Read};
use std::time::Instant;
use std::{fs, thread};

use serde_json::{Value, json};
use simgpu::harness::Simulator;

use super::harness::*;
use crate::fixtures::{self, *};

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
fn a_ruined_file_fails_health_until_it_is_mended() {
    let artifact = scratch("model.pt2", read(EXPORTED));
    let server = Server::of(&artifact.path, "");
    assert_eq!(server.get("/health").0, 200);
    fs::write(&artifact.path, "").unwrap();
    assert_eq!(server.post(TEXT, &json!({"prompt": "a"})).0, 503);
    assert_eq!((server.get("/health").0, server.metric("healthy")), (503, 0.0));
    fs::write(&artifact.path, read(PAGED)).unwrap();
    assert_eq!(server.get("/health").0, 200);
    assert_eq!(server.post(TEXT, &json!({"prompt": "a", "model": "unheard of"})).0, 200);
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
fn a_paged_model_keeps_its_halved_chunk_until_its_prompt_is_read() {
    let server = Server::of(&fixtures::path(PAGED), "--memory 1GiB --reserve 64KiB");
    assert_eq!(server.post(TEXT, &json!({"prompt": vec![5; 900], "max_tokens": 1})).0, 200);
    let log = server.log();
    assert_eq!(log.matches("trying a prefill chunk of 64").count(), 1, "{log}");
}

#[test]
fn a_template_that_does_not_compile_refuses_only_chats() {
    let folder = folder_of(&[("m.pt2", DYNAMIC)]);
    fs::write(folder.path().join("chat_template.jinja"), "{% for %}").unwrap();
    let server = Server::of(folder.path(), "");
    assert_eq!(server.complete("m").0, 200);
    let (status, answer) =
        server.post(CHAT, &json!({"messages": [{"role": "user", "content": "t1"}]}));
    assert!(status == 400 && answer.to_string().contains("syntax"), "{answer}");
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
    assert_eq!(response(server.send_bytes(half_a_body)).0, 408);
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
