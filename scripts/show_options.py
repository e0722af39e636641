"""For the API reference: `finetune` gets its keywords and their help at import, and not in its source."""

import inspect
from typing import Any

import griffe

from tljax.llm import finetune


class ShowOptions(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.path != f"{finetune.__module__}.finetune" or not func.docstring:
            return
        func.docstring.value = inspect.getdoc(finetune) or ""
        del func.parameters["options"]
        for name, own in inspect.signature(finetune).parameters.items():
            if name not in func.parameters:
                kind, annotation = griffe.ParameterKind.keyword_only, str(own.annotation)
                func.parameters.add(griffe.Parameter(name, annotation=annotation, kind=kind, default="None"))
