"""Lays a conversation's pictures out among its tokens. Nothing is encoded here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ferrule.engine.gallery import Gallery
from ferrule.engine.pictured import Encoding, Stretches, stretches_in, with_pictures
from ferrule.errors import ContextError
from ferrule.media.pictures import open_picture
from ferrule.nn.vision import Rows
from ferrule.text import ChatTemplate
from ferrule.text.pictures import Shown

Laid = tuple[Encoding, Sequence[str | Rows]]


def pictured_prompt(
    rendered: str,
    shown: Sequence[Shown],
    template: ChatTemplate,
    gallery: Gallery,
    token: int,
    context: int | None,
) -> list[int]:
    """`rendered` has a placeholder, whose id is `token`, for each picture that is `shown`."""
    laid, placeholder = list(_laid(shown, gallery, context)), gallery.placeholder
    first, *texts = rendered.split(placeholder)
    # Tokenized as one text, since a layout's line breaks may merge with those around it.
    pieces = [first]
    for (_, layout), text in zip(laid, texts, strict=True):
        pieces += [part if isinstance(part, str) else placeholder for part in layout] + [text]
    waiting = (each for picture in laid for each in stretches_in(*picture))
    ids: list[int] = []
    placed = []
    for id in template.ids("".join(pieces)):
        if id == token:
            shape, encoding, row = next(waiting)
            placed.append((len(ids), shape, encoding, row))
            ids += [token] * shape.count
        else:
            ids.append(id)
    return with_pictures(ids, Stretches.of(placed))


def _laid(shown: Sequence[Shown], gallery: Gallery, context: int | None) -> Iterator[Laid]:
    """It decodes no picture after the one that overflows the context."""
    rows = 0
    for number, (source, name) in enumerate(shown, 1):
        picture = open_picture(source, name=name)
        layout = gallery.layout(*picture.pixels.shape[:2])
        rows += sum(part.count for part in layout if isinstance(part, Rows))
        if context is not None and rows > context:
            which = "first picture takes" if number == 1 else f"first {number} pictures take"
            raise ContextError(
                f"The prompt's {which} {rows:,} tokens, and the context holds {context:,}. Show "
                "fewer pictures, or load the model with a larger context.",
                rows,
                context,
            )
        yield gallery.encoding(picture), layout
