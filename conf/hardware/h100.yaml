# Eight H100 SXM 80 GB, each with a 400 Gb/s network card.
name: h100
device: cuda
devices_per_node: 8
memory_gib: 80
peak_tflops: 989
fp32_tflops: 67
# What kernels reach of the vendor's figures is assumed, not measured. `launch bench` measures it.
matmul_tflops: 742  # 75% of the peak
attention_tflops: 495  # 50% of the peak
memory_gbps: 2848  # 85% of 3350
intra_node_gbps: 360  # 80% of NVLink's 450 each way
inter_node_gbps: 45  # 90% of 400 Gb/s
host_gbps: 48  # 75% of PCIe 5 x16
intra_node_microseconds: 20
inter_node_microseconds: 50
op_microseconds: 10
reserved_gib: 4
runtime_mib: 64
