from collections.abc import Sequence

def features() -> list[str]: ...

class Library:
    def __init__(self, path: str, /) -> None: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...
    def close(self) -> None: ...

class Argument:
    def __init__(
        self, buffer: int, offset: int, type: int, packed: bool, shape: Sequence[int], dim: int, /
    ) -> None: ...

class Executor:
    def add_call(
        self,
        library: Library,
        kernel: str,
        inputs: Sequence[Argument],
        outputs: Sequence[Argument],
        attrs: Sequence[float],
        /,
    ) -> None: ...
    def add_loop(self, count: Argument, index: Argument, limit: int, body: Executor, /) -> None: ...
    def run(self, pool: Pool, buffers: Sequence[int], extents: Sequence[int], /) -> None: ...
