"""Every architecture against transformers on the CPU: alone and in groups."""

import pytest

from tests.models.configs import WITH_EXPERTS
from tests.models.oracles import CASES, IDS, assert_case


@pytest.mark.parametrize("case", CASES)
def test_logits(case):
    """Far enough for a window's pages to be used again."""
    assert_case(case, "cpu", steps=len(IDS))


@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_logits_on_a_group(case, members):
    assert_case(case, "meta", devices=["cpu"] * members)


@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.parametrize("case", WITH_EXPERTS)
def test_logits_on_a_group_with_experts_on_the_host(case, members):
    assert_case(case, "meta", devices=["cpu"] * members, n_cpu_moe=2)


@pytest.mark.parametrize("case", ["llama", "gemma3_text", "gemma4_moe", "qwen3_5_text"])
def test_logits_on_a_group_with_a_feed_forward_on_the_host(case):
    assert_case(case, "meta", devices=["cpu"] * 3, n_cpu_ffn=1)
