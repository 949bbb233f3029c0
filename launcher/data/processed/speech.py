"""Recordings with their transcripts."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.random import RandomState

from launcher.data.arrays import Floats
from launcher.data.columns import Fields
from launcher.data.processed.attachments import attachment_of
from launcher.data.processed.encoder import Item, PlacedRow, required, text_of
from launcher.data.processed.records import RowRecord
from launcher.data.processed.texts import TargetEncoder
from launcher.errors import Problem, RequestError, first_line

_SHORT_WAV = re.compile(r"^data : (\d+) \(should be \d+\)", re.MULTILINE)
# A program that writes a WAV file into a pipe cannot go back for the length, and leaves one of at least this.
_UNKNOWN_LENGTH = 0x7FFF0000


class Transcripts(TargetEncoder):
    usual = {  # noqa: RUF012
        "text": ("text", "transcript", "transcription", "sentence"),
        "audio": ("audio", "file_name", "audio_path", "audio_filepath", "path", "file"),
    }
    parts = ("tokenizer", "feature_extractor")
    keys = ("long_rows", "workers", "media_dir")
    attached = "recording"

    def records(self, rows: Iterable[PlacedRow]) -> Iterator[RowRecord]:
        self._check_prompt()
        return super().records(rows)

    def read(self, fields: Fields, folder: Path) -> RowRecord:
        record = RowRecord(fields.row.where, {}, [attachment_of(required(fields, "audio"), fields.row, folder)])
        record.values["labels"] = self.target(text_of(fields, "text"), record)
        return record

    def measure(self, record: RowRecord) -> None:
        extractor = self.processor.whole.feature_extractor
        samples, rate = _decoded(record)
        seconds = len(samples) / rate
        most = getattr(extractor, "n_samples", np.inf) / extractor.sampling_rate
        if seconds > most and self.config.data.long_rows == "drop":
            record.notes.append((f"rows with more than the {most:g} s that the model hears are left out", ""))
            record.is_dropped = True
        elif seconds > most:
            cause = f"{record.attachments[0].name} lasts {seconds:.2f} s, and the model hears only the first {most:g} s"
            raise record.error(cause, "split it with its transcript, or leave such rows out with data.long_rows=drop")

    def item(self, record: RowRecord, random: RandomState, is_training: bool) -> Item:
        import soxr

        extractor = self.processor.whole.feature_extractor
        samples, rate = _decoded(record)
        if rate != extractor.sampling_rate:
            samples = soxr.resample(samples, rate, extractor.sampling_rate)
        features = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np")
        item = {name: values[0] for name, values in features.items()}
        return item | {"labels": np.array(record.values["labels"], np.int64)}

    def _check_prompt(self) -> None:
        """`generate` always tells a multilingual model the language and the task, so training must too."""
        tokenizer, settings = self.processor.loaded, self.processor.folder / "generation_config.json"
        is_multilingual = settings.is_file() and b'"lang_to_id"' in settings.read_bytes()
        if is_multilingual and not (getattr(tokenizer, "language", True) and getattr(tokenizer, "task", True)):
            cause = f"{self.processor.name} knows several languages, and its transcripts start by naming one"
            fix = "add your own, as in data.processor.language=en data.processor.task=transcribe"
            raise RequestError(Problem("data.processor", cause, fix))


def _decoded(record: RowRecord) -> tuple[Floats, int]:
    """The mean of its channels, and their samples a second."""
    import soundfile

    (attachment,) = record.attachments
    fix = "replace it with a WAV, FLAC, Ogg or MP3 file, or remove the row"
    try:
        with soundfile.SoundFile(io.BytesIO(attachment.data)) as file:
            samples, rate, log = file.read(dtype="float32", always_2d=True), file.samplerate, file.extra_info
    except Exception as error:
        why = getattr(error, "error_string", None) or first_line(error)
        raise record.error(f"{attachment.name} cannot be decoded: {why}", fix) from error
    # libsndfile reads what there is of a WAV file, and only its log says that some is missing.
    if (declared := _SHORT_WAV.search(log)) and int(declared[1]) < _UNKNOWN_LENGTH:
        raise record.error(f"{attachment.name} is shorter than its header says", fix)
    if not len(samples) or not np.isfinite(samples).all():
        raise record.error(f"{attachment.name} holds no samples, or some that are not finite", fix)
    return samples.mean(axis=1), rate
