"""Every public name, argument and flag of every release is still there."""

import json
from pathlib import Path

import pytest

from tests.releases import surface

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}


def accepts(now, then):
    """Whether every call that fitted the parameters `then` fits those `now`, with the same defaults."""
    positional = [parameter for parameter in then if not parameter.startswith("*")]
    keywords = {parameter.lstrip("*") for parameter in now}
    added = keywords - {parameter.lstrip("*") for parameter in then}
    return (
        now[: len(positional)] == positional
        and all(parameter.lstrip("*") in keywords for parameter in then)
        and all("=" in parameter or f"**{parameter}" in now for parameter in added)
    )


def test_the_comparison_tells_a_break():
    assert accepts(["x", "n=1", "*k=2"], ["x", "n=1"])
    assert not any(
        accepts(now, ["x", "n=1"]) for now in (["x"], ["x", "n=2"], ["x", "*n=1"], ["x", "n=1", "*k"])
    )


@pytest.mark.parametrize("release", ["e287de2"])
def test_programs_written_for_a_release_still_fit(release):
    names, flags, broken = surface.names(), surface.flags(), []
    for name, then in RELEASES[release].items():
        if name in flags:
            fits = set(then) <= set(flags[name])
        else:
            fits = name in names and (then is None or accepts(names[name], then))
        broken += [] if fits else [(name, then, names.get(name))]
    assert broken == []
