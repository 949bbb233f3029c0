# The fused projection is taken apart by this attribute.
head_widths: [split_size]
