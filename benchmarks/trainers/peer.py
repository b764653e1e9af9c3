"""PyTorch with peft, for a Llama. Its adapter is given and taken as a GGUF would have it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from ferrule.train.example import Example
from ferrule.train.parameters import Pairs
from ferrule.train.recipe import Recipe

_MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class Peer:
    def __init__(
        self, source: Path, threads: int, dtype: str = "float32", recompute: bool = False
    ) -> None:
        """`source` is a folder of safetensors, or a GGUF file, which transformers dequantizes."""
        torch.set_num_threads(threads)
        where = {} if source.is_dir() else {"gguf_file": source.name}
        folder = source if source.is_dir() else source.parent
        self._base = base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **where)
        if recompute:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        self._recipe = recipe = Recipe()
        targets = list(_MODULES.values())
        config = peft.LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules=targets)
        self._model = peft.get_peft_model(base, config).train()
        self._trained = [x for x in self._model.parameters() if x.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._trained, betas=recipe.betas, eps=recipe.eps, weight_decay=0, fused=True
        )

    def step(self, batch: Sequence[Example], lr: float) -> float:
        self._optimizer.zero_grad()
        scored, total = sum(int(example.scored[1:].sum()) for example in batch), 0.0
        for example in batch:
            ids = torch.tensor(example.tokens, dtype=torch.int64)
            logits = self._model(ids[None, :-1], use_cache=False).logits[0].float()
            labels = ids[1:].where(torch.tensor(example.scored[1:]), -100)
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / scored
            del logits
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self._trained, self._recipe.clip)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        return total

    def assign(self, pairs: Pairs) -> None:
        for name, (a, b) in pairs.items():
            own_a, own_b, order = self._factors(name)
            own_a.data[:], own_b.data[order] = torch.tensor(a).float(), torch.tensor(b).float()

    def gradients(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        a, b, order = self._factors(name)
        return a.grad.numpy(), b.grad[order].numpy()

    def _factors(self, name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """With b's rows in a GGUF's order, which interleaves the halves of a Q or K head."""
        _, layer, kind, _ = name.split(".")
        module = self._base.get_submodule(f"model.layers.{layer}.{_MODULES[kind]}")
        a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
        order = torch.arange(len(b))
        if kind in ("attn_q", "attn_k"):
            order = order.reshape(-1, 2, self._base.config.head_dim // 2).transpose(1, 2).flatten()
        return a, b, order
