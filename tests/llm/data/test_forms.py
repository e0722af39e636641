"""Each field of a record is honoured, listed as unused, or refused by name."""

import json

import pytest

from tests.llm.data.reading import TOKENIZER, assistant, read_shown, shown, user
from tests.llm.text.tiny_tokenizers import make_tokenizer
from tests.llm.tiny_models import tokenizer_metadata
from tljax.llm import data

pytestmark = pytest.mark.filterwarnings("ignore::tljax.llm.data.DataWarning")

Q, A = user("q"), assistant("a")
SYSTEM = {"role": "system", "content": "s"}
ROUND, EARLIER = "user:q$assistant:«a$»", "user:p$assistant:«b$»"
SCHEMA = {"name": "f", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": SCHEMA}
CALL, CALL_AS_TEXT = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": '{"x": 1}'}
RESULT = {"role": "tool", "content": "r"}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


SAME = {
    ROUND: [
        {"Question": "q", " ANSWER ": "a"},
        {"query": "q", "response": "a", "history": []},
        {"input": "q", "output": "a"},
        *({"text": "q", name: "a"} for name in ("label", "summary", "target")),
        {"text": "q", "label": 3, "label_text": "a"},
        {"article": "q", "highlights": "a"},
        *({"question": "q", name: ["a", "b"]} for name in ("answer", "answers")),
        {"question": "q", "answers": "{'text': ['a', 'b'], 'answer_start': [0, 2]}"},
        {"instruction": "q", "input": "", "context": "", "output": "a"},
        {"prompt": "q", "completion": "a", "text": None},
        {"user": "q", "assistant": "a"},
        {"prompt": "q", "completion": "a", "label": True, "notes": ""},
        {"problem": "q", "solution": "a", "images": []},
        {"prompt": [Q], "completion": "a", "system": float("nan")},
        {"messages": [Q], "completion": "a"},
        {"messages": json.dumps([Q, A])},
        {"conversation": [{"role": "Human", "content": "q"}, {"role": "model", "content": "a", "weight": 1}]},
    ],
    "system:s$" + ROUND: [
        {"system": "s", "messages": [Q, A]},
        {"system": "s", "messages": [SYSTEM, Q, A]},
        {"System Prompt": "s", "question": "q", "response": "a"},
        {"system": "s", "prompt": [Q], "completion": [A]},
        {"conversations": sharegpt(("system", "s"), ("human", "q"), ("gpt", "a"))},
    ],
    "user:q\n\nc$assistant:«a$»": [
        {"instruction": "q", "context": "c", "response": "a"},
        {"question": "q", "context": "c", "answer": "a"},
        {"prompt": "q", "input": "c", "completion": "a"},
        {"question": "q", "Schema": "c", "answer": "a"},
        {"question": "q", "passage": "c", "label": "a"},
        {"question": "q", "passages": ["c"], "answer": "a"},
        {"instruction": "q", "text": "c", "output": "a"},
    ],
    "user:q\n\na$assistant:«a$»": [{"instruction": "q", "text": "a", "output": "a"}],
    "user:q\n\nq?$assistant:«a$»": [{"prompt": "q", "text": "q?", "completion": "a"}],
    "user:q\n\nit's\n\nc$assistant:«a$»": [
        {"question": "q", name: cell, "answer": "a"}
        for name in ("passages", "context")
        for cell in (["it's", "c"], """["it's", 'c']""", """["it's"\n 'c']""")
    ],
    "user:q\n\n['c']$assistant:«['a']$»": [{"instruction": "q", "input": "['c']", "answer": "['a']"}],
    "user:q\n\nA. x\nB. y$assistant:«y$»": [
        {"question": "q", "choices": "['x' 'y']", "answer": "1"},
        {"question": "q", "option_a": "x", "option_b": "y", "option_c": "", "answer": 1},
        {"question": "q", "choices": ["x", "y"], "answer": 1},
        {"question": "q", "options": '["x", "y"]', "answer": "1"},
        {"question": "q", "options": {"A": "x", "B": "y"}, "answer": "y"},
        {"question": "q", "choices": ["x", "y"], "label": 1},
        {"question": "q", "options": "A. x\nB. y", "answer": "y"},
    ],
    "user:q\n\nA. x\nB. y$assistant:«B$»": [
        {"question": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"},
        {
            "question": "q",
            "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}],
            "answer": "B",
        },
        {"question": "q", "A": "x", "B": "y", "C": "", "answer": "B"},
        {"question": "q", "Option A": "x", "Option B": "y", "Correct answer": "B"},
    ],
    "user:q\n\n1. x\n2. y$assistant:«1$»": [{"question": "q", "option1": "x", "option2": "y", "answer": 1}],
    "user:q\n\nA. 1\nB. 0$assistant:«0$»": [
        {"question": "q", "choices": ["1", "0"], "answer": answer} for answer in (1, "0")
    ],
    "user:q$assistant:«false$»": [{"text": "q", "label": False}],
    EARLIER + ROUND: [
        {"instruction": "q", "output": "a", "history": [["p", "b"]]},
        {"prompt": "q", "completion": "a", "history": [user("p"), assistant("b")]},
    ],
    "user:p$assistant:b$" + ROUND: [
        {"prompt": [user("p"), assistant("b"), Q], "completion": [A]},
        *(
            {"messages": [user("p"), assistant("b", **off), Q, A]}
            for off in ({"weight": 0}, {"train": False})
        ),
    ],
    "user:q$assistant:«<think>t</think>a$»": [
        *({"messages": [Q, A | {key: "t"}]} for key in ("reasoning_content", "reasoning", "thinking")),
        {"messages": [Q, assistant("<think>t</think>a")]},
        {"messages": [Q, assistant([{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}])]},
        {"question": "q", "reasoning": "t", "answer": "a"},
    ],
    f'tool {json.dumps(TOOL)};user:q$assistant:«f{{"x": 1}}$»tool:r$assistant:«a$»': [
        {"tools": [TOOL], "messages": [Q, assistant(None, tool_calls=[{"function": CALL}]), RESULT, A]},
        {"tools": [SCHEMA], "messages": [Q, {"role": "assistant", "tool_calls": [CALL_AS_TEXT]}, RESULT, A]},
        {
            "functions": [SCHEMA],
            "messages": [Q, assistant(None, function_call=CALL_AS_TEXT), RESULT | {"role": "function"}, A],
        },
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": sharegpt(
                ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "r"), ("gpt", "a")
            ),
        },
    ],
    "document d;mood calm;" + ROUND: [
        {"messages": [Q, A], "documents": [{"text": "d"}], "chat_template_kwargs": {"mood": "calm"}}
    ],
    "user:q$assistant:«42$»": [{"question": "q", "answer": 42}],
    "q«a$»": [{"segments": [{"text": "q", "label": False}, {"text": "a<|im_end|>", "label": True}]}],
    "«user:q$assistant:a$»": [{"text": "user:q<|im_end|>assistant:a" + end} for end in ("", "<|im_end|>")],
}


