layers.*.self_attn.qkv_proj: qkv
layers.*.self_attn.o_proj: row
layers.*.mlp.gate_up_proj: gate_up
layers.*.mlp.down_proj: row
