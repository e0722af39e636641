"""The back end for lm-eval, beside lm-eval's own `hf` back end."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.llm.tiny_models import write_tiny_model
from tljax import llm

WITHOUT_LM_EVAL = """
import sys
sys.modules["lm_eval"] = None
from tljax import llm
llm.harness
"""
LONG = "The cat sat on the mat, and the dog slept by the door. " * 3


def test_the_missing_extra_is_named():
    done = subprocess.run([sys.executable, "-c", WITHOUT_LM_EVAL], capture_output=True, text=True)
    assert "line 5, in <module>" in done.stderr and "pip install '.[harness]'" in done.stderr


def requests(*arguments):
    return [SimpleNamespace(args=own, task_name="task") for own in arguments]


@pytest.fixture(scope="module")
def both(smollm_folder):
    from lm_eval.models.huggingface import HFLM

    ours = llm.harness.Harness(*llm.load(smollm_folder), progress=False)
    return ours, HFLM(str(smollm_folder), dtype="float32", device="cpu", batch_size=4)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return llm.load(write_tiny_model(tmp_path_factory.mktemp("harness") / "tiny.gguf"))


@pytest.mark.reference
def test_all_three_kinds_of_task_score_as_with_hf(both):
    from benchmarks.scores import evaluated, multiple_choice, task

    generation = {
        "doc_to_text": "{{facts}}\nThe {{thing}} are in the",
        "doc_to_target": "place",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 5},
        "filter_list": [
            {"name": "trim", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
        ],
    }
    tasks = (
        multiple_choice(2, letters=False, same_examples=True, examples=1),
        task("rolling", 2, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="facts"),
        task("generation", 4, output_type="generate_until", **generation),
    )
    got, expected = (evaluated(own, *tasks) for own in both)
    for name in ("texts", "rolling", "generation"):
        figures = {key: own for key, own in expected["results"][name].items() if isinstance(own, float)}
        assert figures and {key: got["results"][name][key] for key in figures} == pytest.approx(
            figures, rel=1e-4
        )
        ours, theirs = (
            np.array([sample["resps"] for sample in own["samples"][name]]) for own in (got, expected)
        )
        assert ours.ravel().tolist() == pytest.approx(theirs.ravel().tolist(), abs=1e-3)


@pytest.mark.reference
def test_boundaries_and_long_requests_score_as_with_hf(both, monkeypatch):
    monkeypatch.setattr(both[0], "max_length", 16)
    monkeypatch.setattr(both[1], "_max_length", 16)
    pairs = [
        ("", "Hello"),
        ("1, 2, 3, ", "4,"),
        ("The ca", "t sat"),
        ("Hi<|im_end|>\n", "é 猫"),
        (LONG, "The"),
    ]
    with pytest.warns(UserWarning, match="1 of 5 requests are longer than 16 tokens"):
        got, expected = (own.loglikelihood(requests(*pairs)) for own in both)
    np.testing.assert_allclose(got, expected, atol=1e-3)
    assert {is_greedy for _, is_greedy in got} == {False, True}
    np.testing.assert_allclose(*(own.loglikelihood_rolling(requests((LONG,))) for own in both), atol=1e-3)
    # The model answers the second with a control token, which is not shown.
    asked = [(text, {"max_gen_toks": 4}) for text in (LONG, "<|im_start|>user\nHi<|im_end|>\n")]
    with pytest.warns(UserWarning, match="1 of 2 requests"):
        got, expected = (own.generate_until(requests(*asked)) for own in both)
    assert got == expected and got[1].startswith("assistant")


@pytest.mark.reference
def test_chats_are_written_as_by_hf(both):
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "In the "}]
    for arguments in ((chat[:1],), (chat, False)):
        assert both[0].apply_chat_template(*arguments) == both[1].apply_chat_template(*arguments)
    assert both[0].chat_template(True) == both[1].chat_template(True)


@pytest.mark.reference
@pytest.mark.slow
def test_a_run_with_a_chat_template_is_answered_from_its_cache(tmp_path, monkeypatch):
    from benchmarks.scores import evaluated, multiple_choice

    harness = llm.harness.Harness(*llm.load(write_tiny_model(tmp_path / "a.gguf", context_length=512)))
    options = {"apply_chat_template": True, "use_cache": str(tmp_path / "cache")}
    first = evaluated(harness, task := multiple_choice(2, False, True, examples=1), **options)["samples"]
    assert first["texts"][0]["arguments"][0][0].count("<|im_start|>assistant") == 2
    monkeypatch.setattr(harness, "model", None)
    assert evaluated(harness, task, **options)["samples"] == first


@pytest.mark.reference
@pytest.mark.slow
def test_generation_settings_are_honoured_or_refused(tiny):
    harness, kept = llm.harness.Harness(*tiny), []
    harness.set_cache_hook(SimpleNamespace(add_partial=lambda *entry: kept.append(entry)))
    greedy, sampled = {"max_gen_toks": 6}, {"max_gen_toks": 6, "do_sample": True, "temperature": 2.0}
    asked = [("Hello", own) for own in (greedy, sampled, sampled, sampled | {"top_k": 1})]
    answers = harness.generate_until(requests(*asked))
    assert len(set(answers)) == 3 and answers[0] == answers[3]
    assert kept == [("generate_until", asked[0], answers[0])]
    for settings, message in (({"num_beams": 4} | greedy, "'num_beams'"), ({}, "lower its max_gen_toks")):
        with pytest.raises(ValueError, match=message):
            harness.generate_until(requests(("Hello", settings)))


@pytest.mark.reference
@pytest.mark.slow
def test_a_run_that_fails_has_cached_its_earlier_blocks(tiny, monkeypatch):
    monkeypatch.setattr(llm.harness, "_BLOCK_TOKENS", 1)
    model = tiny[0].with_hooks({"embed": lambda x, positions: x / (positions < 8)[..., None]})
    harness, kept = llm.harness.Harness(model, tiny[1]), []
    harness.set_cache_hook(SimpleNamespace(add_partial=lambda *entry: kept.append(entry)))
    with pytest.raises(ValueError, match="NaN"):
        harness.loglikelihood(requests(("z" * 12, "x"), ("a", "b")))
    assert kept == [
        ("loglikelihood", ("a", "b"), (pytest.approx(llm.loglikelihood(*tiny, [("a", "b")])[0]), False))
    ]
