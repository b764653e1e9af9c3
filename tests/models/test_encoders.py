"""The encoders of Gemma 4, Qwen3.5 and DeepSeek-OCR, alone and with their text models."""

import functools
import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_ocr2.image_processing_pil_deepseek_ocr2 import (
    get_optimal_tiled_canvas,
)
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from ferrule import InputError, ModelError, ir, runtime
from ferrule.engine.projectors import run_graph, trace_projector
from ferrule.nn.vision import Rows
from ferrule.weights import open_checkpoint
from ferrule.weights.source import open_projector
from tests.cli.conftest import ferrule  # noqa: F401
from tests.models.deepseek_oracle import DeepseekOcr
from tests.models.encoder_cases import encoded, error, projector_of, shown
from tests.models.encoder_oracles import Gemma4, Qwen35, save_tokenizer
from tests.models.files import change_config
from tests.models.vision_oracles import assert_seen, noise, seen, user
from tests.weights.builders import write_json

GEMMA, E2B, QWEN, OCR = "gemma4", "gemma4_e2b", "qwen35", "deepseek_ocr"
_ORACLES = {
    GEMMA: Gemma4,
    E2B: functools.partial(Gemma4, kind="gemma4_text"),
    QWEN: Qwen35,
    OCR: DeepseekOcr,
}
_SIDES = 1, 2, 15, 16, 17, 48, 80, 100, 333, 480, 640, 641, 768, 1280, 1920, 3024, 4032, 8191


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """By name. No test may change its files."""
    return functools.cache(lambda name: _ORACLES[name](tmp_path_factory.mktemp(name)))


def traced(folder, change=lambda tensors: tensors, without=(), **keys):
    """The folder's projector, with other tensors, or other keys under `clip.vision.`."""
    tower = open_projector(folder)
    metadata = {**tower.metadata, **{f"clip.vision.{key}": value for key, value in keys.items()}}
    for key in without:
        del metadata[f"clip.vision.{key}"]
    changed = replace(tower, metadata=metadata, tensors=change(dict(tower.tensors)))
    return trace_projector(changed, open_checkpoint(folder))[0]


def zeros(name, *shape):
    return ir.constant(np.zeros(shape), name).origin


@pytest.mark.parametrize("members", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", [GEMMA, E2B, QWEN, "qwen35_moe", OCR])
def test_pictures_give_the_logits_of_the_oracle(case, members):
    group = {"devices": ["cpu"] * members} if members > 1 else {"prefill_chunk": 16}
    assert_seen(seen(case), "meta" if members > 1 else "cpu", **group)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((GEMMA, size) for size in [(1, 1), (84, 120), (211, 97), (4, 900), (700, 7)]),
        (E2B, (50, 70)),
        *((QWEN, size) for size in [(1, 1), (24, 40), (20, 28), (301, 199), (4, 800), (900, 5)]),
        *((OCR, size) for size in [(1, 1), (192, 101), (193, 100), (500, 510), (9, 1700)]),
    ],
)
def test_a_picture_gives_the_rows_of_the_oracle(oracle, name, size):
    projector, pixels = projector_of(oracle(name).folder), noise(*size)
    expected = oracle(name).rows(pixels)
    assert error(encoded(projector, pixels), expected) < 1e-4
    assert [x.count for x in projector.layout(*size) if isinstance(x, Rows)] == [len(expected)]


@pytest.mark.slow
def test_deepseek_ocr_at_its_publishers_sizes(tmp_path):
    oracle, pixels = DeepseekOcr(tmp_path, 1024, 640, 14), noise(700, 1300)
    rows = encoded(projector_of(tmp_path), pixels)
    assert len(rows) == 273 + 21 * 10
    assert error(rows, oracle.rows(pixels)) < 1e-4


def test_gemma4_scales_pictures_as_transformers_does(oracle):
    projector = traced(oracle(GEMMA).folder, without=["max_soft_tokens"])
    for size in itertools.product(_SIDES, repeat=2):
        expected = get_aspect_ratio_preserving_size(*size, 4, 280 * 9, 3)
        assert tuple(12 * cells for cells in projector.grid(*size)) == expected


@pytest.mark.parametrize(("least", "most"), [(64, 4096), (1, 1), (30, 30), (4, 100)])
def test_qwen35_scales_pictures_as_transformers_does(oracle, least, most):
    projector = traced(oracle(QWEN).folder, image_min_pixels=least * 64, image_max_pixels=most * 64)
    for size in itertools.product(_SIDES, repeat=2):
        if max(size) > 200 * min(size):
            with pytest.raises(InputError, match="too narrow"):
                projector.layout(*size)
            continue
        down, across = projector.grid(*size)
        assert (8 * down, 8 * across) == smart_resize(*size, 8, least * 64, most * 64)
        assert down * across <= projector.most_tokens


def test_qwen35_takes_at_most_4096_tokens_whatever_its_processor_allows(oracle):
    assert traced(oracle(QWEN).folder, image_max_pixels=1 << 24).grid(4000, 4000) == (64, 64)


