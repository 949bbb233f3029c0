# Eight A100 SXM 80 GB, each with a 200 Gb/s network card.
name: a100
device: cuda
devices_per_node: 8
memory_gib: 80
peak_tflops: 312
fp32_tflops: 19.5
# What kernels reach of the vendor's figures is assumed, not measured. `launch bench` measures it.
matmul_tflops: 234  # 75% of the peak
attention_tflops: 156  # 50% of the peak
memory_gbps: 1733  # 85% of 2039
intra_node_gbps: 240  # 80% of NVLink's 300 each way
inter_node_gbps: 22.5  # 90% of 200 Gb/s
host_gbps: 24  # 75% of PCIe 4 x16
intra_node_microseconds: 20
inter_node_microseconds: 50
op_microseconds: 10
reserved_gib: 4
runtime_mib: 64
