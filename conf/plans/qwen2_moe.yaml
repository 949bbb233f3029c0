layers.*.mlp.shared_expert.gate_proj: column
layers.*.mlp.shared_expert.up_proj: column
layers.*.mlp.shared_expert.down_proj: row
