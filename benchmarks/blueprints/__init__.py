"""The settings and tensors of each architecture that synthetic.py writes, and their sizes."""

from .decoder import Blueprint
from .gemma4 import Gemma4
from .llama import Llama
from .qwen3moe import Qwen3Moe
from .qwen35 import Qwen35

# Each begins with layers, width, feed-forward width, heads, KV heads and vocabulary.
SIZES: dict[str, Blueprint] = {
    "tiny": Llama(2, 256, 512, 4, 2, 320, tied=False),
    "1B": Llama(16, 2048, 8192, 32, 8, 128_256, tied=True),  # Llama 3.2
    "8B": Llama(32, 4096, 14_336, 32, 8, 128_256, tied=False),  # Llama 3.1
    "qwen35-tiny": Qwen35(4, 256, 512, 2, 1, 320, tied=True, delta_heads=2),
    "qwen35-0.8B": Qwen35(24, 1024, 3584, 8, 2, 248_320, tied=True, delta_heads=16),
    "qwen3moe-tiny": Qwen3Moe(2, 256, 256, 2, 1, 320, tied=False, experts=16, used=4),
    # Qwen3-30B-A3B at 3/8 of its width and a quarter of its depth. Experts, attention and logits
    # have nearly the shares of a step that they have there.
    "qwen3moe-1B": Qwen3Moe(12, 768, 256, 12, 2, 16_384, tied=False, experts=128, used=8),
    "gemma4-tiny": Gemma4(10, 256, 256, 2, 1, 320, tied=True, shared=5, window=32),
    # E2B at two thirds of its width, with all of its layers and heads.
    "gemma4-1B": Gemma4(35, 1024, 4096, 8, 1, 262_144, tied=True, shared=20, window=512),
}
