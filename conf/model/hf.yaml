# Any Hugging Face model: `model=hf model.path=ID_OR_FOLDER`.
name: hf
