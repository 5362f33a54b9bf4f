"""One name for each tensor, whichever release of transformers or which other library stored it."""

import re

_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # The text model inside a multimodal one.
        (r"^(model\.)?language_model\.(?=lm_head\.)", ""),
        (r"^(model\.)?language_model\.(model\.)?", "model."),
        # Mixtral and Granite.
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"\.mlp\.router\.layer\b", ".mlp.router"),
        (r"\.mlp\.input_linear\.", ".mlp.experts.gate_up_proj."),
        (r"\.mlp\.output_linear\.", ".mlp.experts.down_proj."),
        # MLX.
        (r"\.switch_mlp\.", ".experts."),
        # Stacks that are bare parameters become modules.
        (r"(\.experts\.(gate_up|down)_proj)_scale_inv$", r"\1.weight_scale_inv"),
        (r"(\.experts\.(gate_up|down)_proj)_(\w+)$", r"\1.\3"),
        (r"\.experts\.(gate_up|down)_proj$", r"\g<0>.weight"),
    ]
]


def usual_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name
