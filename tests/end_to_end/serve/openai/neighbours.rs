//! What one client's costly, slow or stalled request does to the others.

use std::io::Read;
use std::thread;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::super::harness::{RUNNING, short_completion};
use super::*;
use crate::fixtures::EXPORTED;

const TAKEN: &str = r#"allotted_bytes{place="bodies"}"#;

/// About 2 KiB of response for each token.
fn wordy(samples: usize, tokens: usize, streams: bool) -> String {
    let fields = json!({"n": samples, "max_tokens": tokens, "ignore_eos": true, "stream": streams,
        "logprobs": true, "top_logprobs": 20, "temperature": 1});
    ask(fields).to_string()
}

#[test]
fn a_short_request_does_not_wait_for_all_choices_of_another() {
    let server = Server::of(&fixtures::path(PAGED), "--parallel 2");
    let alone = server.complete("");
    let many = json!({"prompt": [1], "n": 128, "max_tokens": 900, "ignore_eos": true});
    let _many = server.send(TEXT, "", &many.to_string());
    server.await_metric(RUNNING, 1.0);
    assert_eq!((server.complete(""), server.metric(RUNNING)), (alone, 1.0));
}

#[test]
fn stalled_uploads_give_way() {
    let server = Server::of(&fixtures::path(PAGED), "--memory 160MiB --max-body-size 16MiB");
    let capacity = server.metric(r#"budget_bytes{place="bodies"}"#);
    let start = format!("{TEXT} HTTP/1.0\r\nContent-Length: 16000000\r\n\r\n");
    let stalled =
        [(); 2].map(|()| server.send_bytes(start.clone() + &" ".repeat(capacity as usize / 2)));
    server.await_metric(TAKEN, capacity);
    assert_eq!(server.complete("").0, 200);
    drop(stalled);
    server.await_metric(TAKEN, 0.0);
}

#[test]
fn a_queued_stream_gets_its_headers_and_a_comment() {
    let server = Server::of(&fixtures::path(EXPORTED), "");
    let many = json!({"prompt": [1], "n": 128, "max_tokens": 9999, "ignore_eos": true});
    let many = server.send(TEXT, "", &many.to_string());
    server.await_metric(RUNNING, 1.0);
    let mut queued =
        server.send(TEXT, "", &with(short_completion(""), json!({"stream": true})).to_string());
    let mut start = Vec::new();
    while !start.ends_with(b": queued\n\n") {
        assert_eq!(queued.by_ref().take(1).read_to_end(&mut start).unwrap(), 1);
    }
    assert!(start.starts_with(b"HTTP/1.0 200"));
    drop(many);
    assert!(!chunks_in(&std::io::read_to_string(queued).unwrap()).is_empty());
}

#[test]
fn a_client_that_reads_slowly_gets_all_of_its_answer_even_after_a_signal() {
    let mut server = Server::of(&fixtures::path(PAGED), "--read-timeout 2");
    let mut client = server.send(CHAT, "", &wordy(8, 600, false));
    let mut text = vec![0];
    client.read_exact(&mut text).unwrap();
    // SAFETY: it is our own child.
    unsafe { libc::kill(server.process.id() as i32, libc::SIGTERM) };
    for _ in 0..70 {
        client.by_ref().take(20_000).read_to_end(&mut text).unwrap();
        thread::sleep(Duration::from_millis(100));
    }
    client.read_to_end(&mut text).unwrap();
    assert!(text.len() > 5 << 20 && text.ends_with(b"}}}"), "{}", text.len());
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn no_memory_for_a_stack_is_a_503() {
    let server = Server::of(&fixtures::path(PAGED), "--threads 2");
    assert_eq!(server.post(TEXT, &json!({"prompt": "a", "max_tokens": 0})).0, 200);
    server.cap_memory(6 << 20);
    for fields in [json!({"max_tokens": 1}), json!({"guided_choice": ["a"]})] {
        let (status, answer) = server.post(CHAT, &ask(fields));
        assert_eq!((status, &answer["error"]["code"]), (503, &json!("out_of_memory")), "{answer}");
    }
}

#[test]
fn a_soak_of_costly_patterns_logprobs_and_slow_readers_stays_within_the_budget() {
    const BUDGET: u64 = 120 << 20;
    let flags = format!("--memory {BUDGET} --reserve 16MiB --kv-memory 2MiB --read-timeout 3");
    let server = &Server::of(&fixtures::path(PAGED), &flags);
    server.cap_memory(1 << 30);
    let alone = &server.complete("");
    let client = |seed| {
        let (mut random, mut unread) = (Xoshiro256PlusPlus::seed_from_u64(seed), Vec::new());
        let mut request = || {
            let (size, streams) = (1 << random.random_range(0..14), random.random_bool(0.5));
            let constrained =
                |fields| server.post(CHAT, &with(ask(fields), json!({"max_tokens": 9}))).0;
            match random.random_range(0..7) {
                0 => constrained(json!({"guided_regex": r"\w".repeat(size)})),
                1 => constrained(
                    json!({"json_schema": {"type": "string", "pattern": r"\p{L}".repeat(size)}}),
                ),
                2 => constrained(json!({"guided_regex": format!("[ab]*a[ab]{{{size}}}")})),
                3 => {
                    unread.push(server.send(CHAT, "", &wordy(16, 250, streams)));
                    200
                }
                4 => {
                    let scored = json!({"prompt": vec![2; 200], "echo": true, "logprobs": 20, "n": size.min(128), "max_tokens": 0});
                    unread.push(server.send(TEXT, "", &scored.to_string()));
                    200
                }
                _ => match server.complete("") {
                    (429, _) => 429,
                    answer => (assert_eq!(&answer, alone), 200).1,
                },
            }
        };
        Vec::from_iter((0..20).map(|_| request()))
    };
    let statuses = thread::scope(|scope| {
        let clients = [0, 1, 2, 3].map(|seed| scope.spawn(move || client(seed)));
        clients.map(|it| it.join().unwrap()).concat()
    });
    let count = |status| statuses.iter().filter(|&&it| it == status).count();
    let (counts, peak) = ([200, 400, 413, 429].map(count), server.kernel_count("VmHWM"));
    eprintln!(
        "{counts:?} of the statuses 200, 400, 413 and 429; resident peak: {peak} of {BUDGET}"
    );
    assert!(counts.iter().sum::<usize>() == statuses.len() && counts[2] > 0, "{statuses:?}");
    assert!(peak <= BUDGET);
    server.await_metric(TAKEN, 0.0);
    assert_eq!(&server.complete(""), alone);
}
