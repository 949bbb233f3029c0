h.*.attn.c_attn: qkv
h.*.attn.c_proj: row
h.*.mlp.c_fc: column
h.*.mlp.c_proj: row