@pytest.mark.parametrize(("expected", "record"), [(text, each) for text in SAME for each in SAME[text]])
def test_a_field_is_honoured(expected, record):
    examples = data.read([record], TOKENIZER)
    assert [shown(example) for example in examples] == [expected]
    assert examples.unused == []


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": [Q, A], "image": "heron.jpg"}, "'image'"),
        ({"prompt": "q", "completion": "a", "Videos": ["v.mp4"]}, "'Videos'"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), A]}, "'image_url'"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "'weight' of 0.5"),
        ({"messages": [Q | {"train": True}, A]}, "'train'"),
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 0}]}]}, "'train_detail'"),
        ({"messages": [Q, A], "weight": 2}, "'weight'"),
        ({"prompt": "q", "completion": "a", "label": False}, "'label'"),
        ({"messages": [Q, A], "kto_tag": False}, "'kto_tag'"),
        ({"messages": [SYSTEM, Q, A], "system": "other"}, "'system' differs"),
        ({"messages": [Q, A], "context": "c"}, "'context'"),
        ({"text": "t", "system": "s"}, "'system'"),
        ({"prompt": "q", "answer": "a", "response": "b"}, "'answer' and 'response'"),
        ({"prompt": "q", "completion": "a", "rejected": "b"}, "'rejected'"),
        ({"id": None, "question": "q", "answer": None}, "'answer' is empty"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
        ({"prompt": "", "chosen": "The a", "rejected": "The b"}, "'prompt' is empty"),
        ({"Frage": "q", "chosen": "The a", "rejected": "The b"}, "prompt=Frage"),
        ({"prompt": "other", "chosen": [Q, A], "rejected": [Q, assistant("b")]}, "'prompt', which would not"),
        ({"prompt": " ", "completion": "a"}, "'prompt' is empty"),
        ({"prompt": "q", "completion": "", "summary": "s"}, "'completion' is empty"),
        ({"messages": [Q, assistant("")]}, "message 2, the assistant's, is empty"),
        ({"messages": [Q, A], "choices": ["x", "y"]}, "'choices' has no place"),
        ({"question": "q", "choices": ["x", "y"], "answer": 2}, "not an index from 0 to 1"),
        ({"instruction": "q", "source": "s", "target": "a"}, "'source', which would not"),
        ({"instruction": "q", "input": "", "text": "t", "output": "a"}, "'text', which would not"),
        *(
            ({"question": "q", "choices": choices, "answer": 1}, "'choices' is not a list")
            for choices in ("[10 20 30]", "('red', 'green')", "red|green|blue", "red\ngreen")
        ),
        ({"question": "q", "A": "x", "B": "", "C": "y", "D": "z", "answer": 2}, "choices or inputs"),
        (
            {"question": "q", "option_a": "x", "option_c": "y", "option_d": "z", "answer": 2},
            "choice is empty",
        ),
        ({"messages": [Q, A], "label": 0}, "an answer to avoid"),
        ({"question": "", "context": "c", "answer": "a"}, "'question' is empty"),
        ({"question": "q", "passage": "", "answer": "a"}, "'passage' is empty"),
        *(({"question": "q", "answers": none}, "'answers' is empty") for none in ([], {"text": []})),
        ({"question": "q", "answers": ["x", "y"], "correct_index": 1}, "'correct_index', which would not"),
        ({"question": "q", "choices": ["x", "y"], "answer": [0, 1]}, "'answer' should be a string"),
        ({"question": "q", "output": ["x", "y"]}, "'output' should be a string"),
        ({"text": "t", "rating": 5}, "`columns` prompt=text,completion=rating, or .*`columns` rating=$"),
        ({"conversations": sharegpt(("narrator", "q"), ("gpt", "a"))}, "message 1 has the role 'narrator'"),
        ({"messages": [Q, assistant(None, tool_calls=[CALL | {"arguments": "{"}])]}, "arguments"),
    ],
)
def test_a_field_is_refused_by_name(record, named):
    with pytest.raises(ValueError, match=f"^record 1: .*{named}"):
        data.read([record], TOKENIZER)


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": [Q, A], "tools": [TOOL]}, "'tools'"),
        ({"messages": [Q, A], "documents": [{"text": "d"}]}, "'documents'"),
        ({"messages": [Q, assistant("a", tool_calls=[CALL])]}, "'tool_calls'"),
        ({"messages": [Q, A | {"reasoning_content": "t"}]}, "reasoning"),
    ],
)
@pytest.mark.parametrize("has_template", [True, False])
def test_a_field_that_the_model_has_no_place_for(record, named, has_template):
    tokenizer = make_tokenizer(tokenizer_metadata, **{} if has_template else {"template": None})
    with pytest.raises(ValueError, match=named):
        data.read([record], tokenizer)


