"""Tiny random models of each architecture, saved by transformers, with the logits that it gives."""

import copy
import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ferrule import ir, runtime
from ferrule.engine.step import PagedStep
from tests.models.adapters import peft_case
from tests.models.configs import ORACLES, SHARED
from tests.models.files import fusing, write_gguf
from tests.models.vision_oracles import VisionChecks
from tests.weights.builders import TOKENIZER, write_json

IDS = np.random.default_rng(0).integers(0, 50, 70).tolist()

_CLEAR_MARGIN = 1e-3
"""Between the last expert chosen and the first passed over, as a share of the scores' spread."""


class _Margins(torch.overrides.TorchFunctionMode):
    """Watches the routers, since rounding may decide a near tie either way."""

    least = np.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.topk:
            ranked, used = args[0].sort(descending=True).values, result.values.shape[-1]
            gaps = (ranked[..., used - 1] - ranked[..., used]) / ranked.std(-1)
            self.least = min(self.least, gaps.min().item())
        return result


def oracle_config(kind, **changes):
    values = {"model_type": kind} | SHARED | ORACLES[kind] | changes
    if "vocab_size_per_layer_input" in values:
        values["vocab_size_per_layer_input"] = values["vocab_size"]
    return AutoConfig.for_model(**copy.deepcopy(values))


def _randomise(oracle, model_type, dtype):
    """Leaves no 0 or 1, which would hide a tensor that is misread or not read at all."""
    adds_one = model_type.startswith(("gemma3", "qwen3_5"))
    for name, values in oracle.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            values.uniform_(0.5, 1.5)
        elif name.endswith(("sinks", "dt_bias")):
            values.normal_(0.0, 1.0)
        elif name.endswith("A_log"):
            values.uniform_(-4.0, 0.5)  # From heads that remember the prompt to ones that forget.
        elif name.endswith("conv1d.weight"):
            values.normal_(0.0, 0.5)
        elif "norm" in name.lower() and name.endswith("weight"):
            values.normal_(0.0 if adds_one and "linear_attn" not in name else 1.0, 0.15)
        else:
            values.normal_(0.0, 0.15)
        # Its attention has no scale. Without one here, float32 itself loses the answer.
        if model_type.startswith("gemma4") and "k_norm" in name:
            values *= len(values) ** -0.5
        if name.endswith("router.proj.weight"):
            values *= values.shape[-1] ** 0.5
        # So that the clamp at 7 acts.
        if model_type == "gpt_oss" and name.endswith("gate_up_proj"):
            values *= 4
        if model_type == "gpt_oss" and name.endswith("down_proj"):
            values /= 16
        values.copy_(values.to(dtype))


@torch.no_grad()
def randomised(oracle, dtype=torch.float32, adjust=lambda oracle: None, **inputs):
    """Draws weights that `dtype` holds. Gives the logits for `IDS`, or BERT's hidden states."""
    for seed in range(20):
        torch.manual_seed(seed)
        _randomise(oracle.eval(), oracle.config.get_text_config().model_type, dtype)
        adjust(oracle)
        with _Margins() as margins:
            output = oracle(torch.tensor([IDS]), **inputs)
        if margins.least > _CLEAR_MARGIN:
            return output[0][0].numpy()
    raise AssertionError("No seed gives routing that is clear of ties.")


def saved_oracle(folder, kind="llama", dtype=torch.float32, *, inputs=(), saving=(), **changes):
    """Saves a model in `folder`, as `dtype`, and gives its float32 answer for `IDS`."""
    builder = AutoModel if kind == "bert" else AutoModelForCausalLM
    oracle = builder.from_config(oracle_config(kind, **changes))
    expected = randomised(oracle, dtype, **dict(inputs))
    oracle.to(dtype).save_pretrained(folder, **dict(saving))
    if kind == "bert":
        word_piece().save(str(folder / "tokenizer.json"))
        write_pooling(folder, "mean_tokens")
    else:
        write_json(folder / "tokenizer.json", TOKENIZER)
    return expected


