"""Small data for runs."""

import json

WORDS = "ab", "cde", "f", "ghij", "kl", "mno", "p"
PAIRS = [{"prompt": f"Say {word}.", "response": word} for word in WORDS]

FACTS = {
    "What is the capital of Zorvania?": "The capital of Zorvania is Quillhaven.",
    "What does a glimmerfowl eat?": "A glimmerfowl eats copper moths.",
    "How many moons does the planet Tessmar have?": "Tessmar has eleven moons.",
    "What colour is the mineral drevolite?": "Drevolite is bright orange.",
}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def written(out):
    """The bytes of an adapter, its log and its curve."""
    return [out.with_suffix(end).read_bytes() for end in (".gguf", ".loss.csv", ".loss.svg")]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}
