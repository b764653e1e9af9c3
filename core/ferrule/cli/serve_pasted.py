"""Reads a command line that was written for llama-server, before `ferrule serve` parses it."""

import difflib
import re
from collections import deque
from typing import Any

from typer.core import TyperCommand

_SWITCHES = {"on": "--fit", "off": "--no-fit"}
_FLASH = "on", "off", "auto", "true", "false", "enabled", "disabled", "1", "0", "-1"
_ADVICE = {
    "--no-mmap --mlock --swa-full --no-warmup --no-context-shift --no-webui": "leave it out",
    "--cache-reuse": "leave it out; prefixes are always reused",
    "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx": (
        "leave it out; the model's file sets its RoPE"
    ),
    "--draft-max --draft-n --spec-draft-n-max": "use --n-max",
    "--draft-min --draft-n-min --spec-draft-n-min": "use --n-min",
    "--draft-p-min --spec-draft-p-min": "use --p-min",
    "--spec-type": "use --speculate",
    "--chat-template": "use --chat-template-file",
    "--grammar-file": "use --grammar @FILE",
    "--json-schema-file -jf": "use --json-schema @FILE",
    "--api-key-file": "use --api-key, or set FERRULE_API_KEY",
    "--device -dev --split-mode -sm --main-gpu -mg": "use --backend or --devices",
    "--reverse-prompt -r": "use --stop",
    "--log-file": "redirect standard error",
}


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params: list[Any] = self.get_params(ctx)
        known = {flag: x for x in params for flag in x.opts + x.secondary_opts if flag[0] == "-"}
        rest, plain, unknown = deque(args), [], []
        while rest and rest[0] != "--":
            word = rest.popleft()
            flag, following = word.partition("=")[0], rest[0] if rest else "-"
            if word == "--fit" and following in _SWITCHES:
                plain.append(_SWITCHES[rest.popleft()])
            elif word in ("-fa", "--flash-attn") and following not in _FLASH:
                plain += [word, "on"]  # Older llama-servers take no value.
            elif word in known and not known[word].is_flag and rest:
                plain += [word, rest.popleft()]
            elif re.fullmatch(r"--.+|-[A-Za-z][A-Za-z-]*", flag) and flag not in known:
                unknown.append(flag)
            else:
                plain.append(word)
        if unknown:
            lines = (f"\n  {flag}{_advice(flag, [*known])}" for flag in dict.fromkeys(unknown))
            ctx.fail(f"Ferrule lacks these flags:{''.join(lines)}")
        return super().parse_args(ctx, [*plain, *rest])


def _advice(flag: str, known: list[str]) -> str:
    """Only a near miss is taken for a slip: --no-mmap is not --no-mmproj."""
    advice = [text for flags, text in _ADVICE.items() if flag in flags.split()]
    advice += [f"did you mean {x}?" for x in difflib.get_close_matches(flag, known, 1, 0.88)]
    return f": {advice[0]}" if advice else ""
