"""A Llama with random weights and one token for each ASCII character."""

import gguf
import numpy as np

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, LAYERS, CONTEXT = 64, 96, 2, 1, 32, 2, 256
TOKENS = ["<s>", "</s>", "Ġ", "Ċ", *map(chr, range(33, 127)), "ĠĠ", "[/b]"]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:"


def write_model(path, *, architecture="llama", seed=0, tokens=TOKENS, add_bos=False):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("[/bold] :smile: \x1b[2J")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3, 3] + [1] * (len(tokens) - 2))
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(add_bos)
    writer.add_chat_template(TEMPLATE)
    block = {
        "attn_norm": (WIDTH,),
        "attn_q": (HEADS * HEAD_DIM, WIDTH),
        "attn_k": (KV_HEADS * HEAD_DIM, WIDTH),
        "attn_v": (KV_HEADS * HEAD_DIM, WIDTH),
        "attn_output": (WIDTH, HEADS * HEAD_DIM),
        "ffn_norm": (WIDTH,),
        "ffn_gate": (HIDDEN, WIDTH),
        "ffn_up": (HIDDEN, WIDTH),
        "ffn_down": (WIDTH, HIDDEN),
    }
    table = (len(tokens), WIDTH)
    shapes = {"token_embd": table, "output_norm": (WIDTH,), "output": table}
    shapes |= {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        values = random.normal(1 if len(shape) == 1 else 0, 0.2, shape)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