def test_deepseek_ocr_tiles_pictures_as_transformers_does(oracle):
    projector = traced(oracle(OCR).folder, without=["preproc_tile_size"])
    for size in itertools.product(_SIDES, repeat=2):
        tiled = get_optimal_tiled_canvas(size, (640, 640), 2, 9)[::-1]
        assert projector.grid(*size) == (tiled if max(size) > 640 else (0, 0))


def test_a_picture_too_thin_for_a_line_of_the_overview_still_has_one(oracle):
    rows = encoded(projector_of(oracle(OCR).folder), noise(1, 2000))
    assert rows.shape == (3 * 28 + 21, 48)


def test_a_batch_of_tiles_equals_tiles_one_by_one(oracle):
    projector = projector_of(oracle(OCR).folder)
    _, batch = projector.runs(noise(400, 590))
    tiles, results = batch.inputs["pixels"], []
    assert batch.key == (6, 192)
    for key, parts in [(batch.key, [tiles]), ((1, 192), np.split(tiles, 6))]:
        graph = run_graph(projector, key)
        with runtime.compile(graph, "cpu", deterministic=True, threads=1) as compiled:
            results.append(np.concatenate([compiled(pixels=part)["rows"] for part in parts]))
    # Attention sums keys in chunks, whose edges depend on where in the batch a tile lies.
    assert error(*results) < 1e-5


def test_more_tiles_than_a_batch_holds_take_several(oracle):
    projector, pixels = traced(oracle(OCR).folder, preproc_max_tiles=12), noise(576, 768)
    assert [run.key for run in projector.runs(pixels)] == [(1, 256), (9, 192), (3, 192)]
    last = oracle(OCR).view(torch.tensor(pixels[-192:, -192:] / 127.5 - 1).float().permute(2, 0, 1))
    mosaic = encoded(projector, pixels)[: 9 * 13].reshape(9, 13, -1)
    assert error(mosaic[-3:, -4:-1], last.numpy()) < 1e-4


@pytest.mark.parametrize(("name", "plans"), [(GEMMA, 1), (QWEN, 1), (OCR, 9)])
def test_pictures_of_every_size_share_a_few_plans(oracle, name, plans):
    projector = projector_of(oracle(name).folder)
    sizes = [(200, 200 * ratio) for ratio in range(1, 12)] + [(200, 200), (30, 20)]
    assert len({run.key for size in sizes for run in projector.runs(noise(*size))}) <= plans


@pytest.mark.parametrize(("name", "rows"), [(GEMMA, 70), (E2B, 0)])
def test_without_a_key_only_a_gemma_with_per_layer_inputs_is_causal(oracle, name, rows):
    assert traced(oracle(name).folder, without=["bidirectional"]).both_ways == rows


@pytest.mark.parametrize("name", [E2B, QWEN, OCR])
def test_weights_in_bf16_lose_nothing(oracle, tmp_path, name):
    pixels, found = noise(130, 250), []
    for dtype in (torch.bfloat16, torch.float32):
        folder = shutil.copytree(oracle(name).folder, tmp_path / str(dtype))
        tensors = load_file(file := folder / "model.safetensors")
        save_file({key: x.bfloat16().to(dtype) for key, x in tensors.items()}, file)
        found.append(encoded(projector_of(folder), pixels))
    assert error(*found) < 1e-4


def test_deepseek_ocr_converts_with_its_template(ferrule, oracle, tmp_path):  # noqa: F811
    case, out = shown(oracle(OCR), (40, 50)), tmp_path / "model.gguf"
    assert ferrule("convert", case.source, out, "--type", "bf16").status == 0
    assert_seen(case._replace(source=out), "cpu", mmproj=case.source)


def test_a_picture_longer_than_gemmas_table_of_positions_is_refused(oracle):
    table = {(name := "v.position_embd.weight"): zeros(name, 2, 30, 32)}
    projector = traced(oracle(GEMMA).folder, lambda tensors: tensors | table)
    assert projector.grid(50, 50) == (8, 8)
    with pytest.raises(InputError, match=r"48 patches along a side, .* positions for 30"):
        projector.layout(50, 200)


@pytest.mark.parametrize("name", [GEMMA, QWEN, OCR])
def test_a_model_of_another_architecture_and_the_same_width_is_refused(oracle, name):
    text = open_checkpoint(folder := oracle(name).folder)
    other = replace(text, metadata={**text.metadata, "general.architecture": "qwen3"})
    with pytest.raises(ModelError, match="does not fit a qwen3 model"):
        trace_projector(open_projector(folder), other)


def test_deepseek_ocr_takes_and_shows_its_notation(tmp_path):
    ocr = DeepseekOcr(tmp_path)
    ocr.tokenizer.add_special_tokens(tags := ["<|grounding|>", "<|ref|>", "<td>"])
    save_tokenizer(tmp_path, ocr.tokenizer, ocr.bos, None)
    ids = [*map(ocr.tokenizer.token_to_id, tags)]
    with runtime.load(tmp_path, "cpu", threads=1) as model:
        for tag, id in zip(tags, ids, strict=True):
            forced = {"max_tokens": 2, "logit_bias": {id: 100}}
            reply = model.chat([user(noise(20, 20), "".join(tags))], **forced)
            assert (reply.prompt[-3:], reply.text) == (ids, 2 * tag)
        quoted = model.chat([user("<image>")], max_tokens=0).prompt
        assert ocr.tokenizer.token_to_id("<image>") not in quoted