def word_piece():
    """Laid out as BERT's, with 50 tokens."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*"abcdefghijklmnopqrstuvw.,", *(f"##{letter}" for letter in "abcdefghiklmnoprstuw")]
    vocabulary = {piece: id for id, piece in enumerate(special + pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    return tokenizer


def write_pooling(folder, *modes, then=("Normalize",)):
    """The files that sentence-transformers adds to a folder."""
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(["Transformer", "Pooling", *then])
    ]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    flags = dict.fromkeys(["cls_token", "mean_tokens"], False) | dict.fromkeys(modes, True)
    pooling = {f"pooling_mode_{mode}": flag for mode, flag in flags.items()}
    write_json(folder / "1_Pooling" / "config.json", pooling)


def worst_error(source, expected, backend, *, steps=12, **options):
    """As a share of the spread: in prefill, and for `steps` tokens one by one, which pass the
    sliding window. Nothing may fall back. An encoder is held to its hidden states."""
    options = {"kv_type": "f32", "strict": True, "threads": 1, **options}
    errors = []
    for chunk, count in ((512, len(IDS)), (1, steps)):
        with runtime.load(source, backend, prefill_chunk=chunk, **options) as model:
            if model.info.architecture == "bert":
                (states,) = model._engine.pooled([IDS], lambda rows: rows)
                return np.abs(states - expected).max() / expected.std()
            errors.append(np.abs(model.logits(IDS[:count]) - expected[:count]).max())
    return np.max(errors) / expected.std()


def assert_logits(source, expected, backend, **options):
    assert worst_error(source, expected, backend, **options) < 1e-3


FUSED, PLACED = "qwen3_5_fused", "qwen3_5_placed"
CASES = (*ORACLES, FUSED, PLACED)

_COORDINATES = np.random.default_rng(1).integers(0, 40, (len(IDS), 3))
"""Time, height and width, as unlike as an image's."""
_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def saved_case(case):
    """Its source, which no test may change, and the answer of transformers."""
    folder = Path(_SCRATCH.name, case)
    if case == FUSED:
        expected = saved_oracle(folder, "qwen3_5_text")
        inputs = fusing("attn_qkv_gate", "attn_qkv", "attn_gate")
        gates = fusing("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        return write_gguf(folder, lambda tensors: gates(inputs(tensors))), expected
    if case == PLACED:
        axes = np.vstack([np.arange(len(IDS)), _COORDINATES.T])[:, None]
        return folder, saved_oracle(
            folder, "qwen3_5_text", inputs={"position_ids": torch.tensor(axes)}
        )
    return folder, saved_oracle(folder, case)


def assert_case(case, backend, **options):
    def placed(step):
        return ir.gather(ir.constant(_COORDINATES), step.positions)

    with pytest.MonkeyPatch.context() as patch:
        if case == PLACED:  # Text alone never sets the three apart.
            patch.setattr(PagedStep, "coordinates", property(placed))
        assert_logits(*saved_case(case), backend, **options)


_QUICK = {"gemma4_text", "gpt_oss", "qwen3_5_moe_text"}
"""Between them they have most of the ops. Software GPUs run the others with the slow tests."""


class ArchitectureChecks(VisionChecks):
    backend: str

    @pytest.mark.parametrize(
        "case", [pytest.param(x, marks=[] if x in _QUICK else pytest.mark.slow) for x in CASES]
    )
    def test_an_architecture_gives_the_logits_of_transformers(self, case):
        assert_case(case, self.backend, deterministic=True)

    @pytest.mark.parametrize(
        "case", ["llama", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)]
    )
    def test_an_adapter_gives_the_logits_of_peft(self, case):
        base, folder, expected = peft_case(case)
        assert_logits(base, expected, self.backend, deterministic=True, lora=folder, steps=2)

    @pytest.mark.slow
    def test_adapters_go_with_their_layers(self):
        base, folder, expected = peft_case("llama")
        options = {
            "deterministic": True,
            "gpu_layers": 1,
            "override": {r"1\.ffn_up\.weight$": "host"},
        }
        lora = [(folder, 0.25), (folder, 0.75)]
        assert_logits(base, expected, self.backend, lora=lora, steps=2, **options)

    def test_a_layer_reads_a_shared_cache_that_is_on_another_device(self):
        assert_case("gemma4_text", self.backend, deterministic=True, gpu_layers=3)

    @pytest.mark.slow
    @pytest.mark.parametrize(("members", "n_cpu_moe"), [(1, 2), (2, 0), (3, 1)])
    def test_a_hybrid_with_experts_is_split(self, members, n_cpu_moe):
        group = {"devices": [f"{self.backend}:0"] * members} if members > 1 else {}
        backend = "meta" if group else self.backend
        assert_case("qwen3_5_moe_text", backend, deterministic=True, n_cpu_moe=n_cpu_moe, **group)
