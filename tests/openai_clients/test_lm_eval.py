"""lm-eval scores a multiple-choice task through the server, and through transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

#: The first choice is the right one.
QUESTIONS = {
    "What is the capital of Japan?": ["Tokyo", "Lisbon", "a large cheese"],
    "What do bees make?": ["honey", "glass", "thunder and lightning"],
    "How many legs has a spider?": ["eight", "two", "104"],
    "Which of these is a Swiss city?": ["Zürich", "São Paulo", "北京"],
    "What is 17 times 23?": ["391", "40", "100"],
    "What comes after Monday?": ["Tuesday", "Sunday", "March 🙂"],
    "Which planet is the largest?": ["Jupiter", "Mars", "the Earth"],
    "Who wrote Middlemarch?": ["George Eliot", "Jane Austen", "Shakespeare"],
}


def test_multiple_choice_has_transformers_scores(base_url, checkpoint, tmp_path):
    rows = [{"question": question, "choices": it} for question, it in QUESTIONS.items()]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    files = {"data_files": {"test": str(tmp_path / "rows.json")}, "cache_dir": str(tmp_path)}
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def evaluate(kind, **arguments):
        report = lm_eval.simple_evaluate(
            kind, arguments, ["quiz"], task_manager=tasks, batch_size=6, bootstrap_iters=0
        )
        scores = [it for sample in report["samples"]["quiz"] for it in sample["filtered_resps"]]
        return report["results"]["quiz"], *zip(*scores, strict=True)

    url = f"{base_url}/completions"
    metrics, scores, greedy = evaluate("local-completions", model=checkpoint, base_url=url)
    expected = evaluate("hf", pretrained=checkpoint, dtype="float32", device="cpu")
    print("largest difference:", max(abs(a - b) for a, b in zip(scores, expected[1], strict=True)))
    assert len(scores) == 24 and scores == pytest.approx(expected[1], abs=1e-3)
    assert (metrics, greedy) == (expected[0], expected[2])
    assert any(greedy) and 0 < metrics["acc,none"] < 1
