"""The values of `model.task`. Each but the last two is named after the auto class of transformers that builds it."""

CAUSAL_LM = "causal_lm"
IMAGE_TEXT = "image_text_to_text"
SEQUENCE_CLASSIFICATION = "sequence_classification"
TOKEN_CLASSIFICATION = "token_classification"
IMAGE_CLASSIFICATION = "image_classification"
MASKED_LM = "masked_lm"
SEQ2SEQ = "seq2seq_lm"
SPEECH = "speech_seq2seq"
REWARD = "reward"
"""A decoder's sequence classifier with one label, which scores every token."""
CUSTOM = "custom"
"""A module of the user's own, whose rows are its `forward`'s keyword arguments."""

AUTO_CLASSES = {
    CAUSAL_LM: "AutoModelForCausalLM",
    IMAGE_TEXT: "AutoModelForImageTextToText",
    SEQUENCE_CLASSIFICATION: "AutoModelForSequenceClassification",
    TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    IMAGE_CLASSIFICATION: "AutoModelForImageClassification",
    MASKED_LM: "AutoModelForMaskedLM",
    SEQ2SEQ: "AutoModelForSeq2SeqLM",
    SPEECH: "AutoModelForSpeechSeq2Seq",
    REWARD: "AutoModelForSequenceClassification",
}
TASKS = (*AUTO_CLASSES, CUSTOM)

TEXT_ONLY = (None, CAUSAL_LM, REWARD)
"""Their rows are tokens and nothing else. The rows of all others are the model's keyword arguments."""
NEXT_TOKEN = (*TEXT_ONLY, IMAGE_TEXT)
"""They read a row from left to right, and give a result for each token."""
CLASSIFIERS = (SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION, IMAGE_CLASSIFICATION)
ENCODER_DECODERS = (SEQ2SEQ, SPEECH)
LABEL_A_TOKEN = (TOKEN_CLASSIFICATION, MASKED_LM, *ENCODER_DECODERS)
"""Their labels are a sequence, which is not shifted."""