def test_unused_keys_are_listed_once():
    records = [{"id": n, "source": "s", "messages": [Q | {"name": "n"}, A | {"lang": "en"}]} for n in (1, 2)]
    assert data.read(records, TOKENIZER).unused == ["a message's name", "id", "source", "a message's lang"]


def test_an_unknown_column_stops_with_two_remedies_that_work():
    records = [{"question": "q", "Case notes": "c", "answer": "a"}]
    with pytest.raises(ValueError, match=r"`columns` 'context=Case notes', or .* `columns` 'Case notes='"):
        data.read(records, TOKENIZER)
    assert read_shown(records, columns={"context": "Case notes"}) == ["user:q\n\nc$assistant:«a$»"]
    for columns in ({"Case notes": ""}, {"prompt": "question"}):
        with pytest.warns(data.DataWarning, match="not used: Case notes"):
            assert read_shown(records, columns=columns) == [ROUND]


@pytest.mark.parametrize(
    ("record", "remedy", "prompt", "answer"),
    [
        ({"question": "q", "a": 10, "b": 5, "answer": 1}, "input=a,context=b", "q\n\n10\n\n5", "1"),
        ({"question": "q", "a": 5, "b": 5, "answer": 2.5}, "input=a,context=b", "q\n\n5\n\n5", "2.5"),
        ({"question": "q", "text": "q is in a.", "answer": "a"}, "context=text", "q\n\nq is in a.", "a"),
        ({"instruction": "q", "text": "### q ### a", "output": "a"}, "text=", "q", "a"),
        ({"question": "q", "options": "1) x 2) y", "answer": 1}, "context=options", "q\n\n1) x 2) y", "1"),
        *(
            ({"text": "t", name: 3}, f"prompt=text,completion={name}", "t", "3")
            for name in ("label_id", "class_id", "category")
        ),
        *(
            ({"instruction": "q", "source": "s", name: "a"}, "context=source", "q\n\ns", "a")
            for name in ("translation", "summary")
        ),
        ({"text": "t", "source": "s", "summary": "a"}, "context=source,passage=text", "s\n\nt", "a"),
        ({"user": "q", "text": "t", "output": "a"}, "prompt=user,passage=text", "q\n\nt", "a"),
        ({"user": "alice123", "text": "t", "sentiment": "a"}, "user=", "t", "a"),
        ({"instruction": "q", "text": "", "output": "a"}, "input=text", "q", "a"),
        ({"instruction": "", "input": "q", "output": "a"}, "instruction=", "q", "a"),
    ],
)
def test_an_unclear_record_stops_with_a_remedy_that_works(record, remedy, prompt, answer):
    with pytest.raises(ValueError, match=f"^record 1: .*`columns` {remedy}(,|$)"):
        data.read([record], TOKENIZER)
    columns = dict(pair.split("=") for pair in remedy.split(","))
    assert read_shown([record], columns=columns) == [f"user:{prompt}$assistant:«{answer}$»"]


