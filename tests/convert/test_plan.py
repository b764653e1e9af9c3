"""Which type each tensor takes. The expected layers are those of llama-quantize's files."""

from pathlib import Path

import numpy as np
import pytest

from ferrule.convert.mixes import MIXES
from ferrule.convert.plan import make_plan
from ferrule.convert.sources import Source
from ferrule.ir.dtypes import F16, MXFP4
from ferrule.ir.weight import Weight
from ferrule.weights.pieces import SourceTensor

ROLES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
SENSITIVE = [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23]
ALL = list(range(24))


def plan(mix, *extra, width=256, layers=24, kv_heads=32, experts=0, dtype=F16):
    names = ["token_embd", *(f"blk.{n}.{role}" for n in range(layers) for role in ROLES), *extra]
    data = np.zeros(2 * width, np.uint8)
    tensors = tuple(
        SourceTensor.of(Weight(f"{name}.weight", dtype, (1, width), data)) for name in names
    )
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.attention.head_count": 32,
        "llama.attention.head_count_kv": kv_heads,
        "llama.expert_count": experts,
    }
    return make_plan(Source("tiny", metadata, tensors, {}), MIXES[mix], Path("absent.gguf"))


def types(*arguments, **options):
    outputs = plan(*arguments, **options).outputs
    return {o.tensor.name.removesuffix(".weight"): o.kind.name for o in outputs}


@pytest.mark.parametrize(
    ("mix", "upgrades"),
    [
        ("q2_k", {"attn_v Q3_K": ALL, "attn_output Q3_K": ALL, "ffn_down Q3_K": ALL}),
        (
            "q3_k_m",
            {"attn_v Q5_K": [0, 1], "attn_v Q4_K": ALL[2:], "attn_output Q4_K": ALL}
            | {"ffn_down Q5_K": [0], "ffn_down Q4_K": ALL[1:]},
        ),
        ("q3_k_l", {"attn_v Q5_K": ALL, "attn_output Q5_K": ALL, "ffn_down Q5_K": ALL}),
        ("q4_k_s", {"attn_v Q5_K": [0, 1, 2, 3], "ffn_down Q5_K": [0, 1, 2]}),
        *(
            (m, {"attn_v Q6_K": SENSITIVE, "ffn_down Q6_K": SENSITIVE})
            for m in ("q4_k_m", "q5_k_m")
        ),
        *((mix, {"ffn_down Q5_K": [0, 1, 2]}) for mix in ("iq4_nl", "iq4_xs")),
        *((mix, {}) for mix in ("f16", "q8_0", "q4_0", "q5_0", "q3_k_s", "q5_k_s", "q6_k")),
    ],
)
def test_the_tensors_that_a_mix_upgrades(mix, upgrades):
    found = {}
    for name, kind in types(mix).items():
        if name != "token_embd" and kind != MIXES[mix].main:
            _, layer, role = name.split(".")
            found.setdefault(f"{role} {kind}", []).append(int(layer))
    assert found == upgrades


def test_the_output_matrix_gets_more_bits_even_if_it_is_the_embedding():
    assert [types(mix)["token_embd"] for mix in ("q4_0", "q8_0", "bf16")] == [
        "Q6_K",
        "Q8_0",
        "BF16",
    ]
    assert types("q4_0", "output").items() >= {"token_embd": "Q4_0", "output": "Q6_K"}.items()


def test_attention_gets_more_bits_where_it_is_a_small_part_of_the_model():
    assert types("q2_k", kv_heads=8)["blk.9.attn_v"] == "Q4_K"
    assert types("iq4_xs", kv_heads=8)["blk.9.attn_v"] == "Q5_K"
    assert types("q3_k_s", kv_heads=4, layers=80)["blk.9.attn_v"] == "Q5_K"
    mixtral = types("q4_k_m", "blk.0.ffn_down_exps", experts=8)
    roles = ("attn_k", "attn_v", "attn_output", "ffn_down_exps")
    assert [mixtral[f"blk.0.{role}"] for role in roles] == ["Q8_0", "Q8_0", "Q5_K", "Q6_K"]


def test_rows_that_are_not_whole_blocks_take_another_type():
    mixes = ("q2_k", "q3_k_s", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs")
    fallbacks = [types(mix, width=576)["blk.0.attn_q"] for mix in mixes]
    assert fallbacks == ["Q4_0", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"]
    assert set(types("q4_k_m", width=48).values()) == {"F16"}
    assert "145 of 145 tensors have rows" in plan("q4_k_m", width=576).warnings[0]


def test_an_unknown_matrix_keeps_its_type():
    assert types("q4_0", "blk.0.time_mix_w1")["blk.0.time_mix_w1"] == "F16"
    assert "such as 'blk.0.time_mix_w1.weight'" in plan("q4_0", "blk.0.time_mix_w1").warnings[0]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("F32", "blk.0.ffn_gate_inp blk.0.ssm_conv1d position_embd token_types"),
        ("F16", "per_layer_model_proj"),
        ("Q8_0", "blk.3.ssm_alpha blk.3.ssm_beta blk.3.ssm_beta_alpha"),
        ("Q6_K", "blk.0.attn_qkv blk.0.attn_qkv_gate blk.0.ffn_down_exps blk.0.ffn_down_shexp"),
        ("Q4_K", "blk.3.attn_qkv_gate blk.0.attn_gate blk.0.ssm_out blk.0.ffn_gate_up_exps"),
        ("Q4_K", "blk.0.inp_gate blk.0.proj blk.23.nextn.eh_proj blk.0.ffn_up_shexp"),
    ],
)
def test_the_matrices_of_hybrid_expert_and_encoder_models(kind, names):
    assert {types("q4_k_m", name)[name] for name in names.split()} == {kind}
    assert not plan("q4_k_m", *names.split()).warnings


@pytest.mark.parametrize("mix", ["bf16", "q8_0", "q4_k_m"])
def test_experts_in_mxfp4_keep_their_bits(mix):
    kinds = types(mix, "blk.0.ffn_up_exps", dtype=MXFP4)
    assert (kinds["blk.0.ffn_up_exps"], kinds["blk.0.ffn_up"]) == ("MXFP4", MIXES[mix].main)


def test_per_layer_embeddings_take_the_type_of_untied_ones():
    kinds = types("q4_k_m", "per_layer_token_embd")
    assert (kinds["per_layer_token_embd"], kinds["token_embd"]) == ("Q4_K", "Q6_K")
