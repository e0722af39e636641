"""The commands that open the fine-tuning page, as they are typed there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.reference
def test_from_a_spreadsheet_to_one_tuned_file(tmp_path, llama_cpp):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/finetuning.md").read_text("utf-8"), re.S)[1]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    folders = [Path(sys.executable).parent, Path(llama_cpp("llama-cli")).parent, os.environ["PATH"]]
    paths = {"PATH": os.pathsep.join(map(str, folders)), "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | paths, **pipes)
    print(done.stdout)
    assert done.returncode == 0, done.stderr

    base, adapted, merged = map(float, re.findall(r"^exact match.*: (.+)$", done.stdout, re.M))
    assert base < 0.05 and adapted > 0.8 and merged >= 0.95 * adapted
    assert (tmp_path / "tuned.gguf").stat().st_size <= 1.4 * (tmp_path / "smollm.gguf").stat().st_size
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert sum(line["answer"] == line["expected"] for line in answers) == round(merged * 50)
    assert "1991-08-24" in done.stdout