def test_alpaca_s_text_is_left_out_of_every_record():
    records = [{"instruction": "q", "input": c, "output": "a", "text": f"# q # {c} # a"} for c in ("", "c")]
    assert read_shown(records) == [ROUND, "user:q\n\nc$assistant:«a$»"]


def test_squad():
    answers = {"text": ["a", "b"], "answer_start": [0, 2]}
    record = {"id": "1", "title": "T", "context": "a b", "question": "q", "answers": answers}
    for columns in (None, {"completion": "answers"}):
        assert read_shown([record], columns=columns) == ["user:q\n\na b$assistant:«a$»"]


@pytest.mark.filterwarnings("error")
def test_every_unused_column_but_an_id_gives_a_warning():
    record = {"ID": 1, "question": "q", "answer": "a"}
    assert data.read([record], TOKENIZER).unused == ["ID"]
    for name in ("Source", "category", "url", "question_id"):
        with pytest.warns(data.DataWarning, match=f"not used: ID, {name}$"):
            assert read_shown([record | {name: "x"}]) == [ROUND]


def test_columns_can_keep_a_labelled_text_a_text():
    for columns in ({"label": ""}, {"text": "text"}):
        assert read_shown([{"text": "t", "label": "a"}], columns=columns) == ["«t$»"]


