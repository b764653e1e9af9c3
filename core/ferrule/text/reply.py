"""One reply, token by token: which tokens may come next, and what each one says."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.text.delta import Delta, ToolCall
from ferrule.text.options import ReplyOptions
from ferrule.text.stream import TextStream
from ferrule.text.tokenizer import Tokenizer


class Reply:
    def __init__(self, tokenizer: Tokenizer, options: ReplyOptions) -> None:
        self._stream = TextStream(tokenizer, options.stop or ())
        self._ends = () if options.ignore_eos else tokenizer.end_tokens
        self.ended = self.stopped = self.restricts = False
        self.tool_calls: list[ToolCall] = []

    def allowed(self) -> NDArray[np.bool_] | None:
        return None

    def push(self, token: int) -> Delta:
        if token in self._ends:
            self.ended = True
            return Delta()
        text = self._stream.push(token)
        self.stopped = self._stream.stopped
        return Delta(text)

    def flush(self) -> Delta:
        return Delta(self._stream.flush())


class Replies:
    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer

    def start(self, prompt: list[int], options: ReplyOptions, chat: bool) -> Reply:
        return Reply(self._tokenizer, options)
