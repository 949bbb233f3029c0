"""Tiny processors of several families, saved by transformers' own classes, and files for them to read."""

import io
import json
from importlib.resources import files

import numpy as np
import torch
import transformers
from PIL import Image

from tests.data.chats import byte_tokenizer

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = ["the", "owl", "hunt", "##s", "at", "night", "bee", "make", "honey", "a", "ayr", "is", "far", "."]


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def text(words):
    return {"type": "text", "text": words}


def image(path):
    return {"type": "image", "path": path}


def picture(width=32, height=32, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(256, size=(height, width, 3), dtype=np.uint8))


def encoded(image, format_="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format_, **options)
    return buffer.getvalue()


def recording(seconds, rate=16000, channels=1, format_="WAV", hertz=440):
    import soundfile

    tone = 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    buffer = io.BytesIO()
    soundfile.write(buffer, np.stack([tone] * channels, axis=1), rate, format=format_)
    return buffer.getvalue()


def drawn(dataset, epoch=0):
    """The model's keyword arguments for each row of an epoch."""
    return [row for rows in dataset.take(epoch * len(dataset), len(dataset)).inputs for row in rows]


def notes(dataset):
    return list(dataset.reports[0].warnings)


def save_model(folder, kind, config, **more):
    """With the dropout that configs have by default switched off."""
    config.update({key: 0.0 for key, value in config.to_dict().items() if "dropout" in key and value} | more)
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)


def save_idefics3(folder):
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<|im_start|>", "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *grid]
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, byte_tokenizer(marks), 4, template("smolvlm"))
    processor.save_pretrained(folder)
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": 320, **TINY},
        vision_config={"image_size": 16, "patch_size": 4, **TINY},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    save_model(folder, transformers.Idefics3ForConditionalGeneration, config)


def save_gemma3(folder):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    backend = byte_tokenizer(["<start_of_turn>", "<end_of_turn>", *named.values()]).backend_tokenizer
    # As in Gemma's own vocabulary, the line ends round an image join those of the text.
    backend.add_tokens(["\n\n", "\n\n\n"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", extra_special_tokens=named
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    transformers.Gemma3Processor(images, tokenizer, template("gemma3"), 4).save_pretrained(folder)
    transformers.Gemma3Config(image_token_index=tokenizer.image_token_id).save_pretrained(folder)


def save_llava(folder):
    """Its tokenizer adds the BOS token, and its template does not."""
    tokenizer = byte_tokenizer(["<image>", "</s>"], eos="</s>")
    tokenizer.add_bos_token = True
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template("llava_next"), **settings)
    processor.save_pretrained(folder)
    transformers.LlavaConfig(image_token_index=processor.image_token_id).save_pretrained(folder)


def save_qwen3_vl(folder):
    """In the files of the published model, since the class cannot be made without torchvision."""
    marks = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = byte_tokenizer(marks, eos="<|im_end|>")
    tokenizer.chat_template = template("qwen3_vl")
    tokenizer.save_pretrained(folder)
    transformers.Qwen3VLConfig(image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>")).save_pretrained(folder)
    settings = {"size": {"longest_edge": 4096, "shortest_edge": 64}, "patch_size": 4, "merge_size": 2}
    settings |= {"processor_class": "Qwen3VLProcessor"}
    for file, kind in [
        ("", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ]:
        (folder / f"{file}preprocessor_config.json").write_text(json.dumps(settings | kind))


def save_bert(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    save_model(folder, transformers.BertForMaskedLM, transformers.BertConfig(vocab_size=len(words), **TINY))


def save_vit(folder):
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate("xyz")), **TINY)
    save_model(folder, transformers.ViTForImageClassification, config)


def save_t5(folder):
    tokenizer = byte_tokenizer([])
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(folder)
    transformers.T5Config(decoder_start_token_id=tokenizer.bos_token_id).save_pretrained(folder)


def save_whisper(folder):
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|zh|>", "<|translate|>", "<|transcribe|>"]
    marks.append("<|notimestamps|>")
    vocabulary = byte_tokenizer(marks).get_vocab()
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=marks[1:])
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    transformers.WhisperConfig(decoder_start_token_id=vocabulary["<|startoftranscript|>"]).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"lang_to_id": {"<|en|>": vocabulary["<|en|>"]}}))


SAVERS = {
    save.__name__.removeprefix("save_"): save
    for save in (save_idefics3, save_gemma3, save_llava, save_qwen3_vl, save_bert, save_vit, save_t5, save_whisper)
}
