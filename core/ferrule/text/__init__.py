"""Text in and out of a model: its tokenizer, its chat template, and streamed output."""

from ferrule.text.chat import ChatTemplate
from ferrule.text.stream import TextStream
from ferrule.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]
