kind: tokens
