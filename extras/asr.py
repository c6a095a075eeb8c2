"""Speech recognition with Whisper: texts for recordings that have none, and the word error rate of speech."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

import common
from common import UserError, note

SAMPLE_RATE = 16000


class Recogniser:
    """A Whisper model. It takes mono samples at SAMPLE_RATE."""

    def __init__(self, name: str, language: str | None, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        whisper = transformers.WhisperForConditionalGeneration
        try:
            with common.download_errors(name):
                self.processor = transformers.WhisperProcessor.from_pretrained(name)
                self.model = whisper.from_pretrained(name, dtype=torch.float32, use_kernels=False)
        except (OSError, ValueError, TypeError) as error:
            problem = f"cannot be opened as a Whisper model ({type(error).__name__})"
            raise UserError(f"{name}: {problem}; try --asr openai/whisper-small") from None
        torch.nn.Module.to(self.model, device)
        self.name = name
        self.device = device
        self.options = {}
        if getattr(self.model.generation_config, "is_multilingual", False):
            self.options = {"task": "transcribe", "language": language}

    def transcribe(self, wav_L: np.ndarray) -> str:
        """Whisper reads at most 30 s and writes at most 448 tokens. A sound that needs more is split at a pause."""
        seconds = len(wav_L) / SAMPLE_RATE
        if seconds <= 30:
            features = self.processor(wav_L, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
            most = min(440, 20 + round(70 * seconds))  # a letter of Bengali or Khmer takes about two tokens
            try:
                [ids] = self.model.generate(features.to(self.device), max_new_tokens=most, **self.options)
            except ValueError as error:
                raise UserError(f"--asr: {error!s:.60}...; --language takes a code such as en") from None
            if len(ids) < most or seconds < 4:
                return " ".join(self.processor.decode(ids, skip_special_tokens=True).split())
        cut = find_pause(wav_L, seconds / 4, seconds * 3 / 4)
        return f"{self.transcribe(wav_L[:cut])} {self.transcribe(wav_L[cut:])}".strip()

    def words(self, text: str, english: bool) -> list[str]:
        """Without case or punctuation. In English, Whisper's normaliser also gives numbers one spelling."""
        tokenizer = self.processor.tokenizer
        if english and tokenizer.english_spelling_normalizer:
            text = tokenizer.normalize(text)
        text = unicodedata.normalize("NFC", text.lower())
        text = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text)  # M: vowel signs
        return re.findall(r"[\u3040-\u9fff]|[^ \u3040-\u9fff]+", text)

    def word_error_rate(self, texts: list[str], sounds: Iterable[tuple[np.ndarray, int]]) -> float:
        """Each sound is its samples and their rate."""
        errors = total = 0
        for text, (wav_L, rate) in zip(common.progress(texts, "transcribing"), sounds, strict=True):
            english = all(char.isascii() for char in text if char.isalpha())
            wanted = self.words(text, english)
            errors += edit_distance(wanted, self.words(self.transcribe(resample(wav_L, rate)), english))
            total += len(wanted)
        return errors / max(1, total)


def resample(wav_L: np.ndarray, rate: int) -> np.ndarray:
    spectrum = np.fft.rfft(wav_L, norm="forward")
    return np.fft.irfft(spectrum, round(len(wav_L) * SAMPLE_RATE / rate), norm="forward").astype(np.float32)


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        previous = row
        row = [i]
        for j, b in enumerate(second, 1):
            replaced = previous[j - 1] + (a != b)
            row.append(min(previous[j] + 1, row[-1] + 1, replaced))
    return row[-1]


# ---- From recordings to a manifest ----


class AudioTools(NamedTuple):
    """The script's functions of these names."""

    decode_audio: Callable[[Path, int], Iterator[np.ndarray]]
    to_mono: Callable[[Path, np.ndarray], np.ndarray]
    find_speech: Callable[[np.ndarray, int], tuple[float, float]]


def find_pause(wav_L: np.ndarray, earliest: float, latest: float) -> int:
    """The sample in the middle of the quietest 0.3 s between these two times."""
    size = SAMPLE_RATE // 50
    levels = wav_L[: len(wav_L) // size * size].reshape(-1, size).std(1)
    smoothed = np.convolve(levels, np.ones(15), "same")
    first = round(50 * earliest)
    return (first + int(smoothed[first : round(50 * latest)].argmin())) * size


def split_at_pauses(path: Path, audio: AudioTools) -> Iterator[tuple[float, np.ndarray]]:
    """A recording in pieces of at most 15 s, each with its start."""
    held = []
    start = end = 0  # of what is held, in samples
    for block_LM in audio.decode_audio(path, SAMPLE_RATE):
        held.append(block_LM)
        end += len(block_LM)
        while end - start >= 15 * SAMPLE_RATE:
            wav_L = audio.to_mono(path, np.concatenate(held))
            cut = find_pause(wav_L, 4, 14)
            yield start / SAMPLE_RATE, wav_L[:cut]
            held = [np.concatenate(held)[cut:]]
            start += cut
    yield start / SAMPLE_RATE, audio.to_mono(path, np.concatenate(held))


def find_clips(recordings: list[Path], audio: AudioTools) -> Iterator[tuple[Path, float, float, np.ndarray]]:
    """Each piece that is not silent, less the silence round it: its recording, start, end and samples."""
    for recording in recordings:
        for offset, wav_L in split_at_pauses(recording, audio):
            start, end = audio.find_speech(wav_L, SAMPLE_RATE)
            if end and np.abs(wav_L).max() > 1e-3:
                start = max(0, start - 0.15)
                end = min(len(wav_L) / SAMPLE_RATE, end + 0.25)
                speech_L = wav_L[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]
                yield recording, round(offset + start, 2), round(offset + end, 2), speech_L


def extend_manifest(manifest: Path, recordings: list[Path], recogniser: Recogniser, audio: AudioTools) -> None:
    """Add the recordings' clips to the manifest. The lines that it has stay, since the user may have corrected them."""
    journal = manifest.with_name(f".{manifest.name}.trainkit.partial")  # each text at once, for a second attempt
    lines = []
    wordless = 0
    with journal.open("a+", encoding="utf-8", errors="ignore") as file:
        file.seek(0)
        texts = dict(re.findall(r"\n(\w+)\t(.*)\t", file.read()))  # a line that was cut short has no second tab
        for recording, start, end, wav_L in common.progress(find_clips(recordings, audio), "transcribing"):
            key = common.digest(recogniser.name, recogniser.options, wav_L.tobytes())
            if key not in texts:
                texts[key] = recogniser.transcribe(wav_L)
                print(f"\n{key}\t{texts[key]}", end="\t", file=file, flush=True)
            if re.search(r"\w", texts[key]):
                name = recording.relative_to(manifest.parent).as_posix()
                lines.append(json.dumps(dict(audio=name, start=start, end=end, text=texts[key]), ensure_ascii=False))
            else:
                wordless += 1
    earlier = list(common.read_lines(manifest)) if manifest.exists() else []
    if not (earlier or lines):
        raise UserError(f"{recordings[0]}: {recogniser.name} found no words; check the recordings")
    with common.output(manifest, overwrite=True) as temp:
        temp.write_text("\n".join([*earlier, *lines, ""]), "utf-8")
    journal.unlink()
    note(f"wrote {len(lines):,} clips, and left out {wordless:,} without words; check their texts in {manifest}")
