import codecs
import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest
import safetensors.torch
import torch
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

import optstep
from optstep import SGD, Average, Buffered, Group, Rows
from optstep.model_spec import ModelSpec
from tests.support.model_files import (
    FIRST_SHARD,
    SECOND_SHARD,
    VALUES,
    WEIGHT_MAP,
    set_model_spec,
    write_index,
    write_sharded_model,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 352824413\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def import_session(client, session_id):
    """Import under one ID, in place of any session that has it."""

    def replace_session(path, rule=SGD(1), **options):  # noqa: B008
        client.delete_session(session_id, missing_ok=True)
        return client.import_session(session_id, path, rule, **options)

    return replace_session


@pytest.fixture
def get_rejection_message(client, session_id, import_session):
    def import_and_get_message(*args, **options):
        with pytest.raises(optstep.InvalidArgument) as caught:
            import_session(*args, **options)
        with pytest.raises(optstep.NotFound):
            client.session(session_id)
        return str(caught.value)

    return import_and_get_message


def get_values(session):
    return {name: array.tolist() for name, array in session.pull().items()}


def get_rules(session):
    return {name: rule for names, rule in session.info().settings.groups for name in names}


def get_model_spec(session):
    return ModelSpec.from_json(session.info().settings.model_spec)


def test_import_directory_or_index_reads_every_shard(import_session, tmp_path):
    index = write_sharded_model(tmp_path)
    (tmp_path / f"._{FIRST_SHARD}").write_bytes(b"\0\5\26\7 macOS metadata")
    for source in (tmp_path, index, str(index)):
        assert get_values(import_session(source)) == VALUES


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00001.safetensors", "epoch-3-of-9.safetensors"])
def test_import_directory_with_one_file_reads_it(import_session, tmp_path, name):
    save_file({"w": np.ones(2)}, tmp_path / name)
    (tmp_path / "optimizer.pt").write_bytes(b"PK\3\4")
    assert get_values(import_session(tmp_path)) == {"w": [1, 1]}


def test_import_hub_cache_snapshot_follows_symbolic_links(import_session, get_rejection_message, tmp_path):
    (snapshot := tmp_path / "snapshots" / "revision").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    index = write_sharded_model(snapshot)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert get_values(import_session(snapshot)) == get_values(import_session(index)) == VALUES
    assert index.name in get_rejection_message(snapshot / FIRST_SHARD)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_import_index_with_bom_and_crlf_reads_every_shard(import_session, tmp_path, encoding):
    index = write_sharded_model(tmp_path)
    index.write_bytes(codecs.encode(index.read_text().replace("\n", "\r\n"), encoding))
    assert get_values(import_session(tmp_path)) == VALUES


def test_import_directory_with_no_model_or_several_names_its_contents(get_rejection_message, tmp_path):
    assert "it is empty" in get_rejection_message(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    assert '"pytorch_model.bin" may be a torch.save pickle' in get_rejection_message(tmp_path)
    write_sharded_model(tmp_path)
    save_file({"w": np.ones(1)}, tmp_path / "consolidated.safetensors")
    assert 'several models: "model.safetensors.index.json", "consolidated.safetensors"' in get_rejection_message(
        tmp_path
    )


@pytest.mark.parametrize(
    ("weight_map", "expected"),
    [
        (WEIGHT_MAP | {"d": "absent.safetensors"}, 'missing: "absent.safetensors"'),
        (WEIGHT_MAP | {"d": SECOND_SHARD}, 'lacks "d"'),
        ({"a": FIRST_SHARD, "b": SECOND_SHARD}, 'also holds "c"'),
        *(
            (WEIGHT_MAP | {"b": file_name}, "not the name of a file inside")
            for file_name in (f"../{SECOND_SHARD}", f"..\\{SECOND_SHARD}", "C:x", "a\0b", "", None, ["x"])
        ),
        ({}, '"weight_map"'),
        ([FIRST_SHARD], '"weight_map"'),
    ],
)
def test_import_index_that_disagrees_with_its_shards_is_rejected(get_rejection_message, tmp_path, weight_map, expected):
    (directory := tmp_path / "model").mkdir()
    write_sharded_model(tmp_path)
    write_sharded_model(directory)
    assert expected in get_rejection_message(write_index(directory, weight_map))


def test_import_index_with_an_absolute_path_is_rejected(get_rejection_message, tmp_path):
    write_sharded_model(tmp_path)
    assert "inside" in get_rejection_message(write_index(tmp_path, WEIGHT_MAP | {"b": str(tmp_path / SECOND_SHARD)}))


def test_import_json_that_is_no_index_is_rejected(get_rejection_message, tmp_path):
    index = write_sharded_model(tmp_path)
    assert "pass the model's directory" in get_rejection_message(tmp_path / "config.json")
    index.write_text(index.read_text()[:-5])
    assert "is not valid JSON" in get_rejection_message(tmp_path)


def test_import_one_shard_is_rejected_naming_the_index(get_rejection_message, tmp_path):
    index = write_sharded_model(tmp_path, {"a": "first.safetensors", "b": "second.safetensors"})
    assert f'pass its index, "{index}"' in get_rejection_message(tmp_path / "first.safetensors")


def test_import_shards_without_their_index_are_rejected_naming_it(get_rejection_message, tmp_path):
    write_sharded_model(tmp_path).unlink()
    for source in (tmp_path / SECOND_SHARD, tmp_path):
        assert 'its index, "model.safetensors.index.json", is missing' in get_rejection_message(source)


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("model.safetensors"), io.BytesIO())


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda file: torch.save({"w": torch.ones(2)}, file), "the pickle checkpoint that torch.save writes"),
        (lambda file: torch.save({}, file, _use_new_zipfile_serialization=False), "a Python pickle"),
        (lambda file: pickle.dump({"w": 1}, file), "a Python pickle"),
        (lambda file: file.write(LFS_POINTER), "a Git LFS pointer"),
        (lambda file: np.savez(file, w=np.ones(2)), "a NumPy .npz archive"),
        (lambda file: np.save(file, np.ones(2)), "a NumPy .npy array"),
        (lambda file: file.write(gzip.compress(b"model", mtime=0)), "a compressed file"),
        (write_tar, "a tar archive"),
        (lambda file: file.write(b"GGUF\3\0\0\0" + bytes(16)), "a GGUF model"),
        (lambda file: file.write(b"\x89HDF\r\n\x1a\n"), "an HDF5 file"),
        (lambda file: file.write(b"\n<!DOCTYPE html><html>"), "an HTML page"),
        (lambda file: file.write(b"Entry not found"), "starts with b'Entry not found'"),
        (lambda file: None, "is empty"),
    ],
)
def test_import_other_file_type_says_what_it_is(get_rejection_message, path, write, expected):
    with path.open("wb") as file:
        write(file)
    assert expected in get_rejection_message(path)
    assert expected in get_rejection_message(path.parent, None)


