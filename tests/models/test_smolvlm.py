"""SmolVLM against transformers: its tiles, its prompt and its logits."""

import json
import shutil

import numpy as np
import pytest

from ferrule import ModelError, runtime
from ferrule.engine.projectors import trace_projector
from ferrule.nn.vision import Rows
from ferrule.weights import open_checkpoint
from ferrule.weights.source import open_projector
from tests.models.smolvlm_files import TILE, processed, tiny_processor
from tests.models.vision_oracles import assert_seen, noise, seen, user

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("chunk", [512, 7, 1])
def test_its_logits_are_those_of_transformers(chunk):
    assert_seen(seen("smolvlm"), "cpu", prefill_chunk=chunk)


@pytest.mark.parametrize("longest", [TILE, 40, 4 * TILE])
def test_its_tiles_and_markers_are_those_of_transformers(longest):
    folder, processor = seen("smolvlm").source, tiny_processor(longest)
    projector, _ = trace_projector(open_projector(folder), open_checkpoint(folder))
    projector.longest = longest
    sizes = np.random.default_rng(0).integers(4, 120, (25, 2)).tolist()
    for height, width in [*sizes, (64, 64), (33, 64), (4, 900), (900, 4), (1, 1)]:
        pixels = noise(height, width)
        expected = processor.image_processor(
            [[pixels]], input_data_format="channels_last", return_row_col_info=True
        )
        tiles = np.concatenate([run.inputs["pixels"] for run in projector.runs(pixels)])
        wanted = np.asarray(expected["pixel_values"][0]).transpose(0, 2, 3, 1)
        np.testing.assert_allclose(tiles, wanted, atol=1e-5)
        layout = projector.layout(height, width)
        text = "".join("<image>" * x.count if isinstance(x, Rows) else x for x in layout)
        assert text == processor.replace_image_token(expected, 0)


@pytest.mark.parametrize(
    ("key", "value"),
    [("do_image_splitting", False), ("resample", 3), ("image_std", "x"), ("size", 5)],
)
def test_a_processor_that_it_cannot_follow_is_refused(tmp_path, key, value):
    folder = shutil.copytree(seen("smolvlm").source, tmp_path / "model")
    settings = json.loads((path := folder / "processor_config.json").read_text())
    settings["image_processor"][key] = value
    path.write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=rf"processor_config.json: {key}.*mmproj=False"):
        runtime.load(folder, "cpu")
    runtime.load(folder, "cpu", mmproj=False).close()


@pytest.mark.slow
def test_the_real_model_sees_as_in_transformers():
    """A strip takes only four tiles and the overview."""
    import torch
    from PIL import Image, ImageDraw
    from transformers import AutoModelForImageTextToText, AutoProcessor

    picture = Image.new("RGB", (800, 190), "lightblue")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((20, 20, 170, 170), "red")
    draw.text((230, 40), "FERRULE", "black", font_size=110)
    messages = [user(np.asarray(picture), "What does the text say?")]
    with runtime.load(REAL, "cpu") as model:
        reply = model.chat(messages, temperature=0, max_tokens=12)
        ours = model.logits(reply.prompt + reply.tokens)[-len(reply.tokens) - 1 :]
    assert "ferrule" in reply.text.lower()
    inputs = processed(AutoProcessor.from_pretrained(REAL), messages)
    assert inputs["input_ids"][0].tolist() == reply.prompt
    oracle = AutoModelForImageTextToText.from_pretrained(REAL, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([[*reply.prompt, *reply.tokens]])
        theirs = oracle(ids, pixel_values=inputs["pixel_values"]).logits[0, -len(ours) :]
    p, q = theirs.log_softmax(-1), torch.tensor(ours).log_softmax(-1)
    assert (p.exp() * (p - q)).sum(-1).mean() < 1e-2
