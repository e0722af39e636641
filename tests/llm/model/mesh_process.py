"""One of two processes with two devices each: mesh_process ADDRESS INDEX DENSE EXPERTS RECURRENT."""

import sys

import jax
import numpy as np


def main(address, index, *folders):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    from tests.llm.model import test_meshes as checks
    from tljax import llm

    meshes = ("fsdp=4", checks.EXPLICIT), ("tensor=2,data=2", checks.AUTO), ("fsdp=2,tensor=2", checks.AUTO)
    for folder, settings in zip(folders, meshes, strict=True):
        mesh, (whole, tokenizer) = checks.make_mesh(*settings), llm.load(folder)
        model, adapter = llm.load(folder, mesh=mesh)[0], checks.trained_adapter(whole)
        assert not model.embedding.data.is_fully_addressable
        (loss, tokens), expected = checks.results(model, adapter), checks.results(whole, adapter)
        checks.assert_close(loss, expected[0])
        np.testing.assert_array_equal(tokens, expected[1])

    prompts, text = ["Hello", "the cat", "Hello"], "the cat " * 20
    answers = [llm.generate(own, tokenizer, prompts, raw=True, max_tokens=3) for own in (model, whole)]
    assert answers[0] == answers[1]
    checks.assert_close(*(llm.perplexity(own, tokenizer, text, 16) for own in (model, whole)))
    print(
        "a fresh seed drew", ascii(llm.generate(model, tokenizer, prompts, raw=True, max_tokens=8, seed=-1))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