def test_columns_name_fields_and_leave_them_out():
    record = {"German": "q", "English": "a", "answer": "other", "image": "heron.jpg"}
    columns = {"prompt": "german", "completion": "English", "image": ""}
    assert read_shown([record], columns=columns) == [ROUND]
    assert data.read([record], TOKENIZER, columns=columns).unused == ["answer", "image"]
    with pytest.raises(ValueError, match="nothing under 'rules'"):
        data.read([record], TOKENIZER, columns=columns | {"system": "rules"})
    with pytest.raises(ValueError, match="no field 'german'"):
        data.read([record], TOKENIZER, columns={"german": "prompt"})


B = assistant("b")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"instruction": "q", "input": "", "chosen": "a", "rejected": "b"},
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        {
            "conversations": sharegpt(("human", "q")),
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
    ],
)
def test_preference_pairs(record):
    examples = data.read([record], TOKENIZER)
    (pair,) = examples
    assert examples.are_pairs and set(examples.unused) <= {"prompt", "messages"}
    assert (shown(pair.chosen), shown(pair.rejected)) == (ROUND, "user:q$assistant:«b$»")


def test_a_pair_learns_only_where_it_differs():
    start = [user("p"), B, Q]
    (pair,) = data.read([{"system": "s", "chosen": [*start, A], "rejected": [*start, B]}], TOKENIZER)
    assert shown(pair.chosen) == "system:s$user:p$assistant:b$" + ROUND
    assert pair.chosen.prompt.tolist() == pair.rejected.prompt.tolist()


def test_a_prompt_comes_before_the_turns_that_both_sides_share():
    (pair,) = data.read([{"prompt": "p", "chosen": [B, Q, A], "rejected": [B, Q, B]}], TOKENIZER)
    assert list(map(shown, pair)) == [f"user:p$assistant:b$user:q$assistant:«{last}$»" for last in "ab"]


def test_the_prompt_of_two_texts_is_their_common_start():
    (pair,) = data.read([{"chosen": "Snow is white.", "rejected": "Snow is red."}], TOKENIZER)
    assert list(map(shown, pair)) == ["Snow is« white.$»", "Snow is« red.$»"]


def test_pairs_do_not_mix_with_other_records():
    with pytest.raises(ValueError, match=r"record 2: .*cannot be mixed"):
        data.read([{"prompt": "q", "chosen": "a", "rejected": "b"}, {"text": "t"}], TOKENIZER)


def test_a_pair_without_a_preference_is_left_out():
    examples = data.read([{"prompt": "q", "chosen": "a", "rejected": other} for other in "ab"], TOKENIZER)
    assert (len(examples), examples.skipped) == (1, 1)


def test_an_example_has_its_last_prompt_and_answer():
    messages = [user("p"), B, Q, A, user("thanks")]
    (example,) = data.read([{"messages": messages}], TOKENIZER)
    assert example.prompt.tolist() == TOKENIZER.encode_chat(messages[:3])
    assert example.answer.tolist() == [*TOKENIZER.encode("a"), TOKENIZER.eos_id]
    assert example.answer_text(TOKENIZER) == "a"


def test_an_answer_s_text_keeps_its_markers():
    segments = [{"text": "q", "label": False}, {"text": "<|im_start|>a<|im_end|>", "label": True}]
    assert data.read([{"segments": segments}], TOKENIZER)[0].answer_text(TOKENIZER) == "<|im_start|>a"


def test_only_a_text_record_can_spell_a_control_token():
    call = {"name": "f", "arguments": {"<|im_start|>": "<|im_start|>"}}
    messages = [user("<|im_start|>"), assistant(None, tool_calls=[call], reasoning="<|im_start|>")]
    records = [{"messages": messages, "tools": [{"name": "<|im_start|>"}]}, {"text": "<|im_start|>"}]
    (start,) = TOKENIZER.encode("<|im_start|>", special=True)
    examples = data.read(records, TOKENIZER)
    assert [start in example.tokens for example in examples] == [False, True]
    assert shown(examples[0]).count("<|im_start|>") == 5
