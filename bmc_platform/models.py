"""From a model reference to a local Hugging Face folder.

A reference is a hub id (`org/name` or `org/name@revision`), a folder, or a run's output, at any URI.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from bmc_platform import locks, storage
from bmc_platform.errors import UserError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
CHECKPOINT_RECORD = "checkpoint.json"
TEXT_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken")


def is_hub_id(reference: str) -> bool:
    # `runs/typo` is a mistyped path if `runs` is here, and the hub need not hear of it.
    return bool(HUB_ID.fullmatch(reference)) and not (
        storage.exists(reference) or ("@" not in reference and storage.exists(reference.partition("/")[0]))
    )


def folder_uri(reference: str) -> str:
    """Where the model files of a folder or a run's output are."""
    reference = _run_within(reference)
    for uri in (reference, storage.join(reference, "model")):
        if not any(storage.exists(storage.join(uri, name)) for name in (CONFIG, ADAPTER_CONFIG)):
            continue
        if not is_finished(reference):
            break
        return storage.absolute(uri)
    if not storage.exists(reference):
        raise UserError(f"No model at {reference}. Give a hub id, a model folder or a run's output.")
    if not is_finished(reference):
        raise UserError(f"The run at {reference} has not finished. Run its command again to resume it.")
    raise UserError(f"{reference} is not a model: it has no {CONFIG} and no model/{CONFIG}.")


def _run_within(reference: str) -> str:
    """A job's folder stands for its final model, if it has just one."""
    manifest = storage.read_manifest(reference)
    if manifest is None or manifest.kind != "job":
        return reference
    # A run that failed counts too, or a sweep's only survivor would pass for the job's result.
    for kind in ("train", "sft"):
        runs = [stage for stage in manifest.summary["stages"] if stage["kind"] == kind]
        finished = [run for run in runs if run["summary"]]
        if len(runs) == len(finished) == 1:
            return storage.join(reference, runs[0]["path"])
        if runs:
            listed = "".join(
                f" {run['name']} is {storage.join(reference, run['path'])}." for run in finished[:8]
            )
            advice = "Name one." if finished else "Run it again to finish it."
            count = f"{len(finished)} of {len(runs)} {kind} runs"
            raise UserError(f"The job at {reference} has finished {count}. {advice}{listed}")
    return reference


def is_finished(reference: str) -> bool:
    return not storage.exists(storage.join(reference, storage.CLAIM)) or bool(
        storage.read_manifest(reference)
    )


def pin(reference: str) -> str:
    """A reference that means the same weights on every node: an absolute URI or `org/name@commit`."""
    if not is_hub_id(reference):
        folder_uri(reference)
        return storage.absolute(_run_within(reference))
    return f"{reference.partition('@')[0]}@{_hub_snapshot(reference).name}"


def fetch(reference: str, *, weights: bool = True) -> Path:
    """The model's folder on this node, downloaded once. An adapter comes merged into its base.

    With `weights=False` only the configuration and the tokenizer are certain to be there.
    """
    if is_hub_id(reference):
        folder = _download_from_hub(reference, weights)
    elif storage.is_local(uri := folder_uri(reference)):
        folder = Path(uri)
    else:
        folder = _download_from_store(uri, weights)
    return folder if (folder / CONFIG).exists() else _merged(folder, weights)


def _hub_snapshot(reference: str) -> Path:
    """The hub cache's folder for this revision. One that is cached is not looked up again."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    repository, _, revision = reference.partition("@")
    try:
        for name in (CONFIG, ADAPTER_CONFIG):
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision or None), str):
                return Path(cached).parent
        try:
            return Path(hf_hub_download(repository, CONFIG, revision=revision or None)).parent
        except RemoteEntryNotFoundError:
            return Path(hf_hub_download(repository, ADAPTER_CONFIG, revision=revision or None)).parent
    except (OSError, ValueError, RemoteEntryNotFoundError) as error:
        raise UserError(
            f"'{reference}' is not a folder here, and the hub did not give it ({type(error).__name__}). "
            "Check the name and the network, and set HF_TOKEN for a gated model."
        ) from None


def _download_from_hub(reference: str, weights: bool) -> Path:
    from huggingface_hub import is_offline_mode, snapshot_download

    folder = _hub_snapshot(reference)
    repository = reference.partition("@")[0]
    # The hub's cache does not record that a selection of files is complete, so it would ask every time.
    marks = storage.home() / "models"
    done = marks / f"{folder.name}.{'weights' if weights else 'text'}"
    if is_offline_mode() or (
        done.exists() and all((folder / n).exists() for n in done.read_text().split("\n"))
    ):
        return folder

    def download(*patterns: str) -> None:
        snapshot_download(
            repository, revision=folder.name, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )

    download(*(f"*{ending}" for ending in TEXT_FILES))
    if weights:
        download("model*.safetensors", "adapter_model.safetensors")
        if not any(folder.glob("*.safetensors")):
            download("pytorch_model*.bin", "adapter_model.bin")
    storage.write_text(str(done), "\n".join(file.name for file in folder.iterdir()))
    return folder


def _download_from_store(uri: str, weights: bool) -> Path:
    names = [
        name
        for name in storage.children(uri)
        if not storage.is_folder(storage.join(uri, name)) and (weights or name.endswith(TEXT_FILES))
    ]

    def download(target: Path) -> None:
        for name in names:
            storage.download(storage.join(uri, name), target / name)

    return _built_once([uri, *((name, storage.version(storage.join(uri, name))) for name in names)], download)


def adapter_base(adapter_uri: str) -> str:
    config = storage.read_json(storage.join(adapter_uri, ADAPTER_CONFIG))
    base, revision = config["base_model_name_or_path"], config.get("revision")
    return f"{base}@{revision}" if revision and is_hub_id(base) else base


def _merged(adapter: Path, weights: bool) -> Path:
    base = fetch(adapter_base(str(adapter)), weights=weights)

    def merge(target: Path) -> None:
        # The adapter's tokenizer and template, where it has them, are the ones it was trained with.
        for source in (base, adapter):
            for file in source.iterdir():
                if file.name.endswith(TEXT_FILES) and not file.name.endswith((ADAPTER_CONFIG, ".index.json")):
                    shutil.copyfile(file, target / file.name)
        if weights:
            from peft import PeftModel
            from transformers import AutoModelForCausalLM

            # A small update would vanish if it were added to bfloat16 weights.
            model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
            PeftModel.from_pretrained(model, str(adapter)).merge_and_unload().save_pretrained(target)

    stamps = [
        (str(file), file.stat().st_mtime_ns)
        for folder in (base, adapter)
        for file in sorted(folder.iterdir())
    ]
    return _built_once([weights, *stamps], merge)


def _built_once(identity: list[object], build: Callable[[Path], None]) -> Path:
    """A folder in this node's cache, which one of the workers that want it fills."""
    folder = storage.home() / "models" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    with locks.lock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            storage.remove(str(partial))
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder
