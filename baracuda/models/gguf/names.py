"""Which of transformers' tensors each tensor of a GGUF file holds."""

import re
from collections.abc import Container

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# The meanings that a name has among the architectures. Modules with a space between them are fused, row after row.
_LAYER_MODULES = {
    "attn_norm": ["input_layernorm"],
    "attn_q": ["self_attn.q_proj"],
    "attn_k": ["self_attn.k_proj"],
    "attn_v": ["self_attn.v_proj"],
    "attn_qkv": ["self_attn.q_proj self_attn.k_proj self_attn.v_proj", "self_attn.qkv_proj", "linear_attn.in_proj_qkv"],
    "attn_q_norm": ["self_attn.q_norm"],
    "attn_k_norm": ["self_attn.k_norm"],
    "attn_output": ["self_attn.o_proj"],
    "post_attention_norm": ["post_attention_layernorm"],
    "ffn_norm": ["pre_feedforward_layernorm", "post_attention_layernorm"],
    "post_ffw_norm": ["post_feedforward_layernorm"],
    "ffn_gate": ["mlp.gate_proj"],
    "ffn_up": ["mlp.up_proj", "mlp.gate_up_proj"],
    "ffn_down": ["mlp.down_proj"],
    "ffn_gate_inp": ["mlp.gate", "mlp.router"],
    "ffn_gate_exps": ["mlp.experts.*.gate_proj"],
    "ffn_up_exps": ["mlp.experts.*.up_proj"],
    "ffn_gate_up_exps": ["mlp.experts.*.gate_proj mlp.experts.*.up_proj"],
    "ffn_down_exps": ["mlp.experts.*.down_proj"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate"],
    "ffn_gate_shexp": ["mlp.shared_expert.gate_proj"],
    "ffn_up_shexp": ["mlp.shared_expert.up_proj"],
    "ffn_down_shexp": ["mlp.shared_expert.down_proj"],
    "attn_gate": ["linear_attn.in_proj_z"],
    "attn_qkv_gate": ["linear_attn.in_proj_qkv linear_attn.in_proj_z"],
    "ssm_beta": ["linear_attn.in_proj_b"],
    "ssm_alpha": ["linear_attn.in_proj_a"],
    "ssm_ba": ["linear_attn.in_proj_b linear_attn.in_proj_a"],
    "ssm_beta_alpha": ["linear_attn.in_proj_b linear_attn.in_proj_a"],
    "ssm_conv1d": ["linear_attn.conv1d"],
    "ssm_norm": ["linear_attn.norm"],
    "ssm_out": ["linear_attn.out_proj"],
}
_LAYER_PARAMETERS = {
    "attn_sinks.weight": "self_attn.sinks",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
LAYER = re.compile(r"blk\.(\d+)\.(.*)")


def transformers_names(key: str, in_layers: Container[str]) -> list[str]:
    """Of a name's meanings, the first whose tensors are all among those `in_layers` of the model. It may have none."""
    if (match := LAYER.fullmatch(key)) is None:
        module, _, kind = key.partition(".")
        return [f"{_MODULES[module]}.{kind}"] if module in _MODULES else []
    prefix, (module, _, kind) = f"model.layers.{match[1]}.", match[2].partition(".")
    if match[2] in _LAYER_PARAMETERS:
        return [prefix + _LAYER_PARAMETERS[match[2]]]
    meanings = ([f"{prefix}{own}.{kind}" for own in each.split()] for each in _LAYER_MODULES.get(module, []))
    return next((names for names in meanings if all(name in in_layers for name in names)), [])
