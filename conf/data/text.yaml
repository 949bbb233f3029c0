kind: text
