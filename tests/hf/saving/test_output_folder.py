"""A save replaces only what it may, and leaves one whole checkpoint if it fails, is interrupted or is killed."""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers
from packers import checkpoint, float_model
from round_trips import assert_round_trip, contents, source

from infiniops import hf, quantize_

RELEASED = Path(__file__).parents[2] / "fixtures/v1/checkpoint"
MOVES = 10
CHECKPOINT_FILES = {"config.json", "generation_config.json", "model.safetensors"}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"model_type": "llama"}' if name == "config.json" else name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = source(tmp_path_factory.mktemp("model"))
    write(folder, "tokenizer.json", "additional_chat_templates/tool_use.jinja")
    return hf.load(folder, "w4a16", device="cpu")


@pytest.fixture
def folder(tmp_path):
    """The folder holds a checkpoint of ours, and files of the user's."""
    folder = shutil.copytree(RELEASED, tmp_path / "saved")
    write(folder, "notes.txt", "mine.safetensors", "plots/a.png", "tokenizer.json", "chat_template.jinja")
    return folder


@pytest.fixture(scope="module")
def replaced(model, tmp_path_factory):
    """These are the contents of `folder` after a save."""
    folder = tmp_path_factory.mktemp("replaced")
    hf.save(model, folder)
    write(folder, "notes.txt", "mine.safetensors", "plots/a.png")
    return contents(folder)


def test_saving_replaces_a_checkpoint_of_ours_and_nothing_else(model, folder, replaced):
    assert_round_trip(model, folder)
    assert contents(folder) == replaced
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode


OTHERS = {
    "pickled weights": lambda folder: write(folder, "config.json", "pytorch_model.bin", "chat_template.jinja"),
    "adapter": lambda folder: write(folder, "adapter_config.json", "adapter_model.safetensors", "tokenizer.json"),
    "tokenizer": lambda folder: write(folder, "tokenizer.json"),
    "weights alone": lambda folder: write(folder, "model.safetensors"),
    "float": lambda folder: float_model().save_pretrained(folder, max_shard_size="300KB"),
    "float of ours": lambda folder: hf.save(float_model(), folder),
    "quantized": lambda folder: checkpoint(folder, "ct-int4"),
    "ours with an adapter": lambda folder: write(shutil.copytree(RELEASED, folder), "adapter_config.json"),
}


