"""Undoes what llama.cpp's converter does to Qwen3.8-Flash-Next."""

import torch
from loader import Loader
from recorder import Recorder
from stored import Stored
from transformers import Qwen4ExpTextConfig, Qwen4ExpTextModel


def load(stored: Stored, recorder: Recorder) -> torch.nn.Module:
    config = configure(stored)
    model = Qwen4ExpTextModel(config)
    loader = Loader(model, stored, recorder)
    loader.copy("embed_tokens.weight", "token_embd.weight")
    norm(loader, "hyper_connection_mixer.hc_norm", "output_hc_norm")
    for part in ("down", "up"):
        target = f"hyper_connection_mixer.input_mix_weight_{part}.weight"
        loader.copy(target, f"output_hc_{part}.weight")
    for layer, kind in enumerate(config.layer_types):
        loader.enter_layer(layer)
        if layer + 1 in config.ple_layer_ids:
            ngrams(loader)
        connection(loader, "attn_hyper_connection", "hc_attn")
        connection(loader, "mlp_hyper_connection", "hc_ffn")
        if kind == "linear_attention":
            delta_net(loader, config)
        else:
            attention(loader)
        loader.experts()
        loader.mlp("mlp.shared_expert", "_shexp")
        loader.matrix("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp")
    loader.check_all_set()
    return model


def configure(stored: Stored) -> Qwen4ExpTextConfig:
    key = stored.key
    head_len = key("attention.key_length")
    ngram_rows = key("ple.head_vocab_sizes")
    return Qwen4ExpTextConfig(
        vocab_size=stored.shape("token_embd.weight")[0],
        hidden_size=key("embedding_length"),
        num_hidden_layers=key("block_count"),
        full_attention_interval=key("full_attention_interval"),
        rms_norm_eps=key("attention.layer_norm_rms_epsilon"),
        num_attention_heads=key("attention.head_count"),
        num_key_value_heads=key("attention.head_count_kv"),
        head_dim=head_len,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": key("rope.freq_base"),
            "partial_rotary_factor": key("rope.dimension_count") / head_len,
            "mrope_section": key("rope.dimension_sections")[:3],
            "mrope_interleaved": True,
        },
        linear_conv_kernel_dim=key("ssm.conv_kernel"),
        linear_key_head_dim=key("ssm.state_size"),
        linear_value_head_dim=key("ssm.state_size"),
        linear_num_key_heads=key("ssm.group_count"),
        linear_num_value_heads=key("ssm.time_step_rank"),
        output_gate_type="sigmoid",
        num_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
        moe_intermediate_size=key("expert_feed_forward_length"),
        shared_expert_intermediate_size=key("expert_shared_feed_forward_length"),
        hc_count=key("hyper_connection.count"),
        hc_lowrank=key("hyper_connection.low_rank"),
        indexer_n_heads=key("attention.indexer.head_count"),
        indexer_kv_heads=1,
        indexer_head_dim=key("attention.indexer.key_length"),
        indexer_budget=key("attention.indexer.top_k"),
        indexer_compress_ratio=max(key("attention.compress_ratios")),
        ple_layer_ids=[layer + 1 for layer in key("ple.layers")],
        ple_embed_dim=len(ngram_rows) * key("embedding_length_per_layer_input"),
        ple_conv_kernel_size=key("ple.conv_kernel"),
        ngram_size=key("ple.ngram_size"),
        heads_per_ngram=key("ple.heads_per_ngram"),
        ngram_vocab_size_base=ngram_rows[0],
        eos_token_id=key("ple.eos_token_id"),
        attn_implementation="eager",
        experts_implementation="eager",
    )


def norm(loader: Loader, module: str, kind: str) -> None:
    """The converter adds 1 to these weights."""
    loader.put(f"{module}.weight", loader.take(f"{kind}.weight") - 1)


def connection(loader: Loader, module: str, prefix: str) -> None:
    norm(loader, f"{module}.hc_norm", f"{prefix}_norm")
    kinds = {
        "input_mix_weight_down": f"{prefix}_down",
        "input_mix_weight_up": f"{prefix}_up",
        "block_inject_weight": f"{prefix}_inject",
    }
    loader.modules(module, kinds)


def ngrams(loader: Loader) -> None:
    table = loader.stored.take("per_layer_token_embd.weight")
    loader.put("ple.ple_embedding.ngram_embedding.weight", table)
    for buffer, key in (
        ("layer_multipliers", "ple.layer_multipliers"),
        ("ngram_heads_offsets", "ple.head_offsets"),
        ("ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
    ):
        loader.put(f"ple.ple_embedding.{buffer}", torch.tensor(loader.stored.key(key)))
    loader.modules("ple", {"key_proj": "ple_key", "value_proj": "ple_value"})
    for part in ("key", "query", "conv"):
        norm(loader, f"ple.norm_{part}", f"ple_norm_{part}")
    loader.copy("ple.conv1d.weight", "ple_conv1d.weight")


def attention(loader: Loader) -> None:
    kinds = {f"{letter}_proj": f"attn_{letter}" for letter in "qkv"}
    loader.modules("self_attn", kinds | {"o_proj": "attn_output"})
    joint = "self_attn.indexer.index_qk_proj.weight"
    loader.matrix(joint, "indexer.q_proj", "indexer.k_proj")
    for letter in "qk":
        norm(loader, f"self_attn.{letter}_norm", f"attn_{letter}_norm")
        norm(loader, f"self_attn.indexer.{letter}_layernorm", f"indexer.{letter}_norm")


def delta_net(loader: Loader, config: Qwen4ExpTextConfig) -> None:
    # In the file the value heads take the key heads in turn, and in the model in runs.
    key_heads = config.linear_num_key_heads
    head_len = config.linear_value_head_dim
    heads = torch.arange(config.linear_num_value_heads).view(-1, key_heads).T.flatten()
    values = (heads[:, None] * head_len + torch.arange(head_len)).flatten()
    first_value = 2 * key_heads * head_len
    channels = torch.cat([torch.arange(first_value), first_value + values])

    for module, kind, rows in (
        ("in_proj_qkv", "attn_qkv", channels),
        ("in_proj_z", "attn_gate", values),
        ("in_proj_b", "ssm_beta", heads),
        ("in_proj_a", "ssm_alpha", heads),
    ):
        loader.matrix(f"linear_attn.{module}.weight", kind, rows=rows)
    loader.put("linear_attn.conv1d.weight", loader.take("ssm_conv1d.weight")[channels])
    loader.put("linear_attn.A_log", (-loader.take("ssm_a")[heads]).log())
    loader.put("linear_attn.dt_bias", loader.take("ssm_dt.bias")[heads])
    loader.copy("linear_attn.norm.weight", "ssm_norm.weight")

    output = loader.take("ssm_out.weight")[:, values]
    name = loader.name("ssm_out.weight")
    loader.recorder.watch(loader.put("linear_attn.out_proj.weight", output), name)
    loader.recorder.column_orders[name] = values.argsort()
