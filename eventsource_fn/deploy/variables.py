"""Check the URLs in a function's variables."""

from __future__ import annotations

from collections.abc import Iterator

from ..app.manifest import Manifest
from ..brokers import DEAD_LETTER_SCHEMES, PUBLISH_SCHEMES
from ..runtimes.host import DEAD_LETTERS, EMIT_TO
from ..stores import SCHEMES as STORE_SCHEMES
from ..stores import VARIABLE as DEDUPE_STORE
from .findings import Finding, known
from .functions import Function
from .template import text_of

URL_SCHEMES = {
    DEAD_LETTERS: DEAD_LETTER_SCHEMES,
    EMIT_TO: PUBLISH_SCHEMES,
    DEDUPE_STORE: STORE_SCHEMES,
}


def check_variable(app: Manifest, function: Function, name: str) -> Iterator[Finding]:
    if name == DEDUPE_STORE and not app.dedupe_handlers:
        return
    value = known(function.variable(name), name)
    starts = tuple(f"{scheme}://" for scheme in URL_SCHEMES[name])
    fix = f"set {name} to a URL that starts with one of {', '.join(starts)}"
    if name == DEDUPE_STORE and not value:
        problem = f"{app.dedupe_handlers[0]} has dedupe but no store, so every event fails"
        yield Finding("loss", function.name, problem, fix)
    elif value and not text_of(value).startswith(starts):
        yield Finding("loss", function.name, f"the function cannot start with this {name}", fix)
