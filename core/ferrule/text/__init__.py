"""Text in and out of a model: its tokenizer, its chat template, and its replies."""

from ferrule.text.chat import ChatTemplate
from ferrule.text.delta import Delta, ToolCall, ToolCallPiece
from ferrule.text.options import ReplyOptions
from ferrule.text.replies import Replies
from ferrule.text.reply import Reply
from ferrule.text.tokenizer import Tokenizer

__all__ = [
    "ChatTemplate",
    "Delta",
    "Replies",
    "Reply",
    "ReplyOptions",
    "Tokenizer",
    "ToolCall",
    "ToolCallPiece",
]