def test_import_shard_that_is_an_lfs_pointer_names_it(get_rejection_message, tmp_path):
    write_sharded_model(tmp_path)
    (tmp_path / SECOND_SHARD).write_bytes(LFS_POINTER)
    assert f'{SECOND_SHARD}" is a Git LFS pointer' in get_rejection_message(tmp_path)


def test_import_header_size_that_resembles_a_pickle_is_accepted(import_session, path):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x01_02_80)
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    assert get_values(import_session(path)) == {"w": [7]}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("rule", [SGD(1), [Group(["attention"], SGD(1))]], ids=["rule", "groups"])
def test_import_mask_with_negative_infinity_is_only_stored(import_session, path, dtype, rule):
    save_file({"attention.w": np.ones(1, dtype), "attention.mask": np.array([0, -np.inf], dtype)}, path)
    session = import_session(path, rule)
    session.push({"attention.w": [0.5]})
    assert get_values(session) == {"attention.mask": [0, -np.inf], "attention.w": [0.5]}
    assert get_rules(session) == {"attention.w": SGD(1), "attention.mask": None}


@pytest.mark.parametrize("values", [[np.nan], [-np.inf, np.nan], [np.inf], [-np.inf, np.inf]])
def test_import_diverged_weight_is_rejected_by_name(get_rejection_message, path, values):
    save_file({"diverged": np.array(values, bfloat16), "w": np.ones(1)}, path)
    assert '"diverged" holds' in get_rejection_message(path)


def test_import_dtypes_that_sessions_lack_are_stored_as_their_bytes(import_session, path):
    tensors = {"e4m3": torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn), "complex": torch.tensor([1 + 2j])}
    safetensors.torch.save_file(tensors, path)
    session = import_session(path)
    assert get_model_spec(session) == ModelSpec({"e4m3": "float8_e4m3fn", "complex": "complex64"}, imported=True)
    session.push({"complex": [[1.0, 1.0]]})
    assert get_values(session) == {"complex": [[0, 1]], "e4m3": [0x38, 0xC0]}
    with pytest.raises(optstep.InvalidArgument, match="stored and never optimized"):
        session.push({"e4m3": [1.0, 1.0]})


