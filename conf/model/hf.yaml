# Any Hugging Face causal LM: `model=hf model.path=ID_OR_FOLDER`.
name: hf
