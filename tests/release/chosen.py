"""The classes of which only some members are public, by package. "()" is the constructor."""

CHOSEN = {
    "ir.Body": "graph parameters results",
    "ir.DType": "block block_bytes decode encode gguf_id grid group has_minimum name nbytes "
    "quantized",
    "ir.Graph": "() constants dims inputs nodes outputs readers rewrite states updates",
    "ir.Node": "attrs inputs op outputs over serial types",
    "ir.Op": "apply decompose matrices name updates ways",
    "ir.Tensor": "dtype origin pool reshape shape type width __add__ __sub__ __mul__ __truediv__ "
    "__radd__ __rsub__ __rmul__ __rtruediv__ __neg__",
    "ir.TensorType": "bounds dim dtype nbytes resolve shape",
    "ir.Way": "inputs output",
    "ir.Weight": "data dtype evict name nbytes part shape values",
    "plugin.DeviceOptions": "deterministic tenants threads unfused",
    "plugin.Need": "device free host moving states total weights working",
    "plugin.Program": "graph slots weights",
    "plugin.Slot": "buffer offset",
    "plugin.Work": "decomposed device ops",
    "kernelkit.Kernel": "body fields name preamble prologue shared_depth",
    "kernelkit.KernelDevice": "()",
    "kernelkit.Launch": "arguments groups kernel threads",
    "kernelkit.Lowering": "each launch scratch table threads",
    "kernelkit.Parameter": "kind name",
    "kernelkit.Rule": "()",
    "kernelkit.Segment": "groups launches waves",
    "kernelkit.Size": "limit of tiles",
    "kernelkit.View": "nbytes offset",
    "conformance.Report": "decomposed device failed failures passed results unsupported",
    "conformance.Result": "detail name outcome seconds traceback",
    "nn.Config": "eps experts head_dim heads kv_heads layers read value_dim width",
    "nn.Decoder": "() cfg context embed features logits vocabulary w",
    "nn.Experts": "__call__ count read used",
    "nn.Rope": "at load sliding",
    "nn.Rotation": "__call__",
    "nn.Settings": "at choice count counts flag metadata number pattern",
    "nn.Stack": "()",
    "nn.Weights": "__bool__ __getattr__ __getitem__ bias has ignore require split tensor weight",
    "models.Sizes": "head_dim heads kv_heads layers read width",
    "weights.Settings": "count flag get invalid real section unsupported",
    **{f"weights.{name}": "()" for name in ("Either", "Ignored", "Linear", "Parameter", "Under")},
    "weights.Layout": "()",
    "weights.Table": "()",
}

PRIVATE = {
    ("Layout", "quantization"),
    ("Layout", "tower"),
    ("serve", "--until-stdin-closes"),
    ("GET", "/page/{name}"),
}
"""Arguments, flags and routes."""
