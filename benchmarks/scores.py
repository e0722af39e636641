"""lm-eval on generated multiple choice with five examples in the prompt, beside its own `hf` back end."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks import peers
from benchmarks.timing import Row, race, seconds
from tljax import llm

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = 32
_THINGS = (
    "red apples",
    "wooden chairs",
    "old maps",
    "silver coins",
    "paper boats",
    "glass jars",
    "blue pens",
)
_PLACES = ("kitchen", "garden shed", "library", "attic", "workshop", "cellar", "school hall")


def questions(count: int, seed: int) -> list[dict[str, Any]]:
    generator, records = random.Random(seed), []
    for _ in range(count):
        things, places = generator.sample(_THINGS, 4), generator.sample(_PLACES, 4)
        facts = " ".join(f"The {a} are in the {b}." for a, b in zip(things, places, strict=True))
        asked, choices = generator.randrange(4), generator.sample(places, 4)
        record = {"facts": facts, "thing": things[asked], "choices": choices, "place": places[asked]}
        records.append(record | {"answer": choices.index(places[asked])})
    return records


def task(name: str, count: int, **settings: Any) -> dict[str, Any]:
    splits = {"train": questions(200, 0), "test": questions(count, 1)}
    data = datasets.DatasetDict({split: datasets.Dataset.from_list(own) for split, own in splits.items()})
    usual = {"task": name, "custom_dataset": lambda **_: data, "test_split": "test", "fewshot_split": "train"}
    return usual | settings


def multiple_choice(count: int, letters: bool, same_examples: bool, examples: int = 5) -> dict[str, Any]:
    """With `letters` and the same examples it is like MMLU, and with neither like ARC."""
    listed = "{% for choice in choices %}{{'ABCD'[loop.index0]}}. {{choice}}\n{% endfor %}" * letters
    return task(
        "letters" if letters else "texts",
        count,
        output_type="multiple_choice",
        doc_to_text="{{facts}}\nQuestion: Where are the {{thing}}?\n" + listed + "Answer:",
        doc_to_choice=list("ABCD") if letters else lambda doc: [f"In the {own}." for own in doc["choices"]],
        doc_to_target="answer",
        num_fewshot=examples,
        fewshot_config={"sampler": "first_n" if same_examples else "default"},
        metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
    )


def evaluated(back_end: Any, *tasks: dict[str, Any], **options: Any) -> dict[str, Any]:
    manager = TaskManager(include_defaults=False)
    given = [dict(own) for own in tasks]
    return lm_eval.simple_evaluate(back_end, tasks=given, task_manager=manager, bootstrap_iters=0, **options)


def fastest_peer(measure: Callable[[Callable[[], object]], float] = seconds) -> tuple[str, HFLM]:
    """By a short trial. bfloat16 is the faster type only where the processor has it."""
    trials, short = {}, multiple_choice(1, True, True, examples=1)
    for dtype in ("float32", "bfloat16"):
        peer = HFLM(REPOSITORY, dtype=dtype, device="cpu")
        evaluated(peer, short)
        trials[measure(lambda peer=peer: evaluated(peer, short))] = dtype, peer
    dtype, peer = trials[min(trials)]

    def in_batches(size: int) -> float:
        peer.batch_size_per_gpu = size
        return measure(lambda: evaluated(peer, multiple_choice(8, True, True)))

    peer.batch_size_per_gpu = size = min((1, 2, 8), key=in_batches)
    return f"hf in {dtype}, batches of {size}", peer


def run() -> Iterator[Row]:
    ours = llm.harness.Harness(*llm.load(peers.model_file("135M", "Q4_K_M"), "int8"), progress=False)
    name, peer = fastest_peer()
    for letters, same_examples, count in (
        (True, True, QUESTIONS),
        (True, False, QUESTIONS),
        (False, False, QUESTIONS // 2),
    ):
        own = multiple_choice(count, letters, same_examples)
        times = race(lambda own=own: evaluated(ours, own), lambda own=own: evaluated(peer, own), rounds=2)
        what = (
            f"{own['task']} as choices, after {'the same five' if same_examples else 'five random'} examples"
        )
        yield Row(f"lm-eval, {what}", "questions/s", count / times[0], name, count / times[1], ">= 2")
