# Its linear layers are a class of its own, which is split only where a plan vouches for it.
styles:
  mlp.dense_h_to_4h: column
  mlp.dense_4h_to_h: row