@pytest.mark.parametrize("other", OTHERS)
def test_anything_else_is_replaced_only_on_request(model, tmp_path, other):
    OTHERS[other](tmp_path / "other")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        hf.save(model, tmp_path / "other")
    assert contents(tmp_path) == before
    if "adapter" in other:
        hf.save(model, tmp_path / "other", overwrite=True)
        with pytest.raises(NotImplementedError, match=r"move adapter_config\.json out of"):
            hf.load(tmp_path / "other")
        (tmp_path / "other/adapter_config.json").unlink()
    assert_round_trip(model, tmp_path / "other", overwrite=True)
    assert not list(tmp_path.glob("other/model-*"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_save_removes_what_the_first_wrote_and_nothing_else(model, tmp_path, overwrite):
    mine = ["vocab.txt", "dict.txt", "my_preprocessor_config.json", "additional_chat_templates/notes.md"]
    hf.save(model, tmp_path)
    write(tmp_path, *mine)
    before = contents(tmp_path)
    hf.save(model, tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == before
    hf.save(float_model(), tmp_path, overwrite=overwrite)
    assert contents(tmp_path).keys() == {*CHECKPOINT_FILES, *mine, "additional_chat_templates"}


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
def test_a_users_file_is_not_replaced_nor_mixed_with_another_tokenizer(model, tmp_path, name):
    bare = quantize_(float_model(), "w8a8")
    hf.save(bare, tmp_path)
    write(tmp_path, name)
    hf.save(bare, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name}.*did not write.*overwrite=True"):
        hf.save(model, tmp_path)
    assert contents(tmp_path) == before
    assert name in before
    hf.save(model, tmp_path, overwrite=True)
    assert not (tmp_path / "chat_template.jinja").exists()


def test_overwriting_a_model_removes_its_tokenizer(tmp_path):
    write(tmp_path, "config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja")
    hf.save(float_model(), tmp_path, overwrite=True)
    assert contents(tmp_path).keys() == CHECKPOINT_FILES


def test_a_float_checkpoint_is_ours_until_another_program_writes_its_weights(tmp_path):
    for _ in range(2):
        assert_round_trip(float_model(), tmp_path / "ours")
    with pytest.raises(ValueError, match="own source"):
        hf.save(hf.load(tmp_path / "ours", device="cpu"), tmp_path / "ours")
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    trained.model.layers[0].self_attn.v_proj.weight.data += 1
    trained.save_pretrained(tmp_path / "trained")
    shutil.copy(tmp_path / "trained/model.safetensors", tmp_path / "ours")
    for name in ("trained", "ours"):
        with pytest.raises(FileExistsError, match="did not write"):
            hf.save(float_model(), tmp_path / name)


def test_nothing_outside_the_folder_is_touched(model, tmp_path):
    write(tmp_path, "outside/tool_use.jinja")
    hf.save(float_model(), tmp_path / "saved")
    keys = json.loads((tmp_path / "saved/config.json").read_text())
    keys["infiniops_files"] |= {"../outside/tool_use.jinja": "", "additional_chat_templates/tool_use.jinja": ""}
    (tmp_path / "saved/config.json").write_text(json.dumps(keys))
    (tmp_path / "saved/additional_chat_templates").symlink_to(tmp_path / "outside")
    with pytest.raises(NotADirectoryError, match="is a link"):
        hf.save(model, tmp_path / "saved", overwrite=True)
    hf.save(float_model(), tmp_path / "saved")
    assert contents(tmp_path / "outside") == {"tool_use.jinja": b"outside/tool_use.jinja"}


def test_a_model_that_another_program_writes_during_the_save_stays(model, tmp_path):
    arrive = patch(
        "infiniops.hf.saving.save_model.save_torch_state_dict", lambda *_: write(tmp_path, "model.safetensors")
    )
    with arrive, pytest.raises(FileExistsError):
        hf.save(model, tmp_path)
    assert contents(tmp_path) == {"model.safetensors": b"model.safetensors"}


@pytest.mark.parametrize(
    ("stem", "settings"), [("gptq_model-8bit--1g", {"bits": 8}), ("own", {"bits": 4, "model_file_base_name": "own"})]
)
def test_overwriting_replaces_autogptqs_weights(tmp_path, stem, settings):
    checkpoint(tmp_path, "gptq-old")
    (tmp_path / "model.safetensors").rename(tmp_path / f"{stem}.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    hf.save(float_model(), tmp_path, overwrite=True)
    assert contents(tmp_path).keys() == CHECKPOINT_FILES


def test_the_models_own_source_is_replaced_only_on_request(tmp_path, monkeypatch):
    folder = source(tmp_path)
    write(folder, "tokenizer.json")
    shutil.copytree(folder, tmp_path / "links", copy_function=os.symlink)
    monkeypatch.chdir(tmp_path)
    models = [hf.load(name, "w8a8", device="cpu") for name in ("links", "source")]
    monkeypatch.chdir(folder)
    for model in models:
        with pytest.raises(ValueError, match="own source"):
            hf.save(model, ".")
    assert_round_trip(models[1], folder, overwrite=True)
    assert (folder / "tokenizer.json").read_text() == "tokenizer.json"


def test_a_bad_argument_changes_nothing(model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"theme": "dark"}))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="folder is an empty string"):
        hf.save(model, "")
    with pytest.raises(TypeError, match="tokenizer must be"):
        hf.save(model, tmp_path / "saved", tokenizer="source")
    for target, says in ((".", "not a model's"), ("config.json", "is a file")):
        with pytest.raises(OSError, match=says):
            hf.save(model, tmp_path / target, overwrite=True)
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_what_was_there(model, folder):
    before = contents(folder.parent)
    for target in (folder, folder.parent / "new/folder"):
        with patch("safetensors.torch.save_file", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
            hf.save(model, target)
        assert contents(folder.parent) == before


def after_renames(monkeypatch, callback):
    """Call `callback` with the number of each rename, once it is made."""
    rename, count = Path.rename, iter(range(1, 100))
    monkeypatch.setattr(Path, "rename", lambda path, target: (rename(path, target), callback(next(count))))


@pytest.mark.parametrize("last", [1, 5, 6, MOVES - 1, MOVES])
def test_an_error_after_any_move_leaves_one_checkpoint_whole(model, folder, replaced, monkeypatch, last):
    def fail(count):
        if count == last:
            raise KeyboardInterrupt

    before = contents(folder)
    after_renames(monkeypatch, fail)
    with pytest.raises(KeyboardInterrupt):
        hf.save(model, folder)
    assert contents(folder) == (replaced if last == MOVES else before)


def test_ctrl_c_waits_for_the_moves(model, folder, replaced, monkeypatch):
    after_renames(monkeypatch, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        hf.save(model, folder)
    assert contents(folder) == replaced
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_save_killed_at_any_move_is_rolled_back_by_the_next_load_or_save(model, folder, replaced, tmp_path):
    """A copy has the files that a kill would leave, and no lock."""
    before = contents(folder)
    with pytest.MonkeyPatch.context() as patches:
        after_renames(patches, lambda count: shutil.copytree(folder, tmp_path / str(count)))
        hf.save(model, folder)
    shutil.copytree(tmp_path / "7", tmp_path / "again")
    for count in range(1, MOVES):
        hf.files.ModelFiles(tmp_path / str(count))
        assert contents(tmp_path / str(count)) == before
    for name in ("again", str(MOVES)):
        hf.save(model, tmp_path / name)
        assert contents(tmp_path / name) == replaced


def test_a_running_save_is_not_rolled_back(model, folder, replaced, monkeypatch):
    def load(_):
        with suppress(FileNotFoundError):
            hf.files.ModelFiles(folder)

    after_renames(monkeypatch, load)
    hf.save(model, folder)
    assert contents(folder) == replaced


def test_a_staging_folder_that_cannot_be_rolled_back_is_kept_and_named(model, tmp_path):
    (tmp_path / ".saving-abc").mkdir()
    with pytest.warns(UserWarning, match="saving-abc is from a save that was killed"):
        hf.save(model, tmp_path)
    assert (tmp_path / ".saving-abc").exists()
