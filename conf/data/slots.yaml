kind: slots
