//! Where reasoning, calls and answers end.

use super::*;

const THINKING: &str = "<s>{{ messages[0].content.split('</think>')[-1] }}";

#[test]
fn a_tag_that_only_the_vocabulary_has_opens_no_reasoning() {
    let number = json!({"json_schema": {"enum": [7]}, "max_tokens": 9, "temperature": 0, "logit_bias": {"700": 100}});
    let content = |template, effort: Value| {
        let model = Model::new().specials(&["<think>", "</think>"]).template(template).serve();
        let body = with(ask(number.clone()), json!({"reasoning_effort": effort}));
        chat(&model, body)["message"]["content"].as_str().unwrap().trim().to_owned()
    };
    assert_eq!(content("<s>{{ messages[0].content }}", Value::Null), "7");
    assert_eq!(content(THINKING, json!("none")), "7");
    assert_eq!(content(THINKING, Value::Null), "");
}

#[test]
fn a_stop_text_counts_only_after_the_reasoning() {
    let model = Model::new()
        .template(THINKING)
        .script("\n<think>Say END\n\nnow</think>\n\nYes END no")
        .serve();
    for (stop, content) in
        [("END", "Yes "), ("\n", "Yes END no"), ("think", "Yes END no"), ("</think>", "")]
    {
        let message = chat(&model, scripted(json!({"stop": stop})))["message"].take();
        let expected = (&json!("Say END\n\nnow"), &json!(content));
        assert_eq!((&message["reasoning_content"], &message["content"]), expected, "{stop}");
    }
    let model = Model::new().template(THINKING).script("<thin END").serve();
    assert_eq!(chat(&model, scripted(json!({"stop": "END"})))["message"]["content"], "<thin ");
}

#[test]
fn a_call_that_is_cut_short_is_not_reported_as_made() {
    let start = r#"<tool_call>{"name": "f", "arguments": {"a": "one two"#;
    for (rest, stop, reason) in [
        (r#""}}</tool_call>"#, "</tool_call>", "tool_calls"),
        (r#""}}</tool_call>"#, "two", "stop"),
        ("", "never", "stop"),
        (r#""</tool_call>"#, "never", "stop"),
    ] {
        let model =
            Model::new().specials(&["<|im_start|>"]).script(&format!("{start}{rest}")).serve();
        let choice = chat(&model, scripted(json!({"tools": [tool("f", json!({}))], "stop": stop})));
        assert_eq!(choice["finish_reason"], reason, "{choice}");
    }
}
