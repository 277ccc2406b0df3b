//! A model that adds each input to a buffer, and answers with the sum.

use std::thread;
use std::time::Duration;

use super::harness::*;
use super::tensors::*;
use crate::answers::Answers;
use crate::fixtures::{self, BLOB};

#[test]
fn no_request_sees_what_another_has_left() {
    let server = Server::of(&fixtures::path(BLOB), "--served-model-name sum");
    (0..3).for_each(|_| server.assert_replays("sum", BLOB));
}

#[test]
fn with_the_flag_the_state_outlives_idleness_and_other_models() {
    let folder = folder_of(&[("sum.pt2", BLOB), ("other.so", QUANTIZED)]);
    let memory = memory_for(30 << 20, folder.path(), SMALL);
    let flags = format!("{SMALL} --memory {memory} --stateful --idle-timeout 1");
    let server = Server::of(folder.path(), &flags);
    // Neither a model that writes nothing nor the server's own trial call keeps one loaded.
    server.assert_replays("other", QUANTIZED);
    assert!(server.get("/v2/models/sum").1.contains("outputs"));
    server.assert_replays("other", QUANTIZED);

    let calls = Answers::of(&fixtures::path(BLOB)).calls();
    assert!(calls.len() > 1);
    for call in &calls {
        assert_answers(&server.infer("sum", &call.inputs).unwrap(), call);
        let (status, message) = server.infer("other", &recorded(QUANTIZED).inputs).unwrap_err();
        assert!(status == 503 && message.contains("hold a state"), "{message}");
        thread::sleep(Duration::from_millis(1400));
    }
    response(server.send("POST /v2/repository/models/sum/unload", "", ""));
    server.assert_replays("other", QUANTIZED);
    server.assert_replays("sum", BLOB);
}