def test_a_refused_picture_leaves_the_model_usable(oracle):
    with runtime.load(oracle(QWEN).folder, "cpu", threads=1) as model:
        with pytest.raises(InputError, match="201 x 1 is too narrow"):
            model.chat([user(noise(1, 201))], max_tokens=1)
        assert model.chat([user(noise(1, 200))], max_tokens=1, ignore_eos=True).tokens


@pytest.mark.parametrize("name", [pytest.param(GEMMA, marks=pytest.mark.slow), E2B, QWEN, OCR])
def test_a_missing_or_misshapen_tensor_is_an_error(oracle, name):
    folder = oracle(name).folder
    tower, text = open_projector(folder), open_checkpoint(folder)
    for key, weight in tower.tensors.items():
        if "blk." in key and "blk.0." not in key:
            continue
        rest = {other: x for other, x in tower.tensors.items() if other != key}
        *outer, width = weight.shape
        faults = [{key: zeros(key, *outer, width + 1)}, {key: zeros(key, 2, *weight.shape)}]
        # As in a text model, a linear layer may have no bias.
        for fault in faults if key.endswith(".bias") else [*faults, {}]:
            with pytest.raises(ModelError, match=r"as a projector: .*tensor") as caught:
                trace_projector(replace(tower, tensors=rest | fault), text)
            # Without the fused matrix, it looks for the separate ones.
            assert (key if fault else key.replace("attn_qkv", "attn_q")) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        (GEMMA, {"patch_size": 1 << 24}, r"v\.patch_embd\.weight has shape"),
        (GEMMA, {"block_count": 1 << 24}, r"no tensor v\.blk\.2\."),
        (GEMMA, {"block_count": 1}, "no place for"),
        (GEMMA, {"attention.head_count": 16}, "heads are 2 wide"),
        (GEMMA, {"attention.head_count": 5}, "5 heads do not divide"),
        (GEMMA, {"projector.scale_factor": 1 << 20}, "at most 65,536"),
        (GEMMA, {"max_soft_tokens": 0}, "max_soft_tokens is 0"),
        (QWEN, {"spatial_merge_size": 3}, r"mm\.0\.weight has shape"),
        (QWEN, {"spatial_merge_size": 1 << 24}, "at most 65,536"),
        (QWEN, {"image_max_pixels": "many"}, "image_max_pixels is 'many'"),
        (QWEN, {"image_std": [0, 0, 0]}, "image_std is"),
        (OCR, {"window_size": 1 << 20}, "window_size is 1048576"),
        (OCR, {"sam.head_count": 3}, "SAM's 3 heads do not divide"),
        (OCR, {"sam.block_count": 1 << 24}, r"no tensor v\.sam\.blk\.3\."),
        (OCR, {"preproc_tile_size": 100}, "preproc_tile_size is 100"),
        (OCR, {"preproc_image_size": 1 << 20}, "preproc_image_size is 1048576"),
        (OCR, {"preproc_min_tiles": 10}, "from 10 to 9 tiles"),
        (OCR, {"preproc_max_tiles": 1 << 24}, "from 2 to 16777216 tiles"),
    ],
)
def test_an_absurd_size_is_named(oracle, name, keys, message):
    with pytest.raises(ModelError, match=message):
        traced(oracle(name).folder, **keys)


@pytest.mark.parametrize(("name", "shape"), [(QWEN, (35, 32)), (OCR, (16, 24)), (OCR, (1, 24))])
def test_learned_positions_must_make_a_square(oracle, name, shape):
    table = {(key := "v.position_embd.weight"): zeros(key, *shape)}
    with pytest.raises(ModelError, match=f"has {shape[0]} rows.* square"):
        traced(oracle(name).folder, lambda tensors: tensors | table)


@pytest.mark.parametrize(
    ("name", "section", "changes"),
    [
        (GEMMA, "vision_config", {"hidden_activation": "silu"}),
        (GEMMA, "vision_config", {"num_key_value_heads": 1}),
        (GEMMA, "vision_config", {"num_hidden_layers": 10**9}),
        (QWEN, "vision_config", {"deepstack_visual_indexes": [1]}),
        (QWEN, "vision_config", {"temporal_patch_size": 1}),
        (QWEN, None, {"resample": 2}),
        (QWEN, None, {"rescale_factor": 1.0}),
        (OCR, "language_config", {"use_mla": True}),
        (OCR, "language_config", {"topk_method": "group_limited_greedy"}),
    ],
)
def test_a_setting_that_would_change_the_answer_is_named(oracle, tmp_path, name, section, changes):
    folder = shutil.copytree(oracle(name).folder, tmp_path / "model")
    if section:
        config = json.loads((folder / "config.json").read_text())
        change_config(folder, **{section: config[section] | changes})
    else:
        write_json(folder / "preprocessor_config.json", changes)
    with pytest.raises(ModelError, match=next(iter(changes))):
        runtime.load(folder, "cpu")