def test_import_export_continues_steps_and_model_spec(stub, client, session_id, import_session, path):
    session = client.create_session(session_id, {"w": 1.0, "v": 1.0}, optstep.Adam(), durable=False)
    session.push({"w": 1.0})
    session.push({"v": 1.0})
    set_model_spec(stub, session, ModelSpec(unused=("v",), local=("x",)))
    session.export(path)
    for rule in (None, SGD(1)):
        session = import_session(path, rule)
        assert get_model_spec(session) == ModelSpec(unused=("v",), local=("x",), imported=rule is not None)
        session.push({"w": 1.0})
        assert (session.steps, session.version, session.durable) == (3, 1, True)


@pytest.fixture
def export_mixed_session(client, session_id, path):
    """Return a function that exports a Buffered(3) session after two pushes with the given options."""

    def push_and_export(**options):
        params = {"w": 0.0, "bias": 0.0, "table": np.zeros((2, 1)), "mean": 0.0, "frozen": 7.0, "count": np.int64(0)}
        groups = [(["mean"], Average()), (["frozen"], None), (["bias"], SGD(10)), (None, SGD(1))]
        session = client.create_session(session_id, params, groups, aggregation=Buffered(3))
        for _ in range(2):
            gradients = {"w": 3.0, "table": Rows([1], [[6.0]]), "mean": 2.0}
            session.push(gradients, stored={"count": np.int64(5)}, **options)
        session.export(path)

    return push_and_export


def test_import_one_rule_keeps_averaged_and_stored_tensors(export_mixed_session, import_session, path):
    export_mixed_session()
    adam = optstep.Adam()
    expected = dict.fromkeys(("w", "bias", "table", "count"), adam) | {"mean": Average(), "frozen": None}
    assert get_rules(import_session(path, adam)) == expected


def test_import_groups_replace_every_rule(client, session_id, import_session, get_rejection_message, path):
    client.create_session(session_id, {"mean": 1.0, "frozen": 1.0}, [(["mean"], Average()), (None, None)]).export(path)
    assert get_rules(import_session(path, [Group(None, SGD(1))])) == {"mean": SGD(1), "frozen": SGD(1)}
    assert "one rule would apply to none" in get_rejection_message(path, SGD(1))


@pytest.mark.parametrize(
    ("rule", "options", "lr"),
    [
        (SGD(2), {}, 2),
        (optstep.Momentum(2), {}, 2),
        (SGD(2), {"lr": 0.5}, 0.5),
        ([(["w", "table"], SGD(2)), (["bias"], SGD(3)), (["mean"], Average()), (None, None)], {"lr": 0.5}, 0.5),
    ],
)
def test_import_rule_keeps_buffered_pushes(export_mixed_session, import_session, path, rule, options, lr):
    export_mixed_session(**options)
    session = import_session(path, rule)
    assert session.info().round_pushes == 2
    session.push({"w": 6.0, "mean": 5.0}, **options)
    values = {name: np.ravel(value).tolist() for name, value in session.pull().items()}
    assert values == {"w": [-4 * lr], "bias": [0], "table": [0, -4 * lr], "mean": [3], "frozen": [7], "count": [5]}


@pytest.mark.parametrize(
    ("push_options", "import_options", "expected"),
    [
        ({}, {"rule": [Group(None, SGD(1))]}, '2 buffered pushes, which the new rule cannot keep: "mean" would become'),
        ({}, {"rule": [(["w"], None), (["mean"], Average()), (None, SGD(1))]}, '"w" would become only stored'),
        ({}, {"rule": SGD(1, weight_decay=0.1)}, 'gradient "table" is sparse'),
        ({"lr": 0.5}, {"rule": optstep.Adam()}, "{'lr': 0.5}"),
        ({}, {"aggregation": optstep.Sync(2)}, "holds pushes"),
        ({}, {"rule": None, "aggregation": optstep.Async()}, "holds pushes"),
    ],
)
def test_import_that_would_drop_buffered_pushes_is_rejected(
    export_mixed_session, get_rejection_message, path, push_options, import_options, expected
):
    export_mixed_session(**push_options)
    assert expected in get_rejection_message(path, **import_options)
