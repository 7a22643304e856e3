"""The log's line for each request. It holds no prompt and no reply."""

from __future__ import annotations

import difflib
import functools
import logging
import re
from collections.abc import Collection, Sequence

from starlette.types import Scope

from sfi_gguf.chat.events import Result
from sfi_gguf.server.errors import ApiError, log

# Where a message may start to quote the request: at a quote or a bracket, or after "not".
_QUOTING = re.compile(r"""(?<!\w)b?['"]|, not | \(|\n""")


def log_refusal(scope: Scope, error: ApiError) -> None:
    level = logging.WARNING if error.status == 403 else logging.INFO  # a browser hides the response from its page
    cause = error.cause or _QUOTING.split(str(error), maxsplit=1)[0]
    log.log(level, "%s %d %s: %s", _route(scope), error.status, error.code, _plain(cause))


def log_ignored(what: str, names: Sequence[str], known: Collection[str] = ()) -> None:
    """Once for each name, and only a request's first few."""
    for name in names[:32]:
        _log_ignored(what, name[:60], tuple(known))


@functools.lru_cache(256)
def _log_ignored(what: str, name: str, known: tuple[str, ...]) -> None:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    log.warning("the %s %a is ignored%s", what, name, f"; did you mean {close[0]!r}?" if close else "")


def log_outcome(scope: Scope, outcome: object, seconds: float) -> None:
    results = [each for each in outcome if isinstance(each, Result)] if isinstance(outcome, list) else []
    for told in [*map(_told, results)] or ["done"]:
        log.info("%s 200 in %.1f s, %s", _route(scope), seconds, told)


def _told(result: Result) -> str:
    cached = f"{result.cached_tokens:,} cached"
    if left := result.divergence:
        place = "" if left.message is None else f", in or after messages[{left.message}]"
        cached += f"; it left a cached text of {left.cached:,} after {left.shared:,}{place}"
    prompt = f"{result.prompt_tokens:,} tokens ({cached}) in {result.prompt_seconds:.1f} s"
    return (
        f"{result.finish_reason}: prompt {prompt}, reply {result.reply_tokens:,} tokens at {result.reply_speed:.1f}/s"
    )


def _route(scope: Scope) -> str:
    return _plain(scope["path"][:100])


def _plain(text: str) -> str:
    return text[:300].encode("unicode_escape").decode()
